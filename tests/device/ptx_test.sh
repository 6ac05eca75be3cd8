#!/usr/bin/env bash
# Compiles the peer kernel, and compares its instructions that order memory with what the protocol
# needs, in their order. The simulator sees only the source.
#
#   ptx_test.sh NVCC ARGUMENT...
set -euo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

expected=(
  bar.red.or        # Whether the guard has failed.
  bar.red.or        # An exchange: the block's stores come before
  st.release.sys    # its signal,
  ld.acquire.sys    # and the peer's signal, with the host's word to give up,
  ld.global.cv
  bar.red.or        # before the block's loads.
  st.relaxed.sys    # The signals of failure.
  bar.sync          # The grid's status: a block's part comes before
  membar.gl
  atom.global.inc   # its arrival,
  membar.gl         # and that before the last block's loads.
  bar.sync
)
# Any other order or scope would show, and so would a load through the non-coherent cache.
ordering='\b(bar\.(red\.or|sync)|(ld|st|atom|red)\.(acquire|release|acq_rel|relaxed|volatile)\.[a-z]+'
ordering+='|ld\.global\.(cv|[a-z.]*nc)|(membar|fence)[a-z_.]*|atom\.global\.inc)'

for architecture in sm_80 sm_90; do
  "$@" -arch=$architecture -cubin -Xptxas=-v --keep --keep-dir "$work" -o "$work/cubin" 2>"$work/log"
  # The compiler may unroll the polling, and the stores of a loop.
  found=$(grep -ohE "$ordering" "$work"/*.ptx | tr '\n' ' ' |
    sed -E 's/(ld.acquire.sys ld.global.cv )+(ld.acquire.sys )?/\1/' | tr ' ' '\n' | uniq -c |
    awk '{ print $2; if ($2 == "bar.red.or" && $1 > 1) print $2 }')
  diff <(printf '%s\n' "${expected[@]}") - <<<"$found"
  grep '0 bytes spill stores, 0 bytes spill loads' "$work/log"
  if grep -E '[1-9][0-9]* bytes spill' "$work/log"; then exit 1; fi
done
