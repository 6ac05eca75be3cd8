#!/usr/bin/env bash
# Installs mpx under build/, builds examples/train against it, and runs that under mpirun.
#
#   scripts/train.sh [--help] [the trainer's arguments]
#
# MPX_RANKS sets the number of ranks (2). Only the trainer writes to standard output.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/setup.sh
source "$root/scripts/setup.sh"

mpx_build_release
{
  cmake --install "$root/build/release" --prefix "$root/build/prefix" >/dev/null
  cmake -S "$root/examples/train" -B "$root/build/train" -DCMAKE_PREFIX_PATH="$root/build/prefix" >/dev/null
  cmake --build "$root/build/train"
} >&2
exec mpirun -n "${MPX_RANKS:-2}" "$root/build/train/train" "$@"
