#!/usr/bin/env bash
# Installs the Python package as users do, outside the checkout, and runs it on 2 ranks.
#
#   scripts/pip-check.sh [git] [sdist] [quick]    the first two by default; each compiles the library
#
# `git` installs HEAD from a git URL, with what the machine has of MPI and CUDA. `sdist` makes an
# sdist, builds a wheel from it with neither, and installs that. `quick` installs a wheel made from an
# sdist with MPI, but without CUDA and SIMD, which take most of the time to compile.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/setup.sh
source "$root/scripts/setup.sh"
mpx_require build test
mpx_allow_mpirun
unset PYTHONPATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cat >job.py <<'END'
import pathlib, sys, numpy, mpx
package = pathlib.Path(mpx.__file__).parent
assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
loaded = pathlib.Path("/proc/self/maps").read_text()
assert not any(name in loaded for name in ("libmpi", "libtorch", "libcuda", "libnccl")), loaded
comm, ones = mpx.init(), numpy.ones(1000, numpy.float16)
assert not comm.allreduce(ones).found_inf()
assert (ones == int(sys.argv[1])).all()
print(f"rank {comm.rank} of {comm.size} ran {package}")
END

(($#)) || set -- git sdist
for way in "$@"; do
  python3 -m venv "$way"
  python=$work/$way/bin/python
  "$python" -m pip install --quiet numpy build
  case $way in
    git)
      "$python" -m pip install "git+file://$root"
      mpirun -n 2 "$python" job.py 2
      ;;
    sdist)
      SKBUILD_CMAKE_DEFINE='MPX_WITH_MPI=OFF;MPX_WITH_CUDA=OFF' "$python" -m build --outdir dist "$root"
      "$python" -m pip install dist/*.whl
      if mpirun -n 2 "$python" job.py 1 2>errors; then exit 1; fi
      grep -m 1 'was built without MPI' errors
      ;;
    quick)
      CXXFLAGS=-DHWY_COMPILE_ONLY_SCALAR CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) \
        SKBUILD_CMAKE_DEFINE='MPX_WITH_CUDA=OFF;CMAKE_CXX_FLAGS_RELEASE=-O1' \
        "$python" -m build --outdir quick-dist "$root" >build.log || { cat build.log && exit 1; }
      "$python" -m pip install --quiet quick-dist/*.whl
      mpirun -n 2 "$python" job.py 2
      ;;
    *) echo "pip-check.sh: '$way' is not git, sdist or quick" >&2 && exit 2 ;;
  esac
  "$python" job.py 1
done
echo "pip-check: passed"
