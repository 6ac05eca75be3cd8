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

mpx_build_release
exec mpirun -n "${MPX_RANKS:-2}" "$root/build/release/bin/mpx-bench" "$@"
