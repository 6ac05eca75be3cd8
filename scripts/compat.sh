#!/usr/bin/env bash
# Checks this tree against the last release, which docs/reference/compatibility.md names and git supplies:
# its C symbols, its C example compiled with its own headers, its C++ programs and its Python tests.
#
#   scripts/compat.sh
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
root=$PWD
mpx_require build test
mpx_require_python build test
mpx_use_ccache
mpx_allow_mpirun
[[ -f build/test/build.ninja ]] || cmake --preset test
cmake --build --preset test

# shellcheck disable=SC2016
release=$(sed -n 's/.*The last release before this one is commit `\([0-9a-f]*\)`.*/\1/p' docs/reference/compatibility.md)
if ! git cat-file -e "$release^{commit}"; then
  echo "compat.sh: git does not have the release '$release'; if this clone is shallow, run git fetch --unshallow" >&2
  exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"
git archive "$release" | tar -x -C "$work/release"
cmake --install build/test --prefix "$work/today" >/dev/null
cd "$work"
PKG_CONFIG_PATH=$(dirname "$(find "$work/today" -name mpx.pc)"):${PKG_CONFIG_PATH:-}
export PKG_CONFIG_PATH OMPI_MCA_btl_tcp_if_include=lo
read -ra includes <<<"$(pkg-config --cflags mpx)"
read -ra libraries <<<"$(pkg-config --libs mpx)"
library=$(find "$work/today" -name libmpx.so.0)

check_symbols() {
  sed -n 's/^MPX_API .*[ *]\(mpx_[a-z0-9_]*\)(.*/\1/p' release/capi/include/mpx/*.h | sort >promised
  nm -D --defined-only --format=just-symbols "$library" | sort >exported
  comm -23 promised exported >missing
  [[ -s promised && ! -s missing ]] || { echo "compat.sh: no longer exported: $(cat missing)" && return 1; }
  echo "all $(wc -l <promised) C symbols are exported"
}

check_c() {
  cc -std=c99 -Irelease/capi/include release/examples/c/fit.c "${includes[@]}" "${libraries[@]}" -o fit
  mpirun -n 2 ./fit fitted | grep -F 'after 200 steps, the weights are 1.50'
  mpirun -n 3 ./fit fitted | grep -F 'after 400 steps, the weights are 2.00'
}

check_cpp() {
  printf '%s\0' release/examples/train/*.cpp release/tests/package/user.cpp |
    xargs -0 -n 1 -P "$(nproc)" c++ -std=c++20 -O1 -c "${includes[@]}"
  c++ user.o "${libraries[@]}" -o user
  rm user.o
  c++ ./*.o "${libraries[@]}" -o train
  mpirun -n 2 ./user
  mpirun -n 2 ./train --steps 5 release/README.md release/docs | grep -F 'held-out loss'
}

check_python() {
  local python=$root/build/venv/bin/python
  export PYTHONPATH=$root/build/test/python PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$root/build/test/pycache
  export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo MPX_TIMEOUT=120 MPX_TEST_BIN=$root/build/test/bin
  MPX_TEST_MPIEXEC=$(command -v mpirun)
  export MPX_TEST_MPIEXEC
  # The two that are left out use private names.
  local pytest=(-m pytest -q -rs -x -k 'not stub_is_that and not newer_record')
  cd release
  "$python" "${pytest[@]}" tests/python/alone tests/python/launchers
  "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    "${pytest[@]}" tests/python/ranks
}

check_symbols
check_c
check_cpp
check_python
echo "compat: the programs of release $release still work"
