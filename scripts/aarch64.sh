#!/usr/bin/env bash
# Cross-compiles for aarch64, and runs the tests of the kernels under QEMU. It needs Debian.
#
#   scripts/aarch64.sh [ctest arguments]    they replace the default selection of tests
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
mpx_require build aarch64

# The target's libraries are unpacked here, so that the system gets no second architecture.
target=$PWD/build/aarch64/target
if [[ ! -d $target ]]; then
  work=$target.partial
  rm -rf "$work"
  mkdir -p "$work/lists/partial"
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$work/conf"
  apt=(apt-get -q -c "$work/conf" -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Debug::NoLocking=true -o "Dir::State::lists=$work/lists" -o "Dir::Cache=$work")
  "${apt[@]}" update
  (cd "$work" && "${apt[@]}" download libhwy1 libhwy-dev libgtest-dev libgmock-dev)
  for package in "$work"/*.deb; do dpkg -x "$package" "$work/root"; done
  mv "$work/root" "$target"
  rm -rf "$work"
fi

cmake --preset aarch64
cmake --build --preset aarch64
(($#)) || set -- -L 'reduce|scaler|optim' -E 'Saving|TracksTheTruth'
ctest --preset aarch64 --parallel "$(nproc)" "$@"
