#!/usr/bin/env bash
# Checks mpx on this machine's GPU, of which one is enough. It needs no MPI and no network.
#
#   scripts/gpu-check.sh [STAGE...]    install what is missing, build, and run
#   scripts/gpu-check.sh --pack DIR    build, and fill DIR for another host
#   DIR/gpu-check.sh [STAGE...]        run there
#   DIR/gpu-check.sh --rebuild         build DIR/src there; later runs take those programs
#
# The stages are 1, the suites and compute-sanitizer; 2, processes and PyTorch; and 3, speed. Each is
# cut off within 8 minutes. The logs, with each test's name and time, go to $OUT or to DIR/logs.
# MPX_BUILD names a build folder to pack, in place of build/gpu. The exit status is 0 if nothing
# failed, 1 if something did, 2 for bad usage, and 77 if there is no GPU.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

readonly programs=(device_test processes_test mpx-kernel-bench)
# Their kernels wait for each other, so nothing else runs beside them.
readonly peers='Peer*:On/PeerKernels.*:Of/OneLaunch.*'
# These are about the transport. The others have so many worlds that starting NCCL for each would
# take most of the time.
readonly over_nccl='By/Property.*/direct_*:By/Streams.*:By/Unchecked.*:Capture.*:GraphOf*:Optimizer.*'
readonly sanitized='Of/OneLaunch.*/2:QueuedStep.TakesMore*:Kernels.*'
readonly shards=4 no_gpu=77

usage() {
  sed -n '2,12s/^# \?//p' "${BASH_SOURCE[0]}" >&2
  exit 2
}

# In the repository.

cached() { sed -n "s/^$1:[A-Z]*=//p" "$built/CMakeCache.txt"; }

pack() {
  local folder=$1 root=$here/.. built=${MPX_BUILD:-$here/../build/gpu} program library prefix
  if [[ -z ${MPX_BUILD-} ]]; then
    # shellcheck source=scripts/setup.sh
    source "$here/setup.sh"
    mpx_require build test
    mpx_require_python build
    (cd "$root" && cmake --preset gpu && cmake --build --preset gpu) >&2
  fi
  # What an earlier pack's host has built would hide these programs.
  [[ ! -e $folder/gpu-check.sh ]] || rm -rf "${folder:?}"/{bin,build,deps,lib,src}
  mkdir -p "$folder"/{bin,lib,src,deps/include}
  folder=$(cd "$folder" && pwd)
  cp "$here/gpu-check.sh" "$folder"
  for program in "${programs[@]}"; do
    strip -o "$folder/bin/$program" "$built/bin/$program"
    # The C and C++ runtimes stay the host's, since its driver and NCCL need those.
    while read -r library; do
      strip -o "$folder/lib/${library##*/}" "$library"
    done < <(ldd "$built/bin/$program" | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\./ { print $3 }')
  done

  tar -C "$root" -c --exclude=__pycache__ CMakeLists.txt pyproject.toml \
    bench capi cmake comm examples include optim python reduce scaler scripts tests tools | tar -C "$folder/src" -x
  prefix=$(cached XXHASH_INCLUDE_DIR)/..
  (cd "$prefix" && cp -a --parents include/{hwy,nlohmann,gtest,gmock,xxhash.h} share/cmake/nlohmann_json \
    lib/*/{libhwy*,libgtest*,libgmock*,cmake/hwy,cmake/GTest} "$folder/deps")
  cp "$(cached NCCL_INCLUDE_DIR)/nccl.h" "$folder/deps/include"
  # The host's Python is another, so the extension is built there.
  for library in "$root"/build/venv/lib/*/site-packages/nanobind; do
    [[ ! -d $library ]] || cp -a "$library" "$folder/deps"
  done
  echo "packed $(du -sm "$folder" | cut -f1) MB into $folder; run gpu-check.sh in it"
}

# In the packed folder.

# build_here TARGET...
build_here() {
  local python=OFF
  ! has_pytorch || python=ON
  PYTHONPATH=$here/deps cmake -GNinja -S "$here/src" -B "$here/build" -DCMAKE_PREFIX_PATH="$here/deps" \
    -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" -DMPX_WITH_CUDA=ON -DMPX_WITH_MPI=OFF \
    -DMPX_BUILD_TESTS=ON -DMPX_BUILD_PYTHON=$python -DPython_EXECUTABLE="$(command -v python3)" &&
    PYTHONPATH=$here/deps cmake --build "$here/build" --target "$@"
}

has_pytorch() { python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null; }

# The loader does not search where pip puts PyTorch's NCCL.
find_nccl() {
  [[ -z ${MPX_NCCL-} ]] || return 0
  local found
  found=$(python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0])' 2>/dev/null) || return 0
  [[ ! -e $found/lib/libnccl.so.2 ]] || export MPX_NCCL=$found/lib/libnccl.so.2
}

# logged NAME SECONDS COMMAND...
logged() {
  local name=$1 limit=$2 start=$SECONDS status=0 verdict=passed
  timeout --kill-after=5 "$limit" "${@:3}" >"$parts/$name" 2>&1 || status=$?
  ((status == 0)) || verdict=FAILED
  ((status != 124 && status != 137)) || verdict="CUT OFF"
  echo "$name: $verdict in $((SECONDS - start)) s"
  grep -E '^\[  (PASSED|SKIPPED) +\] [0-9]|^=+ .* in [0-9.]+s' "$parts/$name" | sed 's/^/    /' || true
  ((status != 0)) || return 0
  # The last lines name a test that never ended.
  { grep -E '^\[  FAILED  \].* ms\)$|^FAILED ' "$parts/$name"; tail -n 4 "$parts/$name"; } | sed 's/^/    /'
  return 1
}

skip() {
  echo "$1: SKIPPED, since $2"
  skipped+=("$1")
}

await() {
  local job
  for job in "$@"; do wait "$job" || failed=1; done
}

stage_1() {
  local shard tool jobs=()
  logged 1-peers 90 "$bin/device_test" --gtest_filter="$peers" || failed=1
  logged 1-transport 240 "$bin/device_test" --gtest_filter="$over_nccl" &
  jobs+=($!)
  for ((shard = 0; shard < shards; ++shard)); do
    MPX_TEST_TRANSPORT=copy GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
      logged "1-suites-$shard" 240 "$bin/device_test" --gtest_filter="-$peers:$over_nccl" &
    jobs+=($!)
  done
  await "${jobs[@]}"
  command -v compute-sanitizer >/dev/null || { skip 1-sanitizer "there is no compute-sanitizer" && return; }
  jobs=()
  for tool in memcheck racecheck synccheck; do
    logged "1-$tool" 110 compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
      "$bin/device_test" --gtest_filter="$sanitized" &
    jobs+=($!)
  done
  await "${jobs[@]}"
}

# with_python NAME SECONDS ARGUMENT...
with_python() {
  has_pytorch || { skip "$1" "python3 has no PyTorch" && return; }
  logged "${1%%-*}-extension" 120 "$here/gpu-check.sh" --rebuild _core &&
    PYTHONPATH=$here/build/python LD_LIBRARY_PATH=$here/build/lib:${LD_LIBRARY_PATH-$here/lib} \
      GLOO_SOCKET_IFNAME=lo MPX_TIMEOUT=30 logged "$1" "$2" python3 "${@:3}" ||
    failed=1
}

stage_2() {
  logged 2-processes 190 "$bin/processes_test" || failed=1
  with_python 2-pytorch 150 -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
    --nproc-per-node 2 -m pytest -xv -rs -o console_output_style=times -o faulthandler_timeout=60 \
    -k gpu "$here/src/tests/python/ranks/test_cuda.py"
}

stage_3() {
  logged 3-kernels 200 "$bin/mpx-kernel-bench" || failed=1
  with_python 3-step 130 "$here/src/bench/python/one_gpu.py"
  cat "$parts"/3-{kernels,step} 2>/dev/null || true
}

run() {
  local status=0 said stage
  if [[ -x $here/build/bin/device_test ]]; then
    bin=$here/build/bin
  else
    export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  fi
  said=$(timeout 20 "$bin/device_test" --count_gpus) || status=$?
  ((status == 0)) || { echo "$said" && exit $((status == no_gpu ? no_gpu : 1)); }
  mkdir -p "$logs"
  find_nccl
  # So that the streams of ranks that wait for each other do not share a queue.
  export CUDA_DEVICE_MAX_CONNECTIONS=32
  parts=$(mktemp -d)
  trap 'rm -r "$parts"' EXIT
  for stage in "$@"; do
    "stage_$stage"
    (cd "$parts" && tail -v -n +1 "$stage"-*) >"$logs/stage-$stage.log"
  done
  said="stages $* in $SECONDS s${skipped[*]:+, without ${skipped[*]}}; the logs are in $logs"
  ((failed == 0)) || { echo "gpu-check: FAILED $said" && exit 1; }
  echo "gpu-check: PASSED $said"
}

bin=$here/bin logs=${OUT:-$here/logs} failed=0 skipped=()
[[ -e $here/setup.sh ]] || PATH=$PATH:/usr/local/cuda/bin
if [[ ${1-} == --pack ]]; then
  [[ $# == 2 && -n $2 && -e $here/setup.sh ]] || usage
  pack "$2"
elif [[ ${1-} == --rebuild && -d $here/src ]]; then
  (($# > 1)) || set -- "$1" "${programs[@]}"
  build_here "${@:2}"
elif [[ ! "$* " =~ ^([123]?\ )+$ ]]; then
  usage
elif [[ -e $here/setup.sh ]]; then
  (pack "$here/../build/pack") >&2
  exec "$here/../build/pack/gpu-check.sh" "$@"
else
  (($# > 0)) || set -- 1 2 3
  run "$@"
fi
