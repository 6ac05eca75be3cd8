#!/usr/bin/env bash
# Runs libFuzzer, with AddressSanitizer and UndefinedBehaviorSanitizer, on the readers of checkpoints,
# scaler state and packed messages.
#
#   scripts/fuzz.sh [SECONDS]    300 by default
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh

mpx_require build test fuzz
cmake --preset fuzz
cmake --build --preset fuzz
cd build/fuzz
mkdir -p corpus
bin/fuzzer corpus -max_total_time="${1:-300}" -max_len=20000 -malloc_limit_mb=16 -timeout=10
