// Buckets that are reduced in the background, by the optimizer and by the scaler.
#include <cmath>
#include <latch>

#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using Indices = std::vector<std::size_t>;

TEST(AsyncStep, GivesTheBitsOfAWholeStepFromOneReusedBuffer) {
  World{3}.run([](const Communicator& comm) {
    const Indices counts = {5000, 300, 5000, 5000};
    Net whole(counts, DType::bf16);
    Net parts(counts, DType::bf16);
    ShardedAdamW plain(comm, whole.parameters());
    ShardedAdamW bucketed(comm, parts.parameters());
    LossScaler plain_scaler(comm);
    LossScaler scaler(comm);
    Elements reused(DType::fp32, 5000);
    for (int step = 0; step < 4; ++step) {
      whole.randomize_gradients(10 * step + comm.rank());
      plain.step(plain_scaler);
      parts.gradients[0] = whole.gradients[0];
      parts.gradients[1] = whole.gradients[1];
      for (const std::size_t index : {3, 2}) {
        reused = whole.gradients[index];
        bucketed.set_gradient(index, reused.buffer());
        bucketed.reduce_async(Indices{index}, scaler).wait();
      }
      bucketed.reduce_async(Indices{1}, scaler);
      EXPECT_TRUE(bucketed.step(scaler).applied());
    }
    EXPECT_EQ(fingerprint(bucketed), fingerprint(plain));
  });
}

TEST(AsyncStep, TheCallerGoesOnWhileAPeerIsStillAway) {
  std::latch started(1);
  World{2}.run([&](const Communicator& comm) {
    Net net({100, 100});
    net.set_gradient(0, Values(100, 1));
    net.set_gradient(1, Values(100, 1));
    ShardedAdamW adam(comm, net.parameters(),
                      {.lr = 0.5, .eps = 1e-20, .state = StateFormat::fp32});
    if (comm.rank() == 1) started.wait();
    const GradientTransfer first = adam.reduce_async(Indices{1});
    adam.set_gradient(0, net.gradients[0].buffer());
    adam.reduce_async(Indices{0});
    if (comm.rank() == 0) {
      EXPECT_FALSE(first.ready());
      started.count_down();
    }
    EXPECT_FLOAT_EQ(adam.step().grad_norm(), std::sqrt(200.0F));
    EXPECT_THAT(net.weights_of(1), Each(testing::FloatNear(-0.5, 1e-6F)));
  });
}

TEST(AsyncStep, AFailedBucketFailsTheRestOfTheStepAndChangesNothing) {
  World{2}.run([](const Communicator& comm) {
    Net net({100, 100, 100});
    net.randomize_gradients(comm.rank());
    ShardedAdamW adam(comm, net.parameters());
    const auto before = fingerprint(adam);
    const GradientTransfer wrong = adam.reduce_async(Indices(1, comm.rank()));
    const GradientTransfer later = adam.reduce_async(Indices{2});
    const auto text = HasSubstr("the next parameter to reduce differs");
    if (comm.rank() == 0) {
      EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { wrong.wait(); }), text);
      EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { later.wait(); }), text);
    }
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { adam.step(); }), text);
    EXPECT_EQ(fingerprint(adam), before);
    EXPECT_TRUE(adam.step().applied());

    adam.reduce_async(Indices{7});
    adam.discard();
    EXPECT_TRUE(adam.step().applied());
  });
}

TEST(AsyncStep, AnOptimizerThatGoesAwayWaitsForItsBuckets) {
  World{2}.run([](const Communicator& comm) {
    Net net({500'000});
    ShardedAdamW next(comm, net.parameters());
    ShardedAdamW adam(comm, net.parameters());
    GradientTransfer transfer = adam.reduce_async(Indices{0});
    adam = std::move(next);
    EXPECT_TRUE(transfer.ready());
    transfer = ShardedAdamW(std::move(adam)).reduce_async(Indices{0});
    EXPECT_TRUE(transfer.ready());
  });
}

TEST(AsyncStep, TheScalerUnscalesInTheBackgroundAndSkipsAfterAnError) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 8});
    Elements data = floats(Values(1000, comm.rank() == 0 ? 8 : 24));
    scaler.allreduce(std::vector{data.buffer()}, {.async = true});
    EXPECT_TRUE(scaler.update());
    EXPECT_THAT(data.values(), Each(2));

    scaler.allreduce(std::vector{data.part(0, 5 + comm.rank())}, {.async = true});
    error_of(ErrorCode::mismatch, [&] { scaler.update(); });
    EXPECT_FALSE(scaler.update());
  });
}

}  // namespace
}  // namespace mpx::test
