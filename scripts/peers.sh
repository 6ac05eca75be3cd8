#!/usr/bin/env bash
# Compares mpx on 2 ranks of this host with Open MPI 5, MPICH and Intel MPI. It installs those under
# build/peers, builds mpx-bench with each, prints a table, and draws docs/images/speed.png.
#
#   scripts/peers.sh [RUNS]    5 by default
#
# It needs micromamba, for conda-forge's builds of the first two. Intel MPI is only for x86-64.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
runs=${1:-5}
[[ $runs =~ ^[1-9][0-9]*$ ]] || { echo "peers.sh: '$runs' is not a number of runs" >&2 && exit 2; }
command -v micromamba >/dev/null || { echo "peers.sh: install micromamba first" >&2 && exit 2; }
mpx_require build test
mpx_require_python plots
mpx_use_ccache
mpx_allow_mpirun
root=$PWD/build/peers
peers=(openmpi mpich)
[[ $HOSTTYPE != x86_64 ]] || peers+=(intel)

install() {
  case $1 in
    openmpi) micromamba create -q -y -p "$2" -c conda-forge 'openmpi>=5' ;;
    mpich) micromamba create -q -y -p "$2" -c conda-forge mpich ;;
    intel) python3 -m venv "$2" && "$2/bin/pip" install -q --disable-pip-version-check impi-rt impi-devel ;;
  esac
}

# The compiler stays the system's, so only MPI's header and library are taken from the prefix.
build() {
  local prefix=$root/$1
  [[ -x $prefix/bin/mpiexec ]] || install "$1" "$prefix"
  mkdir -p "$prefix/mpi-only"
  ln -sf "$prefix"/include/{mpi*.h,openmpi} "$prefix/mpi-only"
  cmake --preset release -B "$prefix-build" -DMPX_WITH_CUDA=OFF \
    -DMPI_SKIP_COMPILER_WRAPPER=ON -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON \
    -DMPI_C_HEADER_DIR="$prefix/mpi-only" -DMPI_C_LIB_NAMES=mpi -DMPI_mpi_LIBRARY="$prefix/lib/libmpi.so"
  cmake --build "$prefix-build" --target mpx-bench --parallel "$(nproc)"
}

# measure PEER COLLECTIVE RUN. Each MPI binds a rank to a core, and takes its own fastest way.
measure() {
  local prefix=$root/$1 bind=()
  [[ $1 != mpich ]] || bind=(-bind-to core)
  [[ $1 != intel ]] || bind=(-launcher fork -genv I_MPI_FABRICS shm -genv I_MPI_ROOT "$prefix")
  PATH=$prefix/bin:$PATH "$prefix/bin/mpiexec" "${bind[@]}" -n 2 "$prefix-build/bin/mpx-bench" --compare -d bf16 \
    --collective "$2" -b 1K -e 64M -f 4 -n 10 -w 2 -J "$root/runs/$1-$2-$3.json"
}

for peer in "${peers[@]}"; do build "$peer" >&2; done
rm -rf "$root/runs"
mkdir "$root/runs"
for ((run = 0; run < runs; ++run)); do
  for peer in "${peers[@]}"; do
    for collective in allreduce allgather; do measure "$peer" "$collective" "$run" >/dev/null; done
  done
done
build/venv/bin/python bench/python/plots.py speed docs/images/speed.png "$root"/runs/*.json
