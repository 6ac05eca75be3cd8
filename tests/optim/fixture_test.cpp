// Every version must load tests/fixtures/checkpoint-v1. Never write it again.
//
// Two ranks, as two hosts, saved it after one step. Each parameter's name is its state format, but
// for `amsgrad`, which is in a group of that name. The numbers below are what went into that step.
#include <cmath>

#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::ElementsAre;

constexpr const char* kFixture = MPX_FIXTURES "/checkpoint-v1";
constexpr std::array kNames = {"fp32", "bf16", "fp16", "fp8", "hif8", "mxfp8", "amsgrad"};
constexpr std::size_t kCount = 70;
constexpr float kLr = 0.25, kBeta1 = 0.5, kBeta2 = 0.75, kLossScale = 1024;

float first_weight(std::size_t p, std::size_t i) { return static_cast<float>(100 * p + i); }

float gradient(std::size_t p, std::size_t i) {
  return std::ldexp(i % 2 == 0 ? 1.0F : -1.0F, static_cast<int>((i + p) % 3));
}

std::vector<Parameter> parameters_of(Net& net) {
  std::vector<Parameter> list = net.parameters();
  for (std::size_t p = 0; p < list.size(); ++p) list[p].name = kNames[p];
  for (std::size_t p = 0; p + 1 < list.size(); ++p) list[p].state = parse_state_format(kNames[p]);
  list.back().group = "amsgrad";
  return list;
}

struct Trainer {
  explicit Trainer(const Communicator& comm)
      : adam(comm, parameters_of(net), {.groups = {{"amsgrad", {}}}, .block_size = 32}),
        scaler(comm) {}

  Net net{std::vector(kNames.size(), kCount)};
  ShardedAdamW adam;
  LossScaler scaler;
};

void expect_first_step(const Trainer& run, std::size_t p) {
  const Values weights = run.net.weights_of(p);
  const Values first = state_of(run.adam, p, StateKind::first_moment);
  const Values second = state_of(run.adam, p, StateKind::second_moment);
  // A block's amax maps to 15 in hif8, whose half and quarter are codes too.
  for (std::size_t i = 0; i < kCount; ++i) {
    const float g = gradient(p, i);
    EXPECT_FLOAT_EQ(weights[i], first_weight(p, i) - std::copysign(kLr, g)) << kNames[p] << i;
    EXPECT_FLOAT_EQ(first[i], (1 - kBeta1) * g) << kNames[p] << i;
    EXPECT_FLOAT_EQ(second[i], (1 - kBeta2) * g * g) << kNames[p] << i;
  }
  EXPECT_EQ(run.adam.step_count(p), 1);
}

TEST(Version1, LoadsWholeOnAnyNumberOfRanks) {
  for (const int ranks : {1, 2, 3}) {
    World{ranks}.run([&](const Communicator& comm) {
      Trainer run(comm);
      std::int32_t position = 0;
      std::int32_t own = 0;
      const CheckpointInfo info = load_checkpoint(
          kFixture, run.adam, run.scaler,
          {{"position", {&position, 1, DType::int32}}, {"own", {&own, 1, DType::int32}, true}});
      EXPECT_EQ(info.format_version, 1);
      EXPECT_EQ(position, 12345);
      EXPECT_EQ(own, ranks == 2 ? 10 + comm.rank() : 0);
      for (std::size_t p = 0; p < kNames.size(); ++p) expect_first_step(run, p);
      EXPECT_EQ(state_of(run.adam, 6, StateKind::max_second_moment),
                state_of(run.adam, 6, StateKind::second_moment));

      const AdamWOptions& options = run.adam.options();
      EXPECT_THAT(
          (std::array{options.lr, options.beta1, options.beta2, options.eps, options.weight_decay}),
          ElementsAre(kLr, kBeta1, kBeta2, 1e-12, 0));
      EXPECT_EQ(options.max_grad_norm, 1000);
      EXPECT_EQ(options.wire, Wire::bf16);
      EXPECT_EQ(options.seed, 7);
      EXPECT_EQ(run.scaler.scale(), kLossScale);
      EXPECT_EQ(run.scaler.options().growth_interval, 5);
      EXPECT_EQ(run.scaler.options().hysteresis, 2);
      EXPECT_EQ(run.scaler.stats().steps, 1);
      EXPECT_THAT(run.scaler.fp8().history("input"), ElementsAre(3.5));
    });
  }
}

TEST(Version1, TrainsOnWithItsErrorFeedback) {
  World{2, kSeveralHosts}.run([](const Communicator& comm) {
    Trainer run(comm);
    const CheckpointInfo info = inspect_checkpoint(kFixture, comm).value();
    const auto saved = std::ranges::find(info.buffers, "feedback", &CheckpointInfo::Entry::name);
    ASSERT_NE(saved, info.buffers.end());
    const ErrorFeedback feedback(saved->count);
    load_checkpoint(kFixture, run.adam, run.scaler, {{"feedback", feedback.state(), true}});
    run.adam.set_error_feedback(feedback);
    Values scaled(kCount);
    for (std::size_t i = 0; i < kCount; ++i) scaled[i] = kLossScale * gradient(0, i);
    run.net.set_gradient(0, scaled);
    ASSERT_TRUE(run.adam.step(run.scaler).applied());
    const Values weights = run.net.weights_of(0);
    for (std::size_t i = 0; i < kCount; ++i)
      EXPECT_FLOAT_EQ(weights[i], first_weight(0, i) - std::copysign(2 * kLr, scaled[i])) << i;
  });
}

}  // namespace
}  // namespace mpx::test
