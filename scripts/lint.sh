#!/usr/bin/env bash
# Checks all code with clang-format, shellcheck, ruff, mypy and clang-tidy. Any warning is an error.
#
#   scripts/lint.sh [--fix]    --fix formats the code first
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
mpx_require build test lint
mpx_require_python build test
tools=build/venv/bin

files() {
  find . \( -name build -o -name .deps -o -name .git \) -prune -o -type f \( "$@" \) -print0 | sort -z
}

code() { files -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'; }

if [[ ${1:-} == --fix ]]; then
  code | xargs -0 clang-format -i
  $tools/ruff format --quiet .
fi
code | xargs -0 clang-format --dry-run --Werror
files -name '*.sh' -o -path ./.ci/run | xargs -0 shellcheck --external-sources
$tools/ruff format --check .
$tools/ruff check .
$tools/mypy

# Headers are checked through the sources that include them, and kernels as the simulator compiles
# them. Older versions of clang-tidy walk the system's headers too, and take much longer.
sources() {
  sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' build/lint/compile_commands.json | grep -vF "$PWD/build/" | tr '\n' '\0'
  find "$PWD" -path '*/cuda/absent.cpp' -print0
}
cmake --preset test >/dev/null
# Without the precompiled headers, which are g++'s and would hide a missing #include.
mkdir -p build/lint
sed 's/ -Winvalid-pch -include [^ ]*cmake_pch\.hxx//' build/test/compile_commands.json >build/lint/compile_commands.json
tidy=$(command -v clang-tidy-22 || echo clang-tidy)
sources | sort -zu | xargs -0 -n 1 -P "$(nproc)" "$tidy" -p build/lint --quiet \
  2> >(grep -v 'warnings\? generated' >&2)
echo "lint: clean"
