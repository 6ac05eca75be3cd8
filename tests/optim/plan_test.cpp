// A step keeps its plan while nothing changes, and so makes three collectives.
#include <cmath>

#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

std::uint64_t collectives_of(const Communicator& comm, const std::function<void()>& action) {
  const std::uint64_t before = comm.counters().calls;
  action();
  return comm.counters().calls - before;
}

TEST(Plan, AStepWithAScalerAndClippingIsThreeCollectivesAndEachBucketOneMore) {
  for (const double norm_type : {2.0, double{INFINITY}}) {
    World{3}.run([&](const Communicator& comm) {
      Net net({4000, 30, 500, 70}, DType::bf16, DType::bf16);
      std::vector<Parameter> parameters = net.parameters();
      parameters[1].in_norm = false;
      if (comm.rank() == 1) parameters[2].gradient = {};
      parameters[3].gradient = {};
      ShardedAdamW adam(comm, parameters, {.max_grad_norm = 1, .norm_type = norm_type});
      LossScaler scaler(comm);
      const auto step = [&] { EXPECT_TRUE(adam.step(scaler).applied()); };
      EXPECT_EQ(collectives_of(comm, step), 5);
      adam.set_lr(0.5);
      EXPECT_EQ(collectives_of(comm, step), 3);
      EXPECT_EQ(collectives_of(comm,
                               [&] {
                                 adam.reduce_async(std::array<std::size_t, 2>{2, 1}, scaler);
                                 adam.reduce(std::array<std::size_t, 2>{3, 0}, scaler);
                                 step();
                               }),
                3 + 2);
      EXPECT_EQ(scaler.stats().steps, 3);
    });
  }
}

TEST(Plan, AWiderScalerTakesOneOfTheThree) {
  World{4}.run_in_groups(2, [](const Communicator& all, const Communicator& pair) {
    Net net({300});
    ShardedAdamW adam(pair, net.parameters(), {.max_grad_norm = 1});
    LossScaler scaler(all);
    adam.step(scaler);
    EXPECT_EQ(collectives_of(all, [&] { adam.step(scaler); }), 1);
    EXPECT_EQ(collectives_of(pair, [&] { adam.step(scaler); }), 2);
  });
}

TEST(Plan, FollowsGradientsThatComeAndGoOnOneRank) {
  World{2}.run([](const Communicator& comm) {
    Net net({4});
    Elements narrow(DType::bf16, 4);
    net.set_gradient(0, Values(4, 2));
    narrow.assign(Values(4, 6));
    const ConstBuffer wide = net.gradients[0].buffer();
    ShardedAdamW adam(comm, net.parameters());
    const auto norm_with = [&](const ConstBuffer& first, const ConstBuffer& second) {
      adam.set_gradient(0, comm.rank() == 0 ? first : second);
      return adam.step().grad_norm();
    };
    // The norm of four equal elements is twice their mean.
    EXPECT_EQ(norm_with(wide, wide), 4);
    EXPECT_EQ(norm_with(wide, {}), 2);
    EXPECT_EQ(norm_with({}, {}), 0);
    EXPECT_EQ(adam.step_count(0), 2);
    EXPECT_EQ(norm_with({}, narrow.buffer()), 6);
    for (int again = 0; again < 2; ++again) {
      EXPECT_THAT(
          error_of(ErrorCode::mismatch, [&] { norm_with(wide, narrow.buffer()); }),
          testing::HasSubstr("dtype of parameter 'p0' differs: rank 0 has fp32, rank 1 has bf16"));
    }
    EXPECT_EQ(norm_with({}, narrow.buffer()), 6);
    EXPECT_EQ(norm_with(narrow.buffer(), narrow.buffer()), 12);
  });
}

TEST(Plan, AFaultOnOneRankIsNotHiddenByAChangeOnAnother) {
  World{2}.run([](const Communicator& comm) {
    Net net({4, 5});
    ShardedAdamW adam(comm, net.parameters());
    adam.step();
    adam.set_gradient(0, comm.rank() == 0 ? ConstBuffer() : net.gradients[1].buffer());
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { adam.step(); }),
                testing::HasSubstr("rank 1: parameter 'p0': the gradient has 5 elements"));
    EXPECT_EQ(adam.step_count(1), 1);
  });
}

TEST(Plan, ARankThatIsNotReadyLeavesTheStepOpenOnAll) {
  World{3}.run([](const Communicator& comm) {
    Net net({4, 4});
    net.set_gradient(0, Values(4, 3));
    ShardedAdamW adam(comm, net.parameters());
    adam.reduce(std::array<std::size_t, 1>{0});
    net.set_gradient(0, Values(4, NAN));
    EXPECT_EQ(collectives_of(comm, [&] { EXPECT_FALSE(adam.try_step(comm.rank() != 1, nullptr)); }),
              1);
    EXPECT_EQ(adam.step_count(0), 0);
    EXPECT_EQ(adam.try_step(true, nullptr).value().grad_norm(), 6);
    EXPECT_EQ(adam.step_count(0), 1);
  });
}

TEST(Plan, AScalerOfItsOwnRanksOnOneRankAloneIsAnErrorOnAllAtOnce) {
  World{2, kShm, {}, 10}.run_in_groups(2, [](const Communicator& all, const Communicator& pair) {
    Net net({4});
    ShardedAdamW adam(pair, net.parameters());
    LossScaler scaler(all);
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { all.rank() == 0 ? adam.step(scaler) : adam.step(); }),
        testing::HasSubstr("whether a second communicator takes part differs"));
    EXPECT_TRUE(adam.step(scaler).applied());
  });
}

TEST(Plan, RanksThatAreInDifferentChecksOfAScalerGetAnError) {
  World{2}.run_in_groups(1, [](const Communicator& all, const Communicator& alone) {
    Net first({4});
    Net second({4});
    ShardedAdamW one(alone, first.parameters());
    ShardedAdamW two(alone, second.parameters());
    LossScaler scaler(all);
    one.try_step(true, &scaler);
    if (all.rank() == 0) scaler.update_as_agreed();
    EXPECT_THAT(error_of(ErrorCode::mismatch,
                         [&] { (all.rank() == 0 ? one : two).try_step(true, &scaler); }),
                testing::HasSubstr("the scaler's updates differs: rank 0 has 1, rank 1 has 0"));
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { static_cast<void>(scaler.found_inf()); }),
                testing::HasSubstr("the scaler's updates differs"));
  });
}

TEST(Plan, AnErrorWhileARankIsNotReadyReachesAllOfAWiderScalersRanks) {
  World{4, kShm, {}, 10}.run_in_groups(2, [](const Communicator& all, const Communicator& pair) {
    Net net({4});
    ShardedAdamW adam(pair, net.parameters());
    LossScaler scaler(all);
    if (all.rank() < 2) pair.allreduce(Buffer{nullptr, 1}, {.async = true});
    EXPECT_THAT(
        error_of(ErrorCode::invalid_argument, [&] { adam.try_step(all.rank() != 1, &scaler); }),
        testing::HasSubstr("nobody waited for an asynchronous call that failed"));
    EXPECT_TRUE(adam.step(scaler).applied());
  });
}

TEST(Plan, ABucketOnOneRankAloneFailsItsStepWithoutAWiderScalersRanks) {
  World{2, kShm, {}, 10}.run_in_groups(2, [](const Communicator& all, const Communicator& pair) {
    Net net({4});
    ShardedAdamW adam(pair, net.parameters());
    LossScaler scaler(all);
    const auto step = [&] {
      if (all.rank() == 0) adam.reduce_async(std::array<std::size_t, 1>{0}, scaler);
      adam.step(scaler);
    };
    EXPECT_THAT(error_of(ErrorCode::mismatch, step), testing::HasSubstr("the call differs"));
    EXPECT_TRUE(adam.step(scaler).applied());
  });
}

TEST(Plan, AnUpdateAsAgreedIsCollectiveOnlyIfMoreWasRecorded) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 8});
    scaler.record(comm.rank() == 0);
    EXPECT_TRUE(scaler.found_inf());
    EXPECT_EQ(collectives_of(comm, [&] { EXPECT_FALSE(scaler.update_as_agreed()); }), 0);
    scaler.record(comm.rank() == 0);
    EXPECT_EQ(collectives_of(comm, [&] { EXPECT_FALSE(scaler.update_as_agreed()); }), 1);
    EXPECT_EQ(scaler.scale(), 2);
  });
}

}  // namespace
}  // namespace mpx::test
