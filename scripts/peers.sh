#!/usr/bin/env bash
# Compares mpx on 2 ranks of this host with Open MPI 5, MPICH and Intel MPI. It installs those under
# build/peers, builds mpx-bench with each, runs its checker, and writes JSON to build/figures/peers.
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

# bench PEER ARGUMENT... Each MPI binds a rank to a core, and uses its fastest transport.
bench() {
  local prefix=$root/$1 bind=()
  [[ $1 != mpich ]] || bind=(-bind-to core)
  [[ $1 != intel ]] || bind=(-launcher fork -genv I_MPI_FABRICS shm -genv I_MPI_ROOT "$prefix")
  PATH=$prefix/bin:$PATH "$prefix/bin/mpiexec" "${bind[@]}" -n 2 "$prefix-build/bin/mpx-bench" "${@:2}"
}

for peer in "${peers[@]}"; do
  build "$peer" >&2
  bench "$peer" check | tail -n 2
done
out=build/figures/peers
rm -rf $out
mkdir -p $out
for ((run = 0; run < runs; ++run)); do
  for peer in "${peers[@]}"; do
    for collective in allreduce allgather; do
      bench "$peer" --compare -d bf16 --collective $collective -b 1K -e 64M -f 4 -n 10 -w 2 \
        -J "$out/$peer-$collective-$run.json" >/dev/null
    done
  done
done
