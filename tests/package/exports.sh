#!/usr/bin/env bash
# Checks that an installed library has a versioned soname, and exports what its headers declare.
#
#   exports.sh PREFIX
set -euo pipefail
library=$(find "$1" -name libmpx.so)
headers=$1/include/mpx
readelf -d "$library" | grep -E 'SONAME.*\[libmpx\.so\.[0-9]+\]'
symbols=$(nm -DC --defined-only --format=just-symbols "$library")

diff <(grep '^mpx_' <<<"$symbols" | sort) \
  <(sed -n 's/^MPX_API .*[ *]\(mpx_[a-z0-9_]*\)(.*/\1/p' "$headers"/*.h | sort)

# Of a C++ symbol, the name after `mpx::` is a class or a function that a header exports.
declared=$(cat "$headers"/*.hpp | tr '\n' ' ' | grep -oE 'MPX_EXPORT [^;({]*' | tr -c 'A-Za-z0-9_' '\n')
names=$(grep -v '^mpx_' <<<"$symbols" | sed -E 's/^(typeinfo( name)?|vtable) for //; s/^mpx::(\w+).*/\1/')
if grep -vxF "$(grep . <<<"$declared")" <<<"$names"; then exit 1; fi
