// The contract's tree for any types, op, alignment and number of sources, in one pass.
//
// Sources are pushed in rank order. The top two are combined while their levels match, and what is
// left is folded from the right. The stack is indexed at run time, so it lies in local memory.
#pragma once

#include "reduce/cuda/blocks.cuh"
#include "reduce/cuda/terms.cuh"

namespace mpx::detail::gpu {

inline constexpr int kDeepest = 20;  // For a million ranks.

using Run = Values<kRun>;

MPX_LANE bool is_whole(DType dtype) { return dtype == DType::int32 || dtype == DType::uint8; }

// Integers pass through as the bits of the floats.
MPX_LANE Run read(const SourceRun& source, const AnyRun& raw, float weight) {
  if (!is_whole(source.dtype)) return times(widen_any(source.dtype, raw), weight);
  Run x;
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    x[i] = as_floats(source.width == 1 ? code_at<1>(raw, i) : code_at<4>(raw, i));
  return x;
}

MPX_LANE AnyRun whole_codes(const Run& x, std::size_t width) {
  AnyRun codes = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (width == 1) put_code<1>(codes, i, And(as_bits(x[i]), 0xFF));
    if (width == 4) put_code<4>(codes, i, as_bits(x[i]));
  }
  return codes;
}

template <class Combine>
MPX_LANE Run each(Run x, const Run& y, const Combine& combine) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) x[i] = combine(x[i], y[i]);
  return x;
}

MPX_LANE Run combined(const Sum& job, const Run& left, const Run& right, bool& flagged) {
  if (is_whole(job.accum)) {
    return each(left, right, [&](float a, float b) {
      const Bits x = as_bits(a);
      const Bits y = as_bits(b);
      return as_floats(job.op == Op::max ? Max(x, y) : job.op == Op::min ? Min(x, y) : Add(x, y));
    });
  }
  if (job.op == Op::sum) return each(left, right, [](float a, float b) { return Add(a, b); });
  flagged |= Max(largest_magnitude(left), largest_magnitude(right)) >= kInfBits;
  return each(left, right, [&](float a, float b) {
    return job.op == Op::max ? extreme<true>(a, b) : extreme<false>(a, b);
  });
}

// Walks a job's sources.
struct SourceIndex {
  unsigned run;
  std::uint32_t index = 0;

  MPX_LANE void advance(const SourceRun* runs) {
    if (++index < runs[run].count) return;
    index = 0;
    ++run;
  }
  [[nodiscard]] MPX_LANE std::size_t offset(const SourceRun* runs) const {
    return std::size_t{index} * runs[run].stride;
  }
};

// The codes of the results from `first` on. `x` becomes their values, if their squares are wanted.
MPX_LANE AnyRun reduce_run(const SourceRun* runs, const Sum& job, std::size_t first, int count,
                           Run& x, bool& flagged) {
  const auto load = [&](const SourceIndex& at) {
    const SourceRun& source = runs[at.run];
    return load_any(source.data + at.offset(runs), source.width, first, count);
  };
  std::array<Run, kDeepest> stack;
  int depth = 0;
  std::uint32_t levels = 0;  // A bit for each that is on the stack.
  SourceIndex cursor{job.first_run};
  AnyRun next = load(cursor);
  for (;;) {
    const SourceRun& source = runs[cursor.run];
    const std::size_t offset = cursor.offset(runs);
    const float weight = source.scaling == Scaling::none ? weight_of(source, offset) : 1;
    const AnyRun raw = next;
    cursor.advance(runs);
    const bool last = cursor.run == unsigned{job.first_run} + job.runs;
    if (!last) next = load(cursor);

    if (source.scaling == Scaling::none) {
      x = read(source, raw, weight);
    } else {
      const BlockFormat format = wire_blocks(source.dtype, source.scaling);
      const auto* const scales = reinterpret_cast<const std::byte*>(source.weight_at) + offset;
      x = wire_values(raw, source.dtype, decoding(format, load_scale(format, scales, first)));
    }
    if (job.may_copy && weight == 1) {
      flagged |= job.check_inf && largest_magnitude(x) >= kInfBits;
      return raw;
    }
    // The roundings to the accumulator and to the output share their code, which is long.
    std::uint32_t level = 1U << source.level;
    for (bool final = false;;) {
      const DType type = final ? job.out : job.accum;
      if (final && is_whole(type)) return whole_codes(x, job.out_width);
      if (final || (type != DType::fp32 && !is_whole(type))) {
        const AnyRun codes = narrow_any(type, x, flagged);
        if (!final || job.sum_squares) x = widen_any(type, codes);
        if (final) return codes;
      }
      if (last ? depth > 0 : (levels & level) != 0) {
        x = combined(job, stack[--depth], x, flagged);
        levels &= ~level;
        level *= 2;
      } else if (last) {
        if (!is_whole(job.out)) x = times(x, factor_of(job));
        final = true;
      } else {
        break;
      }
    }
    stack[depth++] = x;
    levels |= level;
  }
}

}  // namespace mpx::detail::gpu
