#!/usr/bin/env bash
# Installs what is missing, builds in Release, and runs mpx-bench under mpirun.
#
#   scripts/run.sh [mpx-bench arguments]
#
# MPX_RANKS sets the number of ranks (2). Only mpx-bench writes to standard output.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/setup.sh
source "$root/scripts/setup.sh"

ranks=${MPX_RANKS:-2}
if ! [[ $ranks =~ ^[1-9][0-9]*$ ]]; then
  echo "MPX_RANKS: '$ranks' is not a number of ranks" >&2
  exit 2
fi

mpx_require build
(
  cd "$root"
  [[ -f build/release/build.ninja ]] || cmake --preset release
  cmake --build --preset release
) >&2

mpx_allow_mpirun
exec mpirun -n "$ranks" "$root/build/release/bin/mpx-bench" "$@"
