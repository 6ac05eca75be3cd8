// Steps of several micro-batches.
#include <cmath>

#include "kernels/exact_sum.hpp"
#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

struct Batching {
  int micro_batches = 8;
  double norm_type = 2;
  bool queued = false;
  bool in_buckets = false;
};

// Parameter 1 has a gradient in one micro-batch, and step 1 overflows in one.
std::vector<std::uint64_t> train_in_micro_batches(int ranks, const Batching& how) {
  std::vector<std::uint64_t> result;
  World{ranks}.run([&](const Communicator& comm) {
    Net net({1500, 70, 300}, DType::bf16, DType::bf16);
    net.randomize_weights();
    LossScaler scaler(comm, {.init_scale = 24, .growth_factor = 1.5, .growth_interval = 1});
    ShardedAdamW adam(comm, net.parameters(),
                      {.max_grad_norm = 0.5,
                       .norm_type = how.norm_type,
                       .state = StateFormat::adaptive8,
                       .master = MasterFormat::remainder});
    std::vector<std::uint64_t> bits;
    for (int step = 0; step < 3; ++step) {
      for (int k = comm.rank(); k < how.micro_batches; k += ranks) {
        net.randomize_gradients(100 * step + k);
        if (step == 1 && k == 2) net.gradients[0].set(900, 0x7F80);
        // Unlike sizes, so that the order of a sum shows.
        adam.set_gradient(
            0, net.gradients[0].buffer().times(1.0F + 37.1F * static_cast<float>(k % 3)));
        adam.set_gradient(1, k == 5 ? ConstBuffer(net.gradients[1].buffer()) : ConstBuffer());
        if (how.in_buckets) adam.reduce_async(std::array<std::size_t, 1>{2}).wait();
        adam.accumulate();
      }
      const StepResult done = how.queued ? adam.queue_step(scaler).get() : adam.step(scaler);
      EXPECT_EQ(done.applied(), step != 1);
      if (done.applied()) bits.push_back(std::bit_cast<std::uint32_t>(done.grad_norm()));
    }
    for (const std::uint64_t hash : fingerprint(adam)) bits.push_back(hash);
    if (comm.rank() == 0) result = bits;
  });
  return result;
}

TEST(Accumulate, GivesTheSameBitsOn1And2And4And8Ranks) {
  for (const Batching& how :
       {Batching{}, Batching{.micro_batches = 24, .norm_type = 1, .queued = true},
        Batching{.norm_type = INFINITY, .in_buckets = true}, Batching{.queued = true}}) {
    const std::vector expected = on_host([&] {
      return train_in_micro_batches(1, {how.micro_batches, how.norm_type});
    });
    for (const int ranks : {1, 2, 4, 8})
      EXPECT_EQ(train_in_micro_batches(ranks, how), expected) << ranks << " " << how.norm_type;
  }
}

TEST(Accumulate, TakesTheMeanOfAllOnAnyRanksWireAndShard) {
  for (const AdamWOptions& options : {AdamWOptions{}, AdamWOptions{.wire = Wire::bf16},
                                      AdamWOptions{.grad_shard = DType::bf16}}) {
    for (const bool scale_first : {false, true}) {
      World{3, kSeveralHosts}.run([&](const Communicator& comm) {
        Net net({400});
        LossScaler scaler(comm, {.init_scale = 8});
        ShardedAdamW adam(comm, net.parameters(), options);
        for (int k = comm.rank(); k < 15; k += 3) {
          net.set_gradient(0, Values(400, 8.0F * static_cast<float>(k)));
          if (scale_first) adam.reduce(std::array<std::size_t, 1>{0}, scaler);
          if (!scale_first || k < 12) adam.accumulate();
        }
        EXPECT_NEAR(adam.step(scaler).grad_norm(), 7 * 20,
                    options.wire == Wire::exact ? 1e-4 : 0.5);
        EXPECT_THAT(state_of(adam, 0, StateKind::first_moment),
                    testing::Each(testing::FloatNear(0.7F, 0.01F)));
      });
    }
  }
}

TEST(Accumulate, KeepsSmallGradientsInFewPartialSumsAndForgetsThemWhenDiscarded) {
  World{1}.run([](const Communicator& comm) {
    Net net({64}, DType::bf16, DType::bf16);
    ShardedAdamW adam(comm, net.parameters());
    net.set_gradient(0, Values(64, 1e6F));
    for (int k = 0; k < 3; ++k) adam.accumulate();
    adam.discard();
    for (int k = 0; k < 16; ++k) {
      net.set_gradient(0, Values(64, k == 0 ? 1024 : 1));  // In bf16, 1024 + 1 is 1024.
      adam.accumulate();
    }
    EXPECT_EQ(adam.step().grad_norm(), 8 * (1024 + 15) / 16.0F);
    EXPECT_EQ(adam.memory().gradients, (1 + 4) * 64 * sizeof(float));
    EXPECT_EQ(adam.step().grad_norm(), 8) << "a plain step follows";
  });
}

TEST(Accumulate, RefusesErrorFeedbackAndUnequalCounts) {
  World{2, kSeveralHosts}.run([](const Communicator& comm) {
    Net net({300});
    ShardedAdamW adam(comm, net.parameters(), {.wire = Wire::fp8});
    adam.accumulate();
    error_of(ErrorCode::mismatch,
             [&] { comm.rank() == 0 ? adam.accumulate() : static_cast<void>(adam.step()); });
    EXPECT_EQ(adam.step_count(0), 0);
  });
  World{2, kSeveralHosts}.run([](const Communicator& comm) {
    Net net({300});
    ShardedAdamW adam(comm, net.parameters(), {.wire = Wire::fp8});
    adam.set_error_feedback(ErrorFeedback());
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { adam.accumulate(); }),
                testing::HasSubstr("error feedback"));
    EXPECT_TRUE(adam.step().applied());
  });
}

TEST(ExactSum, LosesNothingInAnyOrder) {
  using detail::ExactSum;
  const auto total = [](const std::vector<double>& terms) {
    return ExactSum::total(
        terms.size(), [&](std::size_t i, unsigned d) { return ExactSum::digit_of(terms[i], d); });
  };
  std::vector<double> terms(4096, 0x1p-12);
  terms[0] = 0x1p53;
  terms.insert(terms.end(), {0x1p-12, 1});
  EXPECT_EQ(total(terms), 0x1p53 + 2);
  for (const double alone : {0.0, 0x1p-298, 0.1, 0x1.fffffffffffffp262, double{INFINITY}})
    EXPECT_EQ(total({alone, 0}), alone);
  EXPECT_TRUE(std::isnan(total({NAN, INFINITY, 1})));
}

}  // namespace
}  // namespace mpx::test
