// With fp32 state, the optimizer is torch.optim.AdamW.
#include <cmath>

#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

constexpr StateFormat kFp32 = StateFormat::fp32;

TEST(AdamW, FollowsPyTorchToRounding) {
  // The weights after 50 steps of torch.optim.AdamW, from PyTorch 2.16, with clip_grad_norm_.
  const std::vector<std::pair<AdamWOptions, Values>> recorded = {
      {{}, {1.00256777F, -0.501418948F, 0.250160992F, 1.99523389F, -0.000478369853F, -3.0015285F}},
      {{.lr = 3e-2, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-6, .weight_decay = 0.2},
       {0.788275719F, -0.410275877F, 0.180764228F, 1.45437002F, -0.00996923354F, -2.27282F}},
      {{.lr = 1e-2, .beta2 = 0.9, .amsgrad = true},
       {1.02616799F, -0.513508856F, 0.252183586F, 1.9534893F, -0.00417866604F, -3.0147016F}},
      {{.lr = 1e-2, .maximize = true},
       {0.964489281F, -0.480859548F, 0.245935664F, 2.02753067F, 0.00478735007F, -2.95484066F}},
      {{.lr = 1e-2, .max_grad_norm = 0.25},
       {1.01475239F, -0.446488917F, 0.0975291282F, 2.12167931F, -0.150133818F, -2.88725209F}}};
  World{2}.run([&](const Communicator& comm) {
    for (auto [options, expected] : recorded) {
      options.state = kFp32;
      Net net({6});
      net.set_weights(0, {1, -0.5, 0.25, 2, 0, -3});
      ShardedAdamW adam(comm, net.parameters(), options);
      for (int step = 0; step < 50; ++step) {
        Values gradient(6);
        for (int i = 0; i < 6; ++i)
          gradient[i] = static_cast<float>(((step * 37 + i * 101) % 64 - 31.5) / 32 *
                                           std::pow(10, -(2 * i % 7)));
        net.set_gradient(0, gradient);
        adam.step();
      }
      const Values weights = net.weights_of(0);
      for (int i = 0; i < 6; ++i)
        EXPECT_NEAR(weights[i], expected[i], 4e-7 * std::max(std::abs(expected[i]), 0.1F)) << i;
    }
  });
}

// One element of AdamW as its documentation states it.
struct Reference {
  void step(double gradient, double lr, double beta1, double decay, bool amsgrad) {
    ++steps;
    m = beta1 * m + (1 - beta1) * gradient;
    v = 0.99 * v + 0.01 * gradient * gradient;
    most = std::max(most, v);
    weight -= lr * decay * weight;
    weight -= lr * m / (1 - std::pow(beta1, steps)) /
              (std::sqrt((amsgrad ? most : v) / (1 - std::pow(0.99, steps))) + 1e-8);
  }

  double weight = 0;
  double m = 0;
  double v = 0;
  double most = 0;
  int steps = 0;
};

class EveryMode : public testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(In, EveryMode, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

TEST_P(EveryMode, AdamWFollowsAnFp64ReferenceThroughGroupsSchedulesAndAbsentGradients) {
  const std::vector<std::size_t> counts = {700, 3, 1300};
  const auto present = [](int step, std::size_t parameter, int rank) {
    return parameter != 2 || (step % 4 != 0 && (step + rank) % 3 != 0);
  };
  for (const double norm_type : {2.0, 1.0, 3.0, double{INFINITY}}) {
    World{3, GetParam(), tiny_chunks()}.run([&](const Communicator& comm) {
      Net net(counts, DType::bf16, DType::fp16);
      net.randomize_weights();
      std::vector<Parameter> parameters = net.parameters();
      parameters[0].group = "own";
      AdamWOptions options{.beta2 = 0.99,
                           .weight_decay = 0.1,
                           .groups = {{"own", {.lr = 0.02, .weight_decay = 0, .amsgrad = true}}},
                           .max_grad_norm = 2,
                           .norm_type = norm_type,
                           .state = kFp32};
      std::vector<std::vector<Reference>> expected(3);
      for (std::size_t p = 0; p < 3; ++p) {
        for (const float weight : net.weights_of(p)) expected[p].push_back({weight});
      }
      ShardedAdamW adam(comm, parameters, options);
      LossScaler scaler(comm, {.init_scale = 3, .growth_interval = 5});

      for (int step = 0; step < 12; ++step) {
        std::vector<std::vector<double>> means;
        double sum = 0;
        for (std::size_t p = 0; p < 3; ++p) {
          std::vector<double>& mean = means.emplace_back(counts[p]);
          for (int rank = 0; rank < 3; ++rank) {
            Elements given =
                elements_of(DType::fp16, gaussian(counts[p], step * 100 + p * 10 + rank));
            const auto multiplier = static_cast<float>(rank + 1);
            for (std::size_t i = 0; i < counts[p] && present(step, p, rank); ++i)
              mean[i] += oracle::value_of(DType::fp16, given[i]) * multiplier / 3 / scaler.scale();
            if (rank != comm.rank()) continue;
            net.gradients[p] = given;
            adam.set_gradient(p, present(step, p, rank)
                                     ? net.gradients[p].buffer().times(multiplier)
                                     : ConstBuffer());
          }
          for (const double g : mean)
            sum = std::isinf(norm_type) ? std::max(sum, std::abs(g))
                                        : sum + std::pow(std::abs(g), norm_type);
        }
        const double norm = std::isinf(norm_type) ? sum : std::pow(sum, 1 / norm_type);
        options.lr = 0.01 / (step + 1);
        options.beta1 = 0.9 - 0.01 * step;
        adam.set_options(options);
        const StepResult result = adam.step(scaler);
        EXPECT_TRUE(result.applied());
        EXPECT_NEAR(result.grad_norm(), norm, 3e-7 * norm);
        for (std::size_t p = 0; p < (step % 4 == 0 ? 2 : 3); ++p) {
          for (std::size_t i = 0; i < counts[p]; ++i) {
            expected[p][i].step(means[p][i] * std::min(1.0, 2 / (norm + 1e-6)),
                                p == 0 ? 0.02 : options.lr, options.beta1, p == 0 ? 0 : 0.1,
                                p == 0);
          }
        }
      }
      for (std::size_t p = 0; p < 3; ++p) {
        const Values master = state_of(adam, p, StateKind::master);
        EXPECT_EQ(adam.step_count(p), expected[p][0].steps);
        for (std::size_t i = 0; i < counts[p]; ++i) {
          ASSERT_NEAR(master[i], expected[p][i].weight, 2e-6);
          ASSERT_EQ(net.weights[p][i], oracle::round_to(DType::bf16, master[i]).code);
        }
      }
    });
  }
}

TEST(AdamW, DecaysANarrowWeightThroughItsMaster) {
  World{2}.run([](const Communicator& comm) {
    Net net({1}, DType::bf16);
    net.set_weights(0, {1});
    ShardedAdamW adam(comm, net.parameters());
    for (int step = 0; step < 1000; ++step) adam.step();
    EXPECT_NEAR(state_of(adam, 0, StateKind::master)[0], 0.9900, 1e-4);
    EXPECT_EQ(net.weights_of(0)[0], 0.98828125F);
  });
}

TEST(AdamW, LeavesAParameterAloneUntilItHasAGradient) {
  World{2}.run([](const Communicator& comm) {
    Net net({1, 1});
    net.set_weights(1, {1});
    ShardedAdamW adam(comm, net.parameters(), {.weight_decay = 0.1});
    adam.set_gradient(adam.index_of("p1"), {});
    for (int step = 0; step < 999; ++step) adam.step();
    EXPECT_EQ(net.weights_of(1)[0], 1);
    EXPECT_EQ(adam.step_count(0), 999);
    EXPECT_EQ(adam.step_count(1), 0);

    net.set_gradient(1, {0.3F});
    adam.set_gradient(1, net.gradients[1].buffer());
    adam.set_options({.weight_decay = 0});
    adam.step();
    EXPECT_NEAR(net.weights_of(1)[0], 1 - 1e-3, 1e-7);
  });
}

TEST(AdamW, CountsALargeGradientThatOneRankLacksAsZero) {
  World{2}.run([](const Communicator& comm) {
    Net net({600'001}, DType::fp32, DType::e5m2);
    net.set_gradient(0, Values(600'001, 2));
    ShardedAdamW adam(comm, net.parameters(), {.beta1 = 0.5, .state = kFp32});
    adam.set_gradient(0, comm.rank() == 0 ? ConstBuffer() : net.gradients[0].buffer().times(4.0F));
    adam.step();
    EXPECT_THAT(state_of(adam, 0, StateKind::first_moment), Each(2));
  });
}

TEST(AdamW, SumsInTheAccumulatorThatItIsGiven) {
  World{3}.run([](const Communicator& comm) {
    Net net({1}, DType::fp32, DType::bf16);
    net.set_gradient(0, {comm.rank() == 0 ? 256.0F : 1.0F});
    EXPECT_FLOAT_EQ(ShardedAdamW(comm, net.parameters()).step().grad_norm(), 258.0F / 3);
    EXPECT_FLOAT_EQ(ShardedAdamW(comm, net.parameters(), {.accum = DType::bf16}).step().grad_norm(),
                    256.0F / 3);
  });
}

TEST(AdamW, StartsFromTheFirstRanksWeightsAndReloadsThem) {
  World{3}.run([](const Communicator& comm) {
    Net net({1000}, DType::fp16);
    net.set_weights(0, Values(1000, static_cast<float>(comm.rank() + 1)));
    ShardedAdamW adam(comm, net.parameters());
    EXPECT_THAT(net.weights_of(0), Each(1));
    adam.step();
    if (comm.rank() == 0) net.set_weights(0, Values(1000, 5));
    adam.reload_weights();
    EXPECT_THAT(net.weights_of(0), Each(5));
    EXPECT_THAT(state_of(adam, 0, StateKind::master), Each(5));
  });
}

TEST(AdamW, RereadsExactlyTheWeightsThatTheTrainerChanged) {
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32}) {
    World{2}.run([&](const Communicator& comm) {
      Net net({301}, dtype);
      net.set_weights(0, Values(301, 1));
      ShardedAdamW adam(comm, net.parameters(), {.lr = 1e-2});
      adam.step();
      Values expected(301, 0.9999F * 0.9999F);
      for (const std::size_t i : {0, 200, 300}) {
        net.weights[0].set(i, oracle::round_to(dtype, -2).code);
        expected[i] = -2 * 0.9999F;
      }
      adam.step();
      EXPECT_THAT(state_of(adam, 0, StateKind::master), Pointwise(FloatNear(2e-7F), expected));
      net.weights[0].set(299, 0);
      EXPECT_EQ(state_of(adam, 0, StateKind::master)[299], 0) << "also with no step";
    });
  }
}

TEST(AdamW, TakesANormalStepOnZeroGradients) {
  World{2}.run([](const Communicator& comm) {
    Net net({1});
    net.set_weights(0, {1});
    ShardedAdamW adam(comm, net.parameters(), {.lr = 0.5, .weight_decay = 0.5, .max_grad_norm = 1});
    const StepResult result = adam.step();
    EXPECT_TRUE(result.applied());
    EXPECT_EQ(result.grad_norm(), 0);
    EXPECT_THAT(net.weights_of(0), ElementsAre(0.75));
  });
}

}  // namespace
}  // namespace mpx::test
