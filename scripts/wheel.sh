#!/usr/bin/env bash
# Builds manylinux wheels with the CUDA kernels into dist/. They need no compiler and no system package.
#
#   scripts/wheel.sh [PYTHON...]    one wheel for each interpreter; by default python3
#
# A wheel needs a C and C++ runtime as new as this machine's, and its name says which. It uses MPI
# and NCCL only where a job does, and takes those from the host.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/setup.sh
source "$root/scripts/setup.sh"
mpx_require build
mpx_use_ccache
work=$root/build/wheel
rm -rf "$work/plain"
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet --disable-pip-version-check auditwheel patchelf

(($#)) || set -- python3
for python in "$@"; do
  "$python" -m venv --clear "$work/venv"
  # One folder for all, so that ccache compiles the kernels once.
  rm -rf "$work/build"
  CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) SKBUILD_BUILD_DIR=$work/build SKBUILD_CMAKE_DEFINE='MPX_WITH_CUDA=ON' \
    "$work/venv/bin/pip" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$work/plain" "$root"
done
PATH=$work/tools/bin:$PATH auditwheel repair --exclude 'libmpi.so*' --strip --wheel-dir "$root/dist" "$work"/plain/*.whl
ls -l "$root"/dist/*.whl
