#!/usr/bin/env bash
# Runs the device suites and the kernel benchmark on this machine's GPU. It needs no MPI. The run,
# after any build, is cut off within 8 minutes.
#
#   scripts/gpu-check.sh               install what is missing, build, and run
#   scripts/gpu-check.sh --pack DIR    build, and fill DIR for a host with only a GPU, its driver and NCCL
#   DIR/gpu-check.sh                   run there
#
# MPX_BUILD names a build folder to take the programs from, in place of build/gpu. The exit status is
# 0 if all passed, 1 if something failed, 2 for bad usage, and 77 if there is no GPU.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

readonly programs=(device_test mpx-kernel-bench)
# These suites are about the transport. The others have so many worlds that starting NCCL for each
# would take most of the time.
readonly over_nccl='By/Property.*/direct_*:By/Streams.*:By/Unchecked.*:Capture.*:Optimizer.*'
readonly shards=4 skipped=77

build() {
  bin=${MPX_BUILD:-$here/../build/gpu}/bin
  [[ -z ${MPX_BUILD-} ]] || return 0
  # shellcheck source=scripts/setup.sh
  source "$here/setup.sh"
  mpx_require build test
  (cd "$here/.." && cmake --preset gpu && cmake --build --preset gpu) >&2
}

pack() {
  local folder=$1 program library
  mkdir -p "$folder/bin" "$folder/lib"
  cp "$here/gpu-check.sh" "$folder"
  for program in "${programs[@]}"; do
    strip -o "$folder/bin/$program" "$bin/$program"
    # The C and C++ runtimes stay the host's, since its driver and NCCL need those.
    while read -r library; do
      strip -o "$folder/lib/${library##*/}" "$library"
    done < <(ldd "$bin/$program" | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\./ { print $3 }')
  done
  echo "packed $(du -sm "$folder" | cut -f1) MB into $folder; run gpu-check.sh in it"
}

# The loader does not search where pip puts PyTorch's NCCL.
find_nccl() {
  [[ -z ${MPX_NCCL-} ]] || return 0
  local found
  found=$(python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0])' 2>/dev/null) || return 0
  [[ ! -e $found/lib/libnccl.so.2 ]] || export MPX_NCCL=$found/lib/libnccl.so.2
}

# limited SECONDS COMMAND...
limited() {
  timeout --kill-after=5 "$@" || {
    local status=$?
    ((status != 124 && status != 137)) || echo "gpu-check: ${2##*/} was cut off after $1 s"
    return "$status"
  }
}

run() {
  local status=0 gpus shard logs jobs=()
  find_nccl
  gpus=$(limited 20 "$bin/device_test" --count_gpus) || status=$?
  ((status == 0)) || { echo "$gpus" && exit $((status == skipped ? skipped : 1)); }

  echo "== The kernels' speed"
  limited 70 "$bin/mpx-kernel-bench" || status=1

  echo "== The suites of the transport, over NCCL where each rank has a GPU"
  limited 130 "$bin/device_test" --gtest_filter="$over_nccl" --gtest_brief=1 || status=1

  echo "== The other suites"
  logs=$(mktemp -d)
  for ((shard = 0; shard < shards; ++shard)); do
    MPX_TEST_TRANSPORT=copy GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
      limited 230 "$bin/device_test" --gtest_filter="-$over_nccl" \
      --gtest_brief=1 >"$logs/$shard" 2>&1 &
    jobs+=($!)
  done
  for shard in "${!jobs[@]}"; do
    wait "${jobs[shard]}" || status=1
    cat "$logs/$shard"
  done
  rm -r "$logs"

  ((status == 0)) || { echo "gpu-check: FAILED after $((SECONDS - started)) s" && exit 1; }
  ((gpus > 1)) || [[ ${MPX_TEST_TRANSPORT-} == nccl ]] ||
    echo "gpu-check: with one GPU, NCCL was started but carried no message"
  echo "gpu-check: PASSED in $((SECONDS - started)) s"
}

if (($# == 0)) && [[ -x $here/bin/device_test ]]; then
  bin=$here/bin
  export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
elif (($# == 0)) || [[ $# == 2 && $1 == --pack && -n $2 && -e $here/setup.sh ]]; then
  build
else
  sed -n '2,10s/^# \?//p' "${BASH_SOURCE[0]}" >&2
  exit 2
fi
started=$SECONDS
if (($# == 0)); then run; else pack "$2"; fi
