#include "oracle/suite.hpp"

#include <algorithm>
#include <array>

namespace mpx::oracle {
namespace {

class SuiteBuilder {
 public:
  SuiteBuilder(const Case& subject, int ranks, std::uint64_t seed)
      : subject_(subject), ranks_(ranks), state_(seed) {}

  std::vector<Problem> build(std::size_t largest_count) {
    const std::size_t medium = std::max<std::size_t>(largest_count / 32, 8);
    const std::size_t n = ranks_;

    // Plain sums, which mscclpp's checker would know.
    for (const std::size_t count : {std::size_t{1}, n + 1, std::size_t{1023}, near(medium)}) {
      add({buffer(count, Pattern::uniform)});
    }
    add({buffer(near(largest_count), Pattern::wide)}).buffers[0].period = kPrimePeriod;

    // Around the edges of vectors, blocks and eager messages.
    const std::array<std::size_t, 12> awkward = {0,   n - 1, 3,   31,  33,   127,
                                                 129, 255,   257, 513, 2049, 4099};
    constexpr std::array kPatterns = {Pattern::wide, Pattern::ordered, Pattern::any_bits};
    for (const std::size_t count : awkward) vary(add({buffer(count, kPatterns[below(3)])}));
    for (const Pattern pattern : kPatterns) {
      add({buffer(1 + below(200), pattern)});
      vary(add({buffer(near(medium), pattern)}));
    }
    for (const Pattern pattern : {Pattern::one_inf, Pattern::one_nan, Pattern::one_overflow}) {
      add({buffer(1 + below(200), pattern)}).check_inf = true;
      add({buffer(near(medium), pattern)}).check_inf = true;
    }
    for (const Op op : {Op::mean, Op::max, Op::min}) {
      if (!reduces(subject_.collective) || (op == Op::mean && !is_float(subject_.dtype))) continue;
      if (op != Op::mean && subject_.wire != Wire::exact) continue;
      add({buffer(1 + below(200), Pattern::any_bits)}).op = op;
      add({buffer(near(medium / 2), Pattern::wide)}).op = op;
    }

    // Lists, small enough to be eager and large enough to span chunks.
    for (const std::size_t most : {std::size_t{12}, medium}) {
      std::vector<BufferSpec> list;
      for (const std::size_t count :
           {below(most), std::size_t{0}, std::size_t{1}, below(most), below(most)}) {
        list.push_back(buffer(count, Pattern::wide));
      }
      vary(add(list));
    }
    return std::move(problems_);
  }

 private:
  std::uint64_t random() { return mix(state_, ++draws_); }
  std::size_t below(std::size_t limit) { return random() % limit; }
  std::size_t near(std::size_t count) { return count + below(count / 8 + 1); }

  BufferSpec buffer(std::size_t count, Pattern pattern) {
    BufferSpec spec{.count = count,
                    .in = subject_.dtype,
                    .out = subject_.dtype,
                    .pattern = pattern,
                    .seed = random()};
    if (!is_sliced(subject_.collective)) return spec;
    if (count >= static_cast<std::size_t>(ranks_) && below(2) == 0) {
      spec.count -= count % ranks_;
      return spec;
    }
    // Random cuts, some of which coincide and leave a rank nothing.
    std::vector<std::size_t> cuts = {0, count};
    for (int rank = 1; rank < ranks_; ++rank) {
      cuts.push_back(below(4) == 0 ? cuts[below(cuts.size())] : below(count + 1));
    }
    std::sort(cuts.begin(), cuts.end());
    for (int rank = 0; rank < ranks_; ++rank) spec.counts.push_back(cuts[rank + 1] - cuts[rank]);
    return spec;
  }

  Problem& add(const std::vector<BufferSpec>& buffers) {
    return problems_.emplace_back(Problem{.collective = subject_.collective,
                                          .ranks = ranks_,
                                          .buffers = buffers,
                                          .accum = subject_.accum,
                                          .wire = subject_.wire,
                                          .root = static_cast<int>(below(ranks_)),
                                          .check_inf = below(2) == 0,
                                          .in_place = below(2) == 0,
                                          .misaligned = below(4) != 0});
  }

  void vary(Problem& problem) {
    if (!is_float(subject_.dtype)) return;
    if (reduces(problem.collective)) {
      constexpr std::array kScales = {1.0, 1.0, 1.0 / 1024, 0.1, -3.0};
      problem.op = below(3) == 0 ? Op::mean : Op::sum;
      problem.scale = kScales[below(kScales.size())];
    }
    for (BufferSpec& spec : problem.buffers) {
      spec.multipliers = below(3) == 0;
      const DType out = all_dtypes()[below(all_dtypes().size())];
      if (below(3) != 0) spec.out = is_float(out) ? out : DType::fp32;
    }
  }

  Case subject_;
  int ranks_;
  std::uint64_t state_;
  std::uint64_t draws_ = 0;
  std::vector<Problem> problems_;
};

}  // namespace

std::vector<Problem> suite(const Case& subject, int ranks, std::uint64_t seed,
                           std::size_t largest_bytes) {
  for (const auto part : {static_cast<int>(subject.collective), static_cast<int>(subject.dtype),
                          static_cast<int>(subject.accum)}) {
    seed = mix(seed, part);
  }
  return SuiteBuilder(subject, ranks, seed).build(largest_bytes / size_of(subject.dtype));
}

std::vector<Problem> plain_sums(const Case& subject, int ranks, std::uint64_t seed,
                                std::size_t largest_bytes) {
  // Libraries change their algorithm with the size.
  std::vector<Problem> problems;
  for (std::size_t count = largest_bytes / size_of(subject.dtype); count > 0; count /= 4) {
    const std::uint64_t random = mix(seed, count);
    problems.push_back({.ranks = ranks,
                        .buffers = {{.count = count + random % (count / 8 + 1),
                                     .in = subject.dtype,
                                     .out = subject.dtype,
                                     .seed = random}},
                        .accum = subject.accum,
                        .in_place = (random >> 32) % 2 == 0});
  }
  return problems;
}

}  // namespace mpx::oracle
