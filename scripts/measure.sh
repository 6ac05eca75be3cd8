#!/usr/bin/env bash
# Runs the benchmarks, keeps their JSON in build/figures, and rewrites the tables and plots of
# docs/performance.md and the README from it. Run nothing else meanwhile.
#
#   scripts/measure.sh [PART...]    all of them by default, which takes about an hour on 2 cores
#
# The parts are the functions measure_* below. `hosts` needs root, `peers` needs micromamba, and
# `finetune` and `trainers` download DistilGPT2.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
root=$PWD bin=$PWD/build/test/bin python=$PWD/build/venv/bin/python
runs=(1 2 3)

# bench RANKS NAME ARGUMENT...
bench() { mpirun -n "$1" "$bin/mpx-bench" "${@:3}" -J "$2.json" >/dev/null; }
# between RATE RANKS_PER_HOST NAME ARGUMENT...
between() {
  "$root/scripts/hosts.sh" --rate "$1" --ranks-per-host "$2" "$bin/mpx-bench" "${@:4}" -J "$PWD/$3.json" >/dev/null
}
torchrun() { "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$@"; }
# The examples end by printing their held-out loss.
loss_as() { sed -n 's/.*held-out loss:\? \([0-9.]*\)$/{"loss": \1}/p' | tail -n 1 >"$1.json"; }
licences() { cat /usr/share/common-licenses/{GPL-3,GFDL-1.3,Apache-2.0,MPL-2.0,LGPL-2.1} >licences.txt; }

measure_peers() { env -u OMP_NUM_THREADS "$root/scripts/peers.sh"; } # It would cap nproc.

measure_sweeps() {
  for run in "${runs[@]}"; do
    bench 2 "baselines-$run" --compare --sizes 1K,64K,1M,16M,64M -d bf16,fp16,e4m3fn,e5m2 -n 6 -w 2
    bench 2 "types-$run" --sizes 1M,64M -d fp32,bf16,fp16,e4m3fn,e5m2,e4m3fnuz,e4m3b15,hif8 --accum all -n 3 -w 1 -c 0
    "$bin/mpx-packing-bench" >"codec-$run.json"
  done
  for ranks in 2 8; do
    for algorithm in shm direct; do bench $ranks "memory-$algorithm-$ranks" -b 1K -e 32M -f 8 -n 2 -w 0 --algorithm $algorithm; done
  done
  MPX_RANKS_PER_HOST=4 bench 8 memory-two_level-8 -b 1K -e 32M -f 8 -n 2 -w 0 --algorithm two_level
}

measure_error() {
  export OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allreduce_algorithm=ring
  for ranks in 2 4 8 16 32 64; do bench $ranks "ring-$ranks" --compare -d bf16,e4m3fn --sizes 256K -n 1 -w 0; done
  for ranks in 2 8 64; do
    bench $ranks "wires-$ranks" --compare -d fp32 --gaussian --wire bf16,fp16,mxfp8,fp8,int8 --sizes 256K -n 1 -w 0 -c 0
  done
}

measure_hosts() {
  for run in "${runs[@]}" 4 5; do
    for transport in mpi tcp; do
      MPX_TRANSPORT=$transport between none 1 "fast-$transport-$run" -b 1K -e 16M -f 4 -w 3 --compare
    done
  done
  for run in "${runs[@]}"; do
    MPX_RANKS_PER_HOST=1 torchrun 2 "$root/bench/python/peers.py" --sizes 1K 4K 16K 64K 256K 1 4 16 \
      --parameters 0 --rounds 7 >"gloo-$run.json"
  done
  for ranks in 1 4; do
    local slow=(--sizes 16M --gaussian -n 3 -w 1 --compare)
    MPX_COMPRESS=off between 1gbit $ranks "slow-$ranks-plain" "${slow[@]}" --wire exact,bf16,mxfp8,fp8,int8
    MPX_COMPRESS=on between 1gbit $ranks "slow-$ranks-compressed" "${slow[@]}"
  done
}

measure_step() {
  for run in "${runs[@]}"; do
    bench 2 "small-$run" step --model flat,split --checkpoint .
    bench 2 "gpt2-$run" step --model gpt2 -n 6 -w 1 --checkpoint .
  done
}

measure_training() {
  train() { mpirun -n 2 "$bin/train" --seed "$seed" "${@:2}" /usr/share/common-licenses | loss_as "$1-$seed"; }
  for seed in "${runs[@]}"; do
    for state in fp32 adaptive8 bf16 fp16 fp8 hif8 mxfp8; do train $state --state $state; done
    train lean --policy bf16 --state adaptive8 --master remainder --grad-shard bf16
    MPX_RANKS_PER_HOST=1 train wire --state fp8 --wire mxfp8
    MPX_RANKS_PER_HOST=1 train feedback --state fp8 --wire mxfp8 --error-feedback
  done
  "$bin/optim_test" --gtest_filter='*TracksTheTruth*:Movement.*' | grep '^{' >moments.json
}

measure_python() {
  # Apart from the tests' packages, since transformers would import them.
  UV_SYSTEM_CERTS=1 "$root/build/venv/bin/uv" pip install --quiet --python "$python" --no-deps --target packages bitsandbytes torchao
  for run in "${runs[@]}"; do
    PYTHONPATH=$PYTHONPATH:$PWD/packages torchrun 2 "$root/bench/python/peers.py" --rounds 9 >"peers-$run.json"
    torchrun 2 "$root/bench/python/lean.py" >"lean-$run.json"
  done
  torchrun 2 "$root/bench/python/backend.py" --sizes 1 16 256 1024 4096 16384 65536 >backend.json
  for way in fp8 lean; do torchrun 2 "$root/bench/python/lean.py" --peak $way >"peak-$way.json"; done
}

measure_finetune() {
  licences
  for way in ddp mpx; do
    torchrun 2 "$root/examples/finetune/finetune.py" licences.txt --with $way --output $way.json >/dev/null
  done
}

measure_trainers() {
  licences
  local examples=$root/examples/finetune flags=(licences.txt --steps 20)
  torchrun 2 "$examples/with_trainer.py" "${flags[@]}" --with stock --checkpoints saved | loss_as trainer-reference
  torchrun 2 -m mpx.run "$examples/with_trainer.py" "${flags[@]}" --with adamw --checkpoints saved | loss_as trainer-mpx
  for way in stock:reference mpx:mpx; do
    rm -rf saved
    torchrun 2 "$examples/with_fsdp.py" "${flags[@]}" --with "${way%:*}" --checkpoint saved --batch 3 --stop-at 10 >/dev/null
    torchrun 3 "$examples/with_fsdp.py" "${flags[@]}" --with "${way%:*}" --checkpoint saved --batch 2 | loss_as "fsdp-${way#*:}"
  done
  rm -rf saved
}

(($#)) || set -- peers sweeps error hosts step training python finetune trainers
for part in "$@"; do
  declare -F "measure_$part" >/dev/null || { echo "measure.sh: there is no part '$part'" >&2 && exit 2; }
done
mpx_require build test
mpx_require_python build test plots
mpx_use_ccache
mpx_allow_mpirun
[[ -f build/test/build.ninja ]] || cmake --preset test >&2
cmake --build --preset test >&2
export PYTHONPATH=$root/build/test/python PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$root/build/test/pycache
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo

in_folder() (
  rm -rf "build/figures/$1"
  mkdir -p "build/figures/$1"
  cd "build/figures/$1"
  "measure_$1"
)
for part in "$@"; do mpx_stage "$part" in_folder "$part"; done
"$python" bench/figures/update.py build/figures
