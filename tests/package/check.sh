#!/usr/bin/env bash
# Installs a build, moves the prefix, and uses it through CMake and pkg-config.
#
#   check.sh BUILD_DIR MPIEXEC CXX CC
set -euxo pipefail
# shellcheck disable=SC2016
blocks() { sed -n '/^```'"$1"'$/,/^```$/{/^```/!p}' "${@:2}"; }
build=$1 mpiexec=$2 cxx=$3 cc=$4
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cmake --install "$build" --prefix "$work/installed"
mv installed moved
"$here/exports.sh" moved
"$mpiexec" -n 2 moved/bin/mpx-bench -e 1K

cmake -S "$here" -B user -DCMAKE_PREFIX_PATH="$work/moved" -DCMAKE_CXX_COMPILER="$cxx"
cmake --build user
"$mpiexec" -n 2 user/user

cmake -S "$here/../../examples/train" -B train -DCMAKE_PREFIX_PATH="$work/moved" -DCMAKE_CXX_COMPILER="$cxx"
cmake --build train --parallel 2
"$mpiexec" -n 2 train/train --steps 5 "$here/../../README.md" "$here/../../docs"

pc=$(find "$work/moved" -name mpx.pc)
read -ra flags <<<"$(PKG_CONFIG_PATH=$(dirname "$pc") pkg-config --cflags --libs mpx)"
"$cxx" -std=c++20 "$here/user.cpp" "${flags[@]}" -o with-pkg-config
"$mpiexec" -n 3 ./with-pkg-config

c=("$cc" -std=c99 -Wall -Wextra -Wpedantic -Werror)
"${c[@]}" "$here/../../examples/c/fit.c" "${flags[@]}" -o fit
"$mpiexec" -n 2 ./fit fitted | grep -F 'after 200 steps, the weights are 1.50'
"$mpiexec" -n 3 ./fit fitted | grep -F 'after 400 steps, the weights are 2.00'

# Under add_subdirectory, the program is compiled. The library would take minutes, and is not.
cmake -S "$here" -B nested -G Ninja -DMPX_SOURCE="$here/../.." -DMPX_WITH_CUDA=OFF -DCMAKE_CXX_COMPILER="$cxx"
ninja -C nested CMakeFiles/user.dir/user.cpp.o
# Under its own name, a dry run would end at the step that looks for new source files.
cp nested/build.ninja nested/dry.ninja
ninja -C nested -f dry.ninja -n | grep -F 'Linking CXX executable user'

# The umbrella headers need nothing from MPI.
echo '#include <mpx/mpx.h>' | "${c[@]}" -Imoved/include -fsyntax-only -x c -
echo '#include <mpx/mpx.hpp>' | "$cxx" -std=c++20 -Imoved/include -fsyntax-only -x c++ -

# The manual's fragments are the body of one program, given the names that they leave to the reader.
snippets() {
  echo '{'
  blocks cpp "$@"
  echo '}'
}
{
  cat <<'PROGRAM'
#include <mpx/mpi.hpp>
#include <mpx/mpx.hpp>
std::vector<std::string> gather_from_all_ranks(std::string own) {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  own.resize(128, ' ');
  std::string all(128 * size, ' ');
  MPI_Allgather(own.data(), 128, MPI_CHAR, all.data(), 128, MPI_CHAR, MPI_COMM_WORLD);
  std::vector<std::string> texts;
  for (int rank = 0; rank < size; ++rank) texts.push_back(all.substr(128 * rank, 128));
  return texts;
}
int main() {
  MPI_Init(nullptr, nullptr);
  short data[4] = {}, values[4] = {};
  char bytes[4] = {};
  double loss_scale = 1;
  auto backward = [](float) {};
  auto own_optimizer_step = [] {};
  mpx::Communicator comm = mpx::from_mpi(MPI_COMM_WORLD);
  mpx::Buffer grads{data, 4, mpx::DType::bf16}, weights{values, 4, mpx::DType::bf16};
  mpx::Buffer codes{bytes, 4, mpx::DType::e5m2};
  std::vector bucket = {grads};
PROGRAM
  snippets "$here"/../../docs/reference/{optimizer,checkpoints}.md
  echo 'if (comm.size() == 3) { char codes[16] = {}; float sums[11], inverse_scale = 1;'
  snippets "$here"/../../docs/reference/collectives.md
  echo '} MPI_Finalize(); }'
} >readme.cpp
"$cxx" -std=c++20 readme.cpp "${flags[@]}" -o readme
"$mpiexec" -n 3 ./readme
"$mpiexec" -n 2 ./readme
