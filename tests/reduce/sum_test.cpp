#include <cfenv>
#include <cmath>
#include <numeric>

#include "oracle/problem.hpp"
#include "reduce/kernels.hpp"
#include "support/elements.hpp"
#include "support/simd_test.hpp"

namespace mpx::test {
namespace {

using oracle::Code;
using oracle::Pattern;

class Sum : public SimdTest {};
INSTANTIATE_TEST_SUITE_P(On, Sum, testing::ValuesIn(SimdTest::targets()), SimdTest::name);

// Every rank's input to a problem with one buffer.
struct Inputs {
  explicit Inputs(const oracle::Problem& problem) : data(problem, problem.buffers[0]) {
    for (int rank = 0; rank < problem.ranks; ++rank) {
      Elements& input = elements.emplace_back(data.spec().in, data.spec().count);
      for (std::size_t i = 0; i < input.size(); ++i) input.set(i, data.input(rank, i));
      buffers.push_back(input.buffer().times(data.multiplier(rank)));
    }
  }

  void expect(const Elements& output, bool flag, const std::string& context) {
    bool expected_flag = false;
    for (std::size_t i = 0; i < output.size(); ++i) {
      const oracle::Rounded expected = data.expected(i);
      expected_flag = expected_flag || expected.flagged;
      ASSERT_EQ(output[i], expected.code) << "index " << i << " of " << context;
    }
    ASSERT_EQ(flag, expected_flag) << context;
  }

  oracle::Data data;
  std::vector<Elements> elements;
  std::vector<ConstBuffer> buffers;
};

void expect_reduced(const oracle::Problem& problem) {
  Inputs inputs(problem);
  Elements output(problem.buffers[0].out, problem.buffers[0].count);
  const Result result =
      reduce_local(inputs.buffers, output.buffer(), problem.op, problem.accum, problem.scale);
  inputs.expect(output, result.found_inf(), describe(problem));
}

TEST_P(Sum, FollowsTheContractForEveryInputAccumulatorAndOutput) {
  std::uint64_t seed = 0;
  for (const DType in : kFloatTypes) {
    for (const DType accum : kFloatTypes) {
      for (const DType out : kFloatTypes) {
        for (const Pattern pattern :
             {Pattern::wide, Pattern::ordered, Pattern::any_bits, Pattern::one_inf}) {
          const std::uint64_t random = oracle::mix(7, ++seed);
          expect_reduced({.ranks = 1 + static_cast<int>(random % 7),
                          .buffers = {{.count = 64 + random / 7 % 100,
                                       .in = in,
                                       .out = out,
                                       .pattern = pattern,
                                       .seed = seed,
                                       .multipliers = (random >> 40) % 3 == 0}},
                          .op = (random >> 50) % 2 == 0 ? Op::sum : Op::mean,
                          .accum = accum,
                          .scale = (random >> 51) % 2 == 0 ? 1 : 0.3});
        }
      }
    }
  }
}

TEST_P(Sum, TakesMaxAndMinOfEveryTypeAndWrapsIntegers) {
  for (const DType dtype : all_dtypes()) {
    for (const Op op : {Op::sum, Op::max, Op::min}) {
      for (const int ranks : {1, 2, 3, 6}) {
        for (const Pattern pattern :
             {Pattern::any_bits, Pattern::wide, Pattern::one_inf, Pattern::one_nan}) {
          expect_reduced({.ranks = ranks,
                          .buffers = {{.count = 1301,
                                       .in = dtype,
                                       .out = dtype,
                                       .pattern = pattern,
                                       .seed = 5,
                                       .multipliers = is_float(dtype) && ranks == 3}},
                          .op = op});
        }
      }
    }
  }
}

TEST_P(Sum, GivesTheContractsBitsForAllPairsOfBytes) {
  for (const DType dtype : std::span(kFloatTypes).subspan(3)) {
    for (const Op op : {Op::sum, Op::mean, Op::max, Op::min}) {
      // Sorted by flag, so that the fused loop sees every pair that is in range.
      std::array<std::vector<std::array<oracle::Term, 2>>, 2> pairs;
      const oracle::Arithmetic arithmetic{dtype, dtype, op};
      for (Code both = 0; both < 65536; ++both) {
        const std::array terms = {oracle::Term{both / 256}, oracle::Term{both % 256}};
        pairs.at(oracle::reduced(arithmetic, terms).flagged ? 1 : 0).push_back(terms);
      }
      for (const bool flagged : {false, true}) {
        const auto& group = pairs.at(flagged ? 1 : 0);
        Elements a(dtype, group.size());
        Elements b(dtype, group.size());
        for (std::size_t i = 0; i < group.size(); ++i) {
          a.set(i, group[i][0].code);
          b.set(i, group[i][1].code);
        }
        for (std::size_t i = 0, step = flagged ? 1 : group.size(); i < group.size(); i += step) {
          const std::array inputs = {a.part(i, step), b.part(i, step)};
          ASSERT_EQ(reduce_local(inputs, inputs[0], op).found_inf(), flagged);
        }
        for (std::size_t i = 0; i < group.size(); ++i) {
          ASSERT_EQ(a[i], oracle::reduced(arithmetic, group[i]).code)
              << to_string(dtype) << ' ' << to_string(op) << ' ' << group[i][0].code << ' '
              << group[i][1].code;
        }
      }
    }
  }
}

TEST_P(Sum, RoundsSixteenBitSumsAtEveryTie) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    // Each code plus a little less than, exactly, and a little more than half of its last place.
    for (const float part : {0.499F, 0.5F, 0.51F}) {
      Elements a(dtype, 65536);
      Elements b(dtype, 65536);
      Elements sum(dtype, 65536);
      for (Code code = 0; code < 65536; ++code) {
        const double gap =
            oracle::value_of(dtype, (code + 1) % 65536) - oracle::value_of(dtype, code);
        a.set(code, code);
        b.set(code, oracle::round_to(dtype, static_cast<float>(gap) * part).code);
      }
      reduce_local(std::array{a.buffer(), b.buffer()}, sum.buffer());
      for (Code code = 0; code < 65536; ++code) {
        const std::array terms = {oracle::Term{code}, oracle::Term{b[code]}};
        ASSERT_EQ(sum[code], oracle::reduced({dtype, dtype}, terms).code)
            << to_string(dtype) << ' ' << code;
      }
    }
  }
}

// The tuned paths fold powers of two into the factor and the multipliers.
TEST_P(Sum, KeepsItsBitsUnderExtremeFactorsAndMultipliers) {
  for (const DType in : kFloatTypes) {
    for (const DType out : kFloatTypes) {
      for (const float factor : {0.0F, 3e38F, 1.1e-38F, 1.3e-41F, -1e-44F}) {
        for (const float multiplier : {1.0F, 0.0F, 2e38F, 1e35F, 1e-42F, INFINITY, NAN}) {
          Inputs inputs(
              {.ranks = 2,
               .buffers = {{.count = 128, .in = in, .out = in, .pattern = Pattern::wide}}});
          inputs.buffers[1].multiplier = multiplier;
          Elements output(out, 128);
          const bool flag =
              reduce_local(inputs.buffers, output.buffer(), Op::sum, DType::fp32, factor)
                  .found_inf();
          bool expected_flag = false;
          for (std::size_t i = 0; i < 128; ++i) {
            const std::array terms = {oracle::Term{inputs.elements[0][i]},
                                      oracle::Term{inputs.elements[1][i], multiplier}};
            const oracle::Rounded expected =
                oracle::reduced({in, out, Op::sum, DType::fp32, factor}, terms);
            expected_flag = expected_flag || expected.flagged;
            ASSERT_EQ(output[i], expected.code)
                << to_string(in) << ' ' << to_string(out) << ' ' << factor << ' ' << multiplier;
          }
          ASSERT_EQ(flag, expected_flag);
        }
      }
    }
  }
}

TEST_P(Sum, BuildsTheSameTreeFromPartialSumsOfMixedLevels) {
  const std::vector<std::vector<int>> layouts = {
      {4, 2, 2, 4}, {1, 1, 2, 4, 1}, {8, 4, 2, 1}, {2, 1, 1, 1, 1, 1}, {4, 3}, {16, 1, 1, 2, 4, 5}};
  for (const auto& groups : layouts) {
    for (const DType accum : {DType::fp32, DType::bf16, DType::e5m2}) {
      const oracle::Problem problem{.ranks = std::accumulate(groups.begin(), groups.end(), 0),
                                    .buffers = {{.count = 2500,
                                                 .in = DType::bf16,
                                                 .out = DType::fp32,
                                                 .pattern = Pattern::ordered}},
                                    .accum = accum};
      Inputs inputs(problem);
      std::vector<Elements> partials;
      std::vector<detail::Source> sources;
      std::size_t first = 0;
      for (const int group : groups) {
        if (group == 1) {
          sources.push_back({inputs.buffers[first].data, DType::bf16});
        } else {
          const Buffer partial = partials.emplace_back(accum, 2500).buffer();
          reduce_local(std::span(inputs.buffers).subspan(first, group), partial, Op::sum, accum);
          sources.push_back(
              {partial.data, accum, {}, static_cast<int>(std::bit_width(group - 1U))});
        }
        first += group;
      }
      Elements output(DType::fp32, 2500);
      Elements copy(DType::fp32, 2500);
      detail::StatusData status;
      detail::host_kernels().reduce({.sources = sources,
                                     .accum = accum,
                                     .sinks = {output.buffer().data, copy.buffer().data},
                                     .count = 2500,
                                     .status = &status},
                                    {});
      inputs.expect(output, status.found_inf != 0, describe(problem));
      EXPECT_EQ(copy, output);
    }
  }
}

TEST_P(Sum, AddsTheSquaresOfItsRoundedResultsInFp64) {
  const auto squares = [](DType in, Code code, DType out, std::size_t count) {
    Elements input(in, count, code);
    Elements output(out, count);
    const std::array sources = {detail::Source{input.buffer().data, in},
                                detail::Source{input.buffer().data, in}};
    detail::StatusData status{.sum_of_squares = 1};
    detail::host_kernels().reduce({.sources = sources,
                                   .out = out,
                                   .sinks = {output.buffer().data},
                                   .count = count,
                                   .sum_squares = true,
                                   .status = &status},
                                  {});
    return status.sum_of_squares;
  };
  EXPECT_EQ(squares(DType::fp16, 0x65DC, DType::fp32, 2501), 1 + 2501 * 9e6);  // 1500 + 1500
  EXPECT_EQ(squares(DType::fp16, 0x65DC, DType::e5m2, 3), 1 + 3 * 3072.0 * 3072);
  EXPECT_EQ(squares(DType::fp32, 0x7E000000, DType::fp32, 128), 0x1p259);  // Far beyond fp32.
}

TEST_P(Sum, HandlesAThousandSources) {
  expect_reduced(
      {.ranks = 1023, .buffers = {{.count = 700, .in = DType::bf16, .pattern = Pattern::ordered}}});
}

TEST_P(Sum, IgnoresAndRestoresTheCallersRoundingModeAndTraps) {
  const oracle::Problem problem{
      .ranks = 3,
      .buffers = {{.count = 999, .out = DType::e4m3fn, .pattern = Pattern::any_bits}},
      .op = Op::mean};
  Inputs inputs(problem);
  Elements output(DType::e4m3fn, 999);
  std::fesetround(FE_UPWARD);
  feenableexcept(FE_INVALID | FE_OVERFLOW);
  const int traps = fegetexcept();
  const bool flag = reduce_local(inputs.buffers, output.buffer(), Op::mean).found_inf();
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  EXPECT_EQ(fegetexcept(), traps);
  std::fesetenv(FE_DFL_ENV);
  inputs.expect(output, flag, describe(problem));
}

}  // namespace
}  // namespace mpx::test
