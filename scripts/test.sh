#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests.
#
#   scripts/test.sh [asan|tsan] [ctest arguments]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh

preset="test"
if [[ ${1:-} == asan || ${1:-} == tsan ]]; then
  preset=$1
  shift
fi

mpx_require build test
[[ $preset != test ]] || mpx_require_python build test
cmake --preset "$preset"
cmake --build --preset "$preset"
ctest --preset "$preset" --parallel "$(nproc)" "$@"
