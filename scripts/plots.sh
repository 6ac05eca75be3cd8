#!/usr/bin/env bash
# Measures, and draws docs/images/error.png. It needs Open MPI, whose ring it asks for.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
mpx_build_release
mpx_require test
mpx_require_python plots
runs=build/plots
mkdir -p $runs

for ranks in 2 4 8 16 32 64; do
  mpirun -n $ranks --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm ring \
    build/release/bin/mpx-bench --compare -d bf16,e4m3fn --sizes 256K -n 1 -w 0 -J $runs/error-$ranks.json
done
build/venv/bin/python bench/python/plots.py error docs/images/error.png $runs/error-*.json
