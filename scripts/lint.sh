#!/usr/bin/env bash
# Checks all code with clang-format, shellcheck, ruff, mypy and clang-tidy. Any warning is an error.
#
#   scripts/lint.sh [--fix]    --fix formats the code first
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
mpx_stage packages mpx_require build test lint
mpx_stage "Python's packages" mpx_require_python build test
mpx_use_ccache
tools=build/venv/bin

files() {
  find . \( -name build -o -name .deps -o -name .git \) -prune -o -type f \( "$@" \) -print0 | sort -z
}

code() { files -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'; }

if [[ ${1:-} == --fix ]]; then
  code | xargs -0 clang-format -i
  $tools/ruff format --quiet .
fi

check_style() {
  code | xargs -0 clang-format --dry-run --Werror
  files -name '*.sh' -o -path ./.ci/run | xargs -0 shellcheck --external-sources
  $tools/ruff format --check .
  $tools/ruff check .
}

configure() { cmake --preset test >/dev/null; }

mpx_stage "clang-format, shellcheck and ruff" check_style
mpx_stage mypy $tools/mypy
mpx_stage configuring configure
mpx_stage clang-tidy $tools/python scripts/tidy.py build/test
mpx_print_stages
echo "lint: clean"
