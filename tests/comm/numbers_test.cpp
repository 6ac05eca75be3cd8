// Sums that other libraries get wrong, with results worked out from the contract.
#include <bit>
#include <cmath>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/float_control.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using oracle::Code;

struct Example {
  DType in;
  std::vector<float> values;  // By rank.
  ReduceOptions options = {};
  std::optional<DType> out = {};
  std::vector<float> multipliers = {};
};

class Numbers : public testing::TestWithParam<Mode> {
 protected:
  // Expects `result` in every element on every rank, in tails, vector bodies and several chunks.
  static void expect(const Example& example, Code result, bool flag) {
    World{static_cast<int>(example.values.size()), GetParam(), tiny_chunks()}.run(
        [&](const Communicator& comm) {
          for (const std::size_t count : {1, 101, 3001}) {
            Elements input(example.in, count,
                           oracle::round_to(example.in, example.values[comm.rank()]).code);
            Elements output(example.out.value_or(example.in), count);
            const float multiplier =
                example.multipliers.empty() ? 1 : example.multipliers[comm.rank()];
            const Result got =
                comm.allreduce(input.buffer().times(multiplier), output.buffer(), example.options);
            EXPECT_EQ(got.found_inf(), flag) << "count " << count;
            EXPECT_EQ(output, Elements(output.buffer().dtype, count, result))
                << "count " << count << " starts with " << output[0];
          }
        });
  }
};
INSTANTIATE_TEST_SUITE_P(By, Numbers, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

Code fp32(float value) { return std::bit_cast<Code>(value); }

TEST_P(Numbers, ASumIsRoundedOnce) {
  expect({DType::bf16, {256, 1, 1}}, 0x4381, false);                          // 258
  expect({DType::bf16, {256, 1, 1}, {.accum = DType::bf16}}, 0x4380, false);  // 256
  expect({DType::e4m3fn, std::vector<float>(32, 1)}, 0x60, false);            // 32
}

TEST_P(Numbers, NeighboursAreAddedFirst) {
  expect({DType::fp32, {0x1p24F, 1, 1, -0x1p24F}}, fp32(1), false);
  // The odd one out moves up: ((a + b) + (c + d)) + e.
  expect({DType::fp32, {0x1p24F, 0, 1, 1, -0x1p24F}}, fp32(2), false);
}

TEST_P(Numbers, AMeanNeitherOverflowsNorFlushes) {
  expect({DType::fp16, {40000, 40000}, {.op = Op::mean}}, 0x78E2, false);
  expect({DType::fp16, std::vector<float>(4, 0x1p-24F), {.op = Op::mean}}, 0x0001, false);
}

TEST_P(Numbers, OverflowDependsOnTheAccumulatorAndTheOutput) {
  expect({DType::fp16, {40000, 40000}}, 0x7C00, true);
  expect({DType::fp16, {40000, 40000}, {}, DType::fp32}, fp32(80000), false);
  expect({DType::fp16, {60000, 60000, -60000}}, 0x7B53, false);
  expect({DType::fp16, {60000, 60000, -60000}, {.accum = DType::fp16}}, 0x7C00, true);
  expect({DType::fp32, {1e38F, 1e38F}, {.scale = 2}}, 0x7F800000, true);
}

TEST_P(Numbers, SaturationIsFlagged) {
  expect({DType::e4m3fn, {448, 16}}, 0x7E, false);
  expect({DType::e4m3fn, {448, 18}}, 0x7E, true);
  expect({DType::e4m3b15, {1.5, 1.5}}, 0x7F, true);
  // The result shows nothing, so only the flag can tell.
  expect({DType::fp32, {0, 0, 0, 1000, -448}, {.accum = DType::e4m3fn}}, fp32(0), true);
}

TEST_P(Numbers, NaNIsCanonicalAndPropagates) {
  expect({DType::bf16, {INFINITY, -INFINITY}}, 0x7FC0, true);
  expect({DType::fp32, {INFINITY, -INFINITY}}, 0x7FC00000, true);
  for (const Op op : {Op::max, Op::min}) {
    expect({DType::fp16, {NAN, 5}, {.op = op}}, 0x7E00, true);
    expect({DType::fp16, {5, NAN}, {.op = op}}, 0x7E00, true);
  }
}

TEST_P(Numbers, MaxAndMinOrderZerosAndFlagWhatTheyDrop) {
  expect({DType::bf16, {-0.0F, 0.0F, -0.0F}, {.op = Op::max}}, 0x0000, false);
  expect({DType::bf16, {0.0F, -0.0F, 0.0F}, {.op = Op::min}}, 0x8000, false);
  expect({DType::bf16, {-0.0F, -0.0F}}, 0x8000, false);
  expect({DType::fp32, {5, -INFINITY, 4}, {.op = Op::max}}, fp32(5), true);
  expect({DType::fp32, {257, 1}, {.op = Op::max, .accum = DType::e4m3b15}}, fp32(257), false);
}

TEST_P(Numbers, EachRankHasItsOwnMultiplier) {
  expect({DType::e4m3fn, {1, 1}, {}, DType::fp32, {1, 4}}, fp32(5), false);
}

TEST_P(Numbers, AllPairsOfBytesFollowTheContract) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    for (const DType dtype : std::span(kFloatTypes).subspan(3)) {
      for (const DType accum : {DType::fp32, DType::fp16, dtype}) {
        Bytes codes(65536);
        for (Code i = 0; i < 65536; ++i)
          codes[i] = static_cast<unsigned char>(comm.rank() == 0 ? i / 256 : i % 256);
        Elements data(dtype, codes);
        EXPECT_TRUE(comm.allreduce(data.buffer(), {.accum = accum}).found_inf());
        codes = data.bytes();
        for (Code i = 0; i < 65536; ++i) {
          const std::array terms = {oracle::Term{i / 256}, oracle::Term{i % 256}};
          ASSERT_EQ(codes[i], oracle::reduced({dtype, dtype, Op::sum, accum}, terms).code)
              << to_string(dtype) << ' ' << i;
        }
      }
    }
  });
}

TEST_P(Numbers, AnInfInTheLastElementOfTheLastRankReachesEveryRank) {
  World{5, GetParam(), tiny_chunks()}.run([&](const Communicator& comm) {
    for (const std::size_t share : {1, 2000}) {
      Elements input(DType::bf16, 5 * share);
      Elements shard(DType::fp32, share);
      EXPECT_FALSE(comm.reduce_scatter(input.buffer(), shard.buffer()).found_inf());
      if (comm.rank() == 4) input.set(input.size() - 1, 0x7F80);
      EXPECT_TRUE(comm.reduce_scatter(input.buffer(), shard.buffer()).found_inf());
    }
  });
}

TEST_P(Numbers, ACopyKeepsItsBitsAndFlagsOnlyWhenAsked) {
  World{3, GetParam(), tiny_chunks()}.run([&](const Communicator& comm) {
    constexpr Code kOddNan = 0xFF81;
    for (const std::size_t share : {1, 2000}) {
      Elements own(DType::bf16, share, comm.rank() == 1 ? kOddNan : 0);
      Elements all(DType::bf16, 3 * share);
      EXPECT_FALSE(comm.allgather(own.buffer(), all.buffer()).found_inf());
      EXPECT_EQ(all[share], kOddNan);
      EXPECT_TRUE(comm.allgather(own.buffer(), all.buffer(), {.check_inf = true}).found_inf());
      EXPECT_EQ(all[share], kOddNan);

      Elements wide(DType::fp32, 3 * share);
      EXPECT_TRUE(comm.allgather(own.buffer(), wide.buffer()).found_inf());
      EXPECT_EQ(wide[share], 0x7FC00000);

      EXPECT_FALSE(comm.broadcast(own.buffer(), 1).found_inf());
      EXPECT_EQ(own[share - 1], kOddNan);
      EXPECT_TRUE(comm.broadcast(own.buffer(), 2, {.check_inf = true}).found_inf());
    }
  });
}

TEST_P(Numbers, AStatusAccumulatesAndAResultNeverChanges) {
  World{2, GetParam()}.run([&](const Communicator& comm) {
    Status status;
    Elements clean(DType::fp16, 4);
    Elements bad(DType::fp16, 4, comm.rank() == 1 ? 0x7C00 : 0);
    const Result first = comm.allreduce(clean.buffer(), {.status = &status});
    EXPECT_FALSE(status.found_inf());
    const Result second = comm.allreduce(bad.buffer(), {.status = &status});
    const Result third = comm.allreduce(clean.buffer(), {.status = &status});
    first.wait();
    EXPECT_TRUE(first.ready());
    EXPECT_FALSE(first.found_inf());
    EXPECT_TRUE(second.found_inf());
    EXPECT_FALSE(third.found_inf());
    EXPECT_TRUE(status.found_inf());
    status.reset();
    EXPECT_FALSE(status.found_inf());
  });
}

TEST_P(Numbers, FlushToZeroChangesNothingAndIsRestored) {
  World{2, GetParam()}.run([&](const Communicator& comm) {
    const std::uint64_t flushing = float_control() | kFlushToZero;
    set_float_control(flushing);
    for (const std::size_t count : {3, 30'000}) {
      Elements subnormals(DType::fp32, count, 3);
      comm.allreduce(subnormals.buffer());
      EXPECT_EQ(subnormals, Elements(DType::fp32, count, 6));
      // The factor is a subnormal.
      Elements large(DType::fp32, count, fp32(0x1p100F));
      comm.allreduce(large.buffer(), {.op = Op::mean, .scale = 0x1p-140});
      EXPECT_EQ(large, Elements(DType::fp32, count, fp32(0x1p-40F)));
    }
    EXPECT_EQ(float_control(), flushing);
  });
}

}  // namespace
}  // namespace mpx::test
