#include <algorithm>

#include "oracle/suite.hpp"
#include "oracle/wire_bound.hpp"
#include "support/expectations.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

float rounded(DType dtype, float value) {
  return static_cast<float>(oracle::value_of(dtype, oracle::round_to(dtype, value).code));
}

// One value of a block through its code, by the formulas of the manual.
float through_block(Wire wire, float x, float amax) {
  if (wire == Wire::mxfp8) {
    const int exponent =
        amax == 0 ? -127 : std::max(-127, static_cast<int>(std::ceil(std::log2(amax / 448.0))));
    return std::ldexp(rounded(DType::e4m3fn, std::ldexp(x, -exponent)), exponent);
  }
  const float target = wire == Wire::fp8 ? 448 : 127;
  const float k = amax < 0x1p-64F ? 0x1p64F : amax > 0x1p64F ? 0x1p-64F : 1;
  const float scaled = std::clamp(x * k * (amax == 0 ? 0 : target / (amax * k)), -target, target);
  const float code =
      wire == Wire::fp8 ? rounded(DType::e4m3fn, scaled) : std::nearbyint(scaled) + 0.0F;
  return std::clamp(code * (amax * k / target) / k, -amax, amax);
}

void send(Wire wire, std::span<float> values) {
  const std::size_t length = wire == Wire::mxfp8 ? 32 : 128;
  for (std::size_t first = 0; first < values.size(); first += length) {
    const auto block = values.subspan(first, std::min(length, values.size() - first));
    float amax = 0;
    for (const float x : block) amax = std::max(amax, std::fabs(x));
    for (float& x : block) {
      x = wire == Wire::bf16   ? rounded(DType::bf16, x)
          : wire == Wire::fp16 ? rounded(DType::fp16, x)
                               : through_block(wire, x, amax);
    }
  }
}

Values tree_sum(std::vector<Values> terms) {
  for (std::size_t n = terms.size(); n > 1; n = (n + 1) / 2) {
    for (std::size_t i = 0; i < n; i += 2) {
      terms[i / 2] = terms[i];
      for (std::size_t j = 0; i + 1 < n && j < terms[i].size(); ++j)
        terms[i / 2][j] += terms[i + 1][j];
    }
  }
  return terms[0];
}

// What an owner has, of one slice of the ranks' inputs.
Values owners_sum(Wire wire, const oracle::Senders& senders, const std::vector<Values>& inputs,
                  std::size_t first, std::size_t count) {
  std::vector<Values> sent;
  for (const std::vector<int>& host : senders) {
    std::vector<Values> terms;
    terms.reserve(host.size());
    for (const int rank : host)
      terms.emplace_back(&inputs[rank][first], &inputs[rank][first] + count);
    send(wire, sent.emplace_back(tree_sum(terms)));
  }
  return tree_sum(sent);
}

Values scaled(Values values, float factor, DType dtype = DType::fp32) {
  for (float& value : values) value = rounded(dtype, value * factor);
  return values;
}

class Wires : public testing::TestWithParam<Wire> {};
INSTANTIATE_TEST_SUITE_P(Of, Wires, testing::ValuesIn(kLossyWires), wire_name);

TEST_P(Wires, GiveTheBitsOfAModelWhateverTheChunks) {
  constexpr int kSenders = 5;
  constexpr std::size_t kOwned = 1001;
  constexpr std::size_t kElements = kSenders * kOwned;
  const Wire wire = GetParam();
  std::vector<Values> inputs(kSenders);
  for (int rank = 0; rank < kSenders; ++rank)
    inputs[rank] = scaled(normal(kElements, rank), 1, DType::bf16);
  const oracle::Senders alone = {{0}, {1}, {2}, {3}, {4}};

  for (const auto& [world, hosts] :
       {std::pair{World{kSenders, kShm, tiny_chunks()}, alone},
        {World{kSenders, kDoubling}, alone},
        {World{kSenders, kPairs, tiny_chunks()}, {{0, 1}, {2, 3}, {4}}},
        {World{kSenders, {"in turn", Algorithm::automatic, round_robin<2>}},
         {{0, 2, 4}, {1, 3}}}}) {
    const oracle::Senders& senders = hosts;
    world.run([&](const Communicator& comm) {
      const std::size_t first = comm.rank() * kOwned;
      Elements input = elements_of(DType::bf16, inputs[comm.rank()]);
      Elements whole(DType::fp16, kElements);
      Elements slice(DType::fp32, kOwned);
      // 0.1 is 0.8 times 2^-3.
      const ReduceOptions options = {.op = Op::mean, .scale = 0.1, .wire = wire};
      EXPECT_FALSE(comm.allreduce(input.buffer(), whole.buffer(), options).found_inf());
      Values sum = scaled(owners_sum(wire, senders, inputs, 0, kElements),
                          static_cast<float>(0.8 / kSenders));
      send(wire, sum);
      EXPECT_EQ(whole.values(), scaled(sum, 0.125F, DType::fp16));

      comm.reduce_scatter(input.buffer(), slice.buffer(), options);
      EXPECT_EQ(slice.values(), scaled(owners_sum(wire, senders, inputs, first, kOwned),
                                       static_cast<float>(0.1 / kSenders)));

      comm.allgather(input.part(0, kOwned).times(3), whole.buffer(), {.wire = wire});
      Values gathered;
      for (const Values& values : inputs) {
        Values part = scaled({values.begin(), values.begin() + kOwned}, 3);
        send(wire, part);
        std::ranges::copy(scaled(part, 1, DType::fp16), std::back_inserter(gathered));
      }
      EXPECT_EQ(whole.values(), gathered);
    });
  }
}

TEST_P(Wires, RandomProblemsStayWithinTheBoundWithTheSameBitsOnAllRanks) {
  for (const World& world : {World{3, kShm, tiny_chunks()}, World{7, kTwoLevel, tiny_chunks()}}) {
    std::vector<oracle::Problem> problems;
    for (int i = 0; i < 4; ++i) {
      const std::uint64_t random = oracle::mix(static_cast<int>(GetParam()), i + world.size);
      const oracle::Case subject{oracle::all_collectives()[i % 3],
                                 i == 0 ? DType::fp32 : kFloatTypes[random % 8],
                                 i == 3 ? kFloatTypes[random / 8 % 8] : DType::fp32, GetParam()};
      std::ranges::copy(oracle::suite(subject, world.size, random, 12'000),
                        std::back_inserter(problems));
    }
    expect_all_right(world, problems);
  }
}

TEST_P(Wires, BlocksOfAnySizeSideBySideKeepTheirRelativePrecision) {
  if (GetParam() == Wire::fp16) GTEST_SKIP() << "it has no scale, and no such range";
  World{4, kPairs}.run([](const Communicator& comm) {
    constexpr std::array kSizes = {0.0F, 1e-37F, 1e-4F, 1e4F, 1e37F};
    Values values;
    for (const float size : kSizes)
      std::ranges::copy(normal(128, 1, size), std::back_inserter(values));
    values.push_back(0x1p20F);
    Elements data = floats(values);
    EXPECT_FALSE(comm.allreduce(data.buffer(), {.op = Op::mean, .wire = GetParam()}).found_inf());
    const Values result = data.values();
    EXPECT_EQ(Values(result.begin(), result.begin() + 128), Values(128, 0));
    for (std::size_t block = 1; block < kSizes.size(); ++block) {
      EXPECT_LT(
          relative_error(&result[128 * block], {&values[128 * block], &values[128 * block + 128]}),
          0.04)
          << block;
    }
    EXPECT_EQ(result.back(), 0x1p20F);
  });
}

TEST_P(Wires, AnInfOnOneRankIsFlaggedOnAll) {
  World{5, kPairs}.run([](const Communicator& comm) {
    Values values(5000, 1);
    if (comm.rank() == 3) values.back() = INFINITY;
    Elements data = floats(values);
    Elements slice(DType::fp32, 1000);
    Elements all(DType::fp32, 25'000);
    EXPECT_TRUE(
        comm.reduce_scatter(data.buffer(), slice.buffer(), {.wire = GetParam()}).found_inf());
    EXPECT_TRUE(comm.allgather(data.buffer(), all.buffer(), {.wire = GetParam()}).found_inf());
    EXPECT_TRUE(comm.allreduce(data.buffer(), {.wire = GetParam()}).found_inf());
    EXPECT_FALSE(std::isfinite(data.values().back()));
  });
}

TEST(Fp16Wire, FlagsItsOwnOverflowAndLetsALossScaleProtectSmallValuesBothWays) {
  World{2}.run([](const Communicator& comm) {
    Elements large = floats({40'000});
    EXPECT_TRUE(comm.allreduce(large.buffer(), {.wire = Wire::fp16}).found_inf());
    Elements small = floats({0x1p-14F});
    comm.allreduce(small.buffer(), {.scale = 0x1p-16, .wire = Wire::fp16});
    EXPECT_EQ(small.values(), Values{0x1p-29F});
  });
}

TEST(LossyWire, ASingleRankLosesNothing) {
  World{1}.run([](const Communicator& comm) {
    Elements data = floats(normal(300, 0));
    ErrorFeedback feedback;
    comm.allreduce(data.buffer(), {.wire = Wire::int8, .feedback = &feedback});
    EXPECT_EQ(data.values(), normal(300, 0));
  });
}

TEST(LossyWire, RefusesIntegersAndExtremesAndRanksThatDiffer) {
  World{3, kPairs}.run([](const Communicator& comm) {
    Elements whole(DType::int32, 8);
    Elements data(DType::fp32, 8);
    const auto refusal = [&](const Buffer& buffer, const ReduceOptions& options,
                             ErrorCode code = ErrorCode::invalid_argument) {
      return error_of(code, [&] { comm.allreduce(buffer, options); });
    };
    EXPECT_THAT(refusal(whole.buffer(), {.wire = Wire::fp8}),
                HasSubstr("int32 needs the exact wire, not fp8"));
    EXPECT_THAT(refusal(data.buffer(), {.op = Op::max, .wire = Wire::bf16}),
                HasSubstr("max needs the exact wire, not bf16"));
    EXPECT_THAT(refusal(data.buffer(), {.wire = comm.rank() == 2 ? Wire::fp8 : Wire::int8},
                        ErrorCode::mismatch),
                HasSubstr("wire differs: ranks 0-1 have int8, rank 2 has fp8"));
    expect_usable(comm);
  });
}

class GaussianError : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(OnRanks, GaussianError, testing::Values(2, 8, 64),
                         testing::PrintToStringParamName());

TEST_P(GaussianError, DoesNotGrowWithTheRanks) {
  if (on_device()) GTEST_SKIP() << "a device has the host's bits, and the simulator would be slow";
  constexpr std::size_t kElements = 1 << 20;
  std::vector<Values> inputs;
  std::vector<double> exact;
  for (int rank = 0; rank < GetParam(); ++rank)
    add_to(exact, inputs.emplace_back(normal(kElements, rank)));
  World{GetParam(), kSeveralHosts}.run([&](const Communicator& comm) {
    Values result(kElements);
    for (const auto& [wire, most] :
         {std::pair{Wire::mxfp8, 0.04}, {Wire::fp8, 0.04}, {Wire::int8, 0.01}}) {
      comm.allreduce({inputs[comm.rank()].data(), kElements}, {result.data(), kElements},
                     {.wire = wire});
      if (comm.rank() != 0) continue;
      const double error = relative_error(result, exact);
      RecordProperty(std::string(to_string(wire)), std::to_string(error));
      EXPECT_LE(error, most) << to_string(wire);
      EXPECT_GT(error, most / 2) << to_string(wire);
    }
  });
}

}  // namespace
}  // namespace mpx::test
