// What the scaler does for a trainer that has an optimizer of its own.
#include <cmath>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/wires.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::array<Buffer, 1> list(Elements& elements) { return {elements.buffer()}; }

Elements halves(float value, std::size_t count = 1) {
  return {DType::fp16, count, oracle::round_to(DType::fp16, value).code};
}

TEST(Unscaling, UsesTheScaleThatTheLossWasMultipliedBy) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 4, .growth_interval = 1});
    Elements gradient = floats({4});
    scaler.allreduce(list(gradient));
    EXPECT_TRUE(scaler.step([&] { EXPECT_EQ(gradient.values()[0], 1); }));
    EXPECT_EQ(scaler.scale(), 8);
  });
}

TEST(Unscaling, ComesBeforeTheCheck) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.mode = ScalerMode::static_scale, .init_scale = 1.0 / 16});
    Elements gradient = floats({1e38F});
    EXPECT_TRUE(scaler.unscale(list(gradient)).found_inf());
    EXPECT_FALSE(scaler.update());
    EXPECT_TRUE(scaler.allreduce(list(gradient)).found_inf());
  });
}

TEST(Unscaling, TwiceInOneStepIsRefused) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 4});
    Elements values = floats(Values(9, 4));
    const auto part = [&](std::size_t first, std::size_t count) {
      return std::array{values.part(first, count)};
    };
    for (const std::size_t first : {2, 6, 3}) scaler.allreduce(part(first, 1));
    for (const auto& again : {part(0, 3), part(3, 1), part(4, 5)}) {
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { scaler.unscale(again); }),
                  HasSubstr("would do so twice"));
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { scaler.allreduce(again); }),
                  HasSubstr("would do so twice"));
    }
    scaler.unscale(part(4, 2));
    values.set(2, 0x41000000);  // 8
    scaler.allreduce(part(2, 1), {.refilled = true});
    EXPECT_THAT(values.values(), ElementsAre(4, 4, 2, 1, 1, 1, 1, 4, 4));
    scaler.update();
    EXPECT_FALSE(scaler.unscale(list(values)).found_inf());
  });
}

TEST(Unscaling, CollectsTheFlagsOfAllBuckets) {
  World{3}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 2});
    Elements first = floats({comm.rank() == 1 ? NAN : 1});
    Elements second = floats({static_cast<float>(comm.rank()), 8});
    EXPECT_TRUE(scaler.allreduce(list(first)).found_inf());
    EXPECT_FALSE(scaler.allreduce(list(second), {.op = Op::sum}).found_inf());
    EXPECT_THAT(second.values(), ElementsAre(1.5, 12));
    EXPECT_TRUE(scaler.found_inf());
    EXPECT_FALSE(scaler.update());
    EXPECT_FALSE(scaler.found_inf());
  });
}

TEST(Unscaling, WithNoReductionLeavesEveryRanksGradientsOnOverflow) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm, {.init_scale = 4});
    Elements a = floats(Values(3000, 8.0F * static_cast<float>(1 + comm.rank())));
    Elements b = floats({4, comm.rank() == 1 ? INFINITY : 4});
    const std::array both = {list(a)[0], list(b)[0]};
    EXPECT_TRUE(scaler.unscale(both).found_inf());
    EXPECT_THAT(a.values(), testing::Each(8 * (1 + comm.rank())));
    EXPECT_EQ(b.values()[0], 4);
    scaler.update();

    b.assign({4, 4});
    EXPECT_FALSE(scaler.unscale(both).found_inf());
    EXPECT_THAT(a.values(), testing::Each(4 * (1 + comm.rank())));
    EXPECT_THAT(b.values(), ElementsAre(2, 2));
  });
}

TEST(Unscaling, IntoFp16OrFp8IsRefusedAndTheyStayScaledOrGoToFp32) {
  World{2}.run([](const Communicator& comm) {
    LossScaler scaler(comm);
    for (const DType dtype : {DType::fp16, DType::e4m3fn, DType::e5m2, DType::hif8}) {
      Elements narrow(dtype, 1);
      const std::array buffers = {narrow.buffer()};
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { scaler.allreduce(buffers); }),
                  HasSubstr("flush small gradients"));
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { scaler.unscale(buffers); }),
                  HasSubstr("flush small gradients"));
    }
    Elements gradient = halves(comm.rank() == 0 ? 0x1p-14F : 0x3p-14F);
    const std::array buffers = {gradient.buffer()};
    Elements wide = floats({0});
    scaler.allreduce(buffers, list(wide));
    EXPECT_EQ(wide.values()[0], 0x1p-29F);
    scaler.allreduce(buffers, {.keep_scaled = true});
    EXPECT_EQ(gradient, halves(0x1p-13F));
    EXPECT_EQ(scaler.grad_norm(buffers, {.scale = scaler.inverse_scale()}), 0x1p-29F);

    scaler.update();
    scaler.set_mode(ScalerMode::off);
    EXPECT_FALSE(scaler.allreduce(buffers).found_inf()) << "with no scale, nothing is flushed";
  });
}

TEST(Unscaling, OverOneGroupSkipsTheWholeWiderCommunicator) {
  World{4}.run_in_groups(2, [](const Communicator& all, const Communicator& group) {
    LossScaler scaler(all, {.init_scale = 1});
    Elements gradients = floats({static_cast<float>(all.rank()), all.rank() == 3 ? INFINITY : 0});
    EXPECT_EQ(scaler.allreduce(list(gradients), {.comm = group}).found_inf(), all.rank() >= 2);
    EXPECT_EQ(gradients.values()[0], all.rank() < 2 ? 0.5 : 2.5);
    EXPECT_FALSE(scaler.step([] { ADD_FAILURE() << "the step ran"; }));
  });
}

TEST(Norm, NeitherOverflowsNorUnderflows) {
  World{2}.run([](const Communicator& comm) {
    Elements shard = halves(comm.rank() == 0 ? 3000 : 4000);
    EXPECT_EQ(grad_norm(comm, std::array{shard.buffer()}, {.sharded = true}), 5000);
    Elements huge = floats(Values(128, 1e19F));
    EXPECT_FLOAT_EQ(grad_norm(comm, list(huge)), 1.1313708e20F);
    EXPECT_FLOAT_EQ(grad_norm(comm, list(huge), {.norm_type = 700}), 1e19F * std::pow(2.0F, 0.01F));
    Elements tiny = floats(Values(4, 1e-30F));
    EXPECT_FLOAT_EQ(grad_norm(comm, list(tiny)), 2e-30F);
    Elements zeros = floats(Values(10));
    for (const double p : {1.0, 2.0, 3.0, double{INFINITY}})
      EXPECT_EQ(clip_grad_norm(comm, list(zeros), 1, {.norm_type = p}), 0);
    EXPECT_THAT(zeros.values(), testing::Each(0));
  });
}

TEST(Norm, OfAnyTypeIsTheSameShardedAndReplicated) {
  World{3}.run([](const Communicator& comm) {
    Elements all = floats({3, -4, 12, 0, 0, 0});
    const std::array own = {all.part(std::size_t{2} * comm.rank(), 2)};
    const std::vector<std::pair<double, double>> norms = {
        {1, 19},
        {2, 13},
        {3, std::cbrt(27 + 64 + 1728)},
        {0.5, std::pow(std::sqrt(3) + 2 + std::sqrt(12), 2)},
        {INFINITY, 12}};
    for (const auto& [p, norm] : norms) {
      EXPECT_FLOAT_EQ(grad_norm(comm, list(all), {.norm_type = p}), static_cast<float>(norm));
      EXPECT_FLOAT_EQ(grad_norm(comm, own, {.norm_type = p, .sharded = true}),
                      static_cast<float>(norm));
    }
  });
}

TEST(Norm, ClipsReplicasWithoutCountingThem) {
  World{2}.run([](const Communicator& comm) {
    Elements own = floats({comm.rank() == 0 ? 3.0F : 4.0F});
    Elements shared = floats({12});
    const std::array both = {list(own)[0], list(shared)[0]};
    const NormOptions options{.sharded = true,
                              .replicas = std::vector<std::size_t>(comm.rank(), 1)};
    EXPECT_EQ(clip_grad_norm(comm, both, 14, options), 13);
    EXPECT_EQ(shared.values()[0], 12);
    EXPECT_EQ(clip_grad_norm(comm, both, 6.5, options), 13);
    EXPECT_FLOAT_EQ(shared.values()[0], 6);
    EXPECT_FLOAT_EQ(own.values()[0], comm.rank() == 0 ? 1.5F : 2);
  });
}

TEST(Norm, ThatIsNanOnOneRankIsNanOnAllAndClipsNothingAndSkips) {
  World{3}.run([](const Communicator& comm) {
    LossScaler scaler(comm);
    for (const double p : {1.0, 2.0, 3.0, double{INFINITY}}) {
      for (const bool sharded : {false, true}) {
        Elements gradients = floats({5, comm.rank() == 1 ? NAN : 7});
        EXPECT_TRUE(std::isnan(
            scaler.clip_grad_norm(list(gradients), 1, {.norm_type = p, .sharded = sharded})));
        EXPECT_EQ(gradients.values()[0], 5);
        EXPECT_FALSE(scaler.update());
      }
    }
  });
}

TEST(Norm, RefusesBadArgumentsOnAllRanksAndWritesNothing) {
  World{2}.run([](const Communicator& comm) {
    Elements values = floats({30, 40});
    const bool odd = comm.rank() == 1;
    const auto refusal = [&](BufferList gradients, double max_norm,
                             const NormOptions& options = {}) {
      return error_of(ErrorCode::invalid_argument,
                      [&] { clip_grad_norm(comm, gradients, max_norm, options); });
    };
    EXPECT_THAT(refusal(list(values), odd ? NAN : 1), HasSubstr("rank 1: max_norm is nan"));
    EXPECT_THAT(refusal(list(values), 1, {.norm_type = 0}), HasSubstr("norm_type is 0"));
    EXPECT_THAT(refusal(list(values), 1, {.replicas = {1}}), HasSubstr("replicas lists buffer 1"));
    EXPECT_THAT(refusal(std::array{list(values)[0], values.part(1, odd ? 1 : 0)}, 1),
                HasSubstr("buffers 0 and 1 overlap"));
    EXPECT_THAT(refusal(std::array{Elements(DType::int32, 2).buffer()}, 1),
                HasSubstr("float type"));
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { clip_grad_norm(comm, list(values), odd ? 1 : 2); }),
        HasSubstr("max_norm differs"));
    EXPECT_THAT(values.values(), ElementsAre(30, 40));
  });
}

TEST(ScalersFeedback, FollowsTheScaleAndForgetsAStepThatAnotherBucketSpoils) {
  World{2}.run([](const Communicator& comm) {
    for (const bool keep_scaled : {false, true}) {
      LossScaler scaler(comm, {.init_scale = 1024});
      ErrorFeedback plain;
      ErrorFeedback scaled;
      for (int step = 0; step < 5; ++step) {
        Elements input = floats(normal(300, 2 * step + comm.rank()));
        Elements output(DType::fp32, 300);
        const float scale = scaler.scale();
        scaler.allreduce(std::array{input.buffer().times(scale)}, std::array{output.buffer()},
                         {.wire = Wire::int8, .keep_scaled = keep_scaled, .feedback = &scaled});
        scaler.record(step % 2 == 1 && comm.rank() == 0);
        if (!scaler.update()) continue;
        comm.allreduce(input.buffer(), {.op = Op::mean, .wire = Wire::int8, .feedback = &plain});
        Values expected = input.values();
        for (float& value : expected) value *= keep_scaled ? scale : 1;
        EXPECT_EQ(output.values(), expected);
      }
      EXPECT_EQ(scaler.scale(), 256);
    }
  });
}

}  // namespace
}  // namespace mpx::test
