// The same mean gradients give the same bits, however and wherever the step runs.
#include <cfenv>

#include <numeric>

#include "state/reshard.hpp"
#include "support/expectations.hpp"
#include "support/float_control.hpp"
#include "support/net.hpp"
#include "support/simd_test.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using Counts = std::vector<std::size_t>;

// Each rank has gradients of its own. One rank alone, on the host, is then given their mean.
void expect_bits_of_one_rank(const World& world, const Counts& counts, const AdamWOptions& options,
                             int steps = 3) {
  std::vector<std::uint64_t> expected;
  const auto alone = [&](const Communicator& comm) {
    Net net(counts, DType::bf16);
    net.randomize_weights();
    ShardedAdamW adam(comm, net.parameters(), options);
    std::vector ranks(world.size, Net(counts, DType::bf16, DType::bf16));
    for (int step = 0; step < steps; ++step) {
      for (int rank = 0; rank < world.size; ++rank)
        ranks[rank].randomize_gradients(step * 100 + rank);
      for (std::size_t p = 0; p < counts.size(); ++p) {
        std::vector<Buffer> inputs(world.size);
        for (int rank = 0; rank < world.size; ++rank)
          inputs[rank] = ranks[rank].gradients[p].buffer();
        reduce_local(inputs, net.gradients[p].buffer(), Op::mean);
      }
      adam.step();
    }
    expected = fingerprint(adam);
  };
  on_host([&] { World{1}.run(alone); });
  world.run([&](const Communicator& comm) {
    Net net(counts, DType::bf16, DType::bf16);
    net.randomize_weights();
    ShardedAdamW adam(comm, net.parameters(), options);
    for (int step = 0; step < steps; ++step) {
      net.randomize_gradients(step * 100 + comm.rank());
      adam.step();
    }
    EXPECT_EQ(fingerprint(adam), expected) << to_string(options.state);
  });
}

TEST(Bits, DoNotDependOnTheNumberOfRanks) {
  for (const StateFormat state : all_state_formats()) {
    expect_bits_of_one_rank({2}, {5, 0, 11}, {.state = state});
    expect_bits_of_one_rank({4}, {3}, {.state = state});
    expect_bits_of_one_rank({3}, {50'257}, {.state = state});
    expect_bits_of_one_rank({7}, {4097, 1, 9000, 128},
                            {.amsgrad = true, .state = state, .block_size = 32});
    expect_bits_of_one_rank({2}, {10'000, 5000}, {.state = state, .block_size = 4096});
  }
  expect_bits_of_one_rank({2}, {}, {});
}

TEST(Bits, DoNotDependOnTheAlgorithm) {
  for (const Mode& mode : all_modes())
    expect_bits_of_one_rank({5, mode, tiny_chunks()}, {3000, 7, 0, 1111}, {});
}

TEST(Bits, AreTheSameInAModelLargeEnoughForSeveralLapsAndForStreaming) {
  expect_bits_of_one_rank({2}, {1'500'001, 77, 2'800'003}, {}, /*steps=*/2);
}

class BitsOnEachTarget : public SimdTest {};
INSTANTIATE_TEST_SUITE_P(On, BitsOnEachTarget, testing::ValuesIn(SimdTest::targets()),
                         SimdTest::name);

TEST_P(BitsOnEachTarget, AreThoseOfAnother) {
  const std::vector<std::uint64_t> own = varied_run();
  // For comparing processors, with --gtest_output.
  RecordProperty("bits", std::to_string(std::accumulate(own.begin(), own.end(), std::uint64_t{0})));
  if (targets().size() == 1) GTEST_SKIP() << "this build has one SIMD target";
  hwy::SetSupportedTargetsForTest(0);
  if (GetParam() != targets().back()) hwy::SetSupportedTargetsForTest(targets().back());
  ASSERT_NE(simd_target(), hwy::TargetName(GetParam()));
  EXPECT_EQ(own, varied_run());
}

TEST(Bits, DoNotDependOnTheCallersFloatMode) {
  const std::uint64_t usual = float_control();
  const auto disturb = [&] {
    set_float_control(usual | kFlushToZero);
    std::fesetround(FE_UPWARD);
  };
  const auto restore = [&] {
    EXPECT_EQ(float_control() & kFlushToZero, kFlushToZero);
    std::fesetround(FE_TONEAREST);
    set_float_control(usual);
  };
  EXPECT_EQ(varied_run(disturb, restore), varied_run());
}

TEST(Sharding, CoversEachElementOnceAndEvenlyWithFewPartsCutOnBlockEdges) {
  for (const int ranks : {1, 2, 3, 64, 1000}) {
    for (const Counts& counts :
         {Counts{0, 5, 0}, Counts(2000, 8389), Counts{38'597'376, 768, 1, 7'000'000'001}}) {
      const std::vector<detail::Part> parts =
          detail::partition(counts, ranks, 128, detail::Runs::few);
      Counts covered(counts.size());
      Counts held(ranks);
      for (const detail::Part& part : parts) {
        ASSERT_EQ(part.first, covered[part.parameter]);
        ASSERT_EQ(part.first % 128, 0);
        covered[part.parameter] += part.count;
        held.at(part.owner) += part.count;
      }
      EXPECT_EQ(covered, counts);
      EXPECT_LE(parts.size(), counts.size() + 64 * ranks);
      const double share = std::accumulate(counts.begin(), counts.end(), 0.0) / ranks;
      EXPECT_LE(*std::max_element(held.begin(), held.end()), share * 1.0002 + 129);
    }
  }
}

TEST(Sharding, ABucketOfALargeModelHasManyOwners) {
  const Counts counts(420, 16'777'216);
  Counts held(8);
  for (const detail::Part& part : detail::partition(counts, 8, 128, detail::Runs::bounded)) {
    EXPECT_LE(part.count, 2'100'000);
    held.at(part.owner) += part.count;
  }
  EXPECT_THAT(held, testing::Each(testing::Le(420 * 16'777'216.0 / 8 * 1.0002)));
  const Counts small(148, 840'000);
  EXPECT_EQ(detail::partition(small, 2, 128, detail::Runs::bounded),
            detail::partition(small, 2, 128, detail::Runs::few));
}

TEST(Resharding, ChangesNoBitOfATraining) {
  World{2}.run([](const Communicator& comm) {
    for (const StateFormat state : all_state_formats()) {
      const auto run = [&](bool reshards) {
        Net net({1000, 0, 333}, state == StateFormat::fp32 ? DType::fp32 : DType::bf16);
        net.randomize_weights();
        ShardedAdamW adam(comm, net.parameters(),
                          {.amsgrad = state == StateFormat::fp8, .state = state});
        train(comm, net, adam, 0, 2);
        const std::vector<detail::Part> parts = {
            {0, 0, 128, 1}, {0, 128, 768, 0}, {0, 896, 104, 1}, {2, 0, 256, 0}, {2, 256, 77, 1}};
        detail::Optimizer& optimizer = detail::OptimizerAccess::optimizer(adam);
        if (reshards) detail::reshard("reshard", optimizer, parts);
        EXPECT_EQ(std::ranges::equal(optimizer.shard.parts(), parts), reshards);
        train(comm, net, adam, 2, 4);
        return fingerprint(adam);
      };
      const std::vector expected = run(false);
      EXPECT_EQ(run(true), expected) << to_string(state);
    }
  });
}

}  // namespace
}  // namespace mpx::test
