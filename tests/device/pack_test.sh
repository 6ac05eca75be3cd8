#!/usr/bin/env bash
# Packs gpu-check.sh, moves the folder, and starts it there.
#
#   pack_test.sh BUILD_FOLDER
set -euo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
MPX_BUILD=$1 "$(dirname "${BASH_SOURCE[0]}")/../../scripts/gpu-check.sh" --pack "$work/packed"
mv "$work/packed" "$work/moved here"
(($(du -sm "$work/moved here" | cut -f1) < 60))

needs=$(LD_LIBRARY_PATH="$work/moved here/lib" ldd "$work/moved here/bin/"*)
if grep -F -e "$1" -e 'not found' <<<"$needs"; then exit 1; fi

status=0
said=$(CUDA_VISIBLE_DEVICES='' "$work/moved here/gpu-check.sh") || status=$?
echo "$said"
[[ $status == 77 && $said == *'no GPU can be used'* ]]

# It builds from its own sources and dependencies.
CUDAARCHS=90 "$work/moved here/gpu-check.sh" --rebuild allocations
for name in hwy_DIR GTest_DIR nlohmann_json_DIR XXHASH_INCLUDE_DIR; do
  grep "^$name:PATH=$work/moved here/deps/" "$work/moved here/build/CMakeCache.txt"
done
