#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests.
#
#   scripts/test.sh                      all of them, the fault tests under both sanitizers, and the wheel
#   scripts/test.sh CTEST_ARGUMENT...    only some, such as -L 'comm$'
#   scripts/test.sh asan|tsan [CTEST_ARGUMENT...]    the C++ tests under a sanitizer
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh

preset="test"
if [[ ${1:-} == asan || ${1:-} == tsan ]]; then
  preset=$1
  shift
fi

set_up() {
  mpx_require build test
  mpx_use_ccache
  [[ $preset != test ]] || mpx_require_python build test
}

build() {
  [[ -f build/$1/build.ninja ]] || cmake --preset "$1"
  cmake --build --preset "$1" --parallel "$(nproc)"
}

# Many tests spend their time waiting, for a deadline or for each other's threads.
run() { ctest --parallel $(($(nproc) + 1)) --preset "$@"; }

sanitize() {
  build "$1"
  run "$1"
}

mpx_stage set-up set_up
mpx_stage build build "$preset"
if [[ $preset == test ]] && (($# == 0)); then
  mpx_stage "faults under ASan" sanitize asan-faults
  mpx_stage "faults under TSan" sanitize tsan-faults
  mpx_stage "the wheel" scripts/pip-check.sh quick
  mpx_print_stages
fi
run "$preset" "$@"
