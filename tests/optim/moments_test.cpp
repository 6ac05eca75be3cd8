// What quantized moments must do that rounding to nearest does not.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Each;

class Moments : public testing::TestWithParam<StateFormat> {
 protected:
  static void run(const std::function<void(const Communicator&, const AdamWOptions&)>& body) {
    World{1}.run(
        [&](const Communicator& comm) { body(comm, {.weight_decay = 0, .state = GetParam()}); });
  }
};
INSTANTIATE_TEST_SUITE_P(In, Moments,
                         testing::ValuesIn(all_state_formats().begin(), all_state_formats().end()),
                         [](const auto& format) { return std::string(to_string(format.param)); });

Values pairs(float first, float second, std::size_t copies) {
  Values values(2 * copies, first);
  for (std::size_t i = 1; i < values.size(); i += 2) values[i] = second;
  return values;
}

double mean_of_seconds(const Values& values) {
  double sum = 0;
  for (std::size_t i = 1; i < values.size(); i += 2) sum += values[i];
  return 2 * sum / static_cast<double>(values.size());
}

void take_steps(ShardedAdamW& adam, int steps) {
  for (int step = 0; step < steps; ++step) ASSERT_TRUE(adam.step().applied());
}

TEST_P(Moments, TheSecondTracksTheTruth) {
  run([](const Communicator& comm, const AdamWOptions& options) {
    constexpr std::size_t kCount = 4096;
    Net net({kCount});
    ShardedAdamW adam(comm, net.parameters(), options);
    std::vector<double> exact(kCount);
    std::mt19937_64 random(1);
    std::normal_distribution<float> normal;
    Values gradient(kCount);
    for (int step = 0; step < 6000; ++step) {
      for (std::size_t i = 0; i < kCount; ++i) {
        gradient[i] = normal(random) / (step >= 3000 && i % 2 == 1 ? 4.0F : 1.0F);
        exact[i] = 0.999 * exact[i] + 0.001 * gradient[i] * gradient[i];
      }
      net.set_gradient(0, gradient);
      adam.step();
    }
    const Values stored = state_of(adam, 0, StateKind::second_moment);
    std::vector<double> ratios(kCount);
    for (std::size_t i = 0; i < kCount; ++i) ratios[i] = std::sqrt(stored[i] / exact[i]);
    std::sort(ratios.begin(), ratios.end());
    const auto percentile = [&](std::size_t p) { return ratios[kCount * p / 100]; };
    std::printf("{\"state\": \"%s\", \"percentiles\": [%.3f, %.3f, %.3f]}\n",
                std::string(to_string(options.state)).c_str(), percentile(5), percentile(50),
                percentile(95));
    const bool adaptive = options.state == StateFormat::adaptive8;
    EXPECT_GT(percentile(5), adaptive ? 0.9 : 0.6);
    EXPECT_NEAR(percentile(50), 1, 0.1);
    EXPECT_LT(percentile(95), adaptive ? 1.1 : 1.45);
  });
}

TEST_P(Moments, TheSecondDecaysBesideALargerNeighbour) {
  run([](const Communicator& comm, const AdamWOptions& options) {
    Net net({4096});
    ShardedAdamW adam(comm, net.parameters(), options);
    net.set_gradient(0, pairs(1, 1, 2048));
    take_steps(adam, 1000);
    net.set_gradient(0, pairs(1, 0, 2048));
    take_steps(adam, 2000);
    EXPECT_NEAR(mean_of_seconds(state_of(adam, 0, StateKind::second_moment)), 0.0855, 0.005);
  });
}

TEST_P(Moments, TheSecondIsNeverFlushedWhileTheFirstSurvives) {
  run([](const Communicator& comm, const AdamWOptions& options) {
    for (int power = 1; power <= 9; ++power) {
      Net net({4096});
      ShardedAdamW adam(comm, net.parameters(), options);
      net.set_gradient(0, pairs(1, std::pow(10.0F, static_cast<float>(-power)), 2048));
      adam.step();
      const Values before = net.weights_of(0);
      EXPECT_THAT(state_of(adam, 0, StateKind::second_moment), Each(testing::Gt(0)));
      net.set_gradient(0, pairs(1, 0, 2048));
      adam.step();
      EXPECT_THAT(net.weights_of(0), testing::Pointwise(testing::FloatNear(1.5e-3F), before))
          << power;
    }
  });
}

TEST_P(Moments, AreRoundedWithoutBiasInEveryBinade) {
  run([](const Communicator& comm, AdamWOptions options) {
    // With betas of zero, each step stores the gradient and its square afresh.
    options.beta1 = options.beta2 = 0;
    for (int binade = 0; binade < 22; ++binade) {
      const float x = -std::ldexp(0.77F, -binade);
      Net net({1024});
      net.set_gradient(0, pairs(1, x, 512));
      ShardedAdamW adam(comm, net.parameters(), options);
      double first = 0;
      double second = 0;
      for (int step = 0; step < 200; ++step) {
        adam.step();
        first += mean_of_seconds(state_of(adam, 0, StateKind::first_moment)) / 200;
        second += mean_of_seconds(state_of(adam, 0, StateKind::second_moment)) / 200;
      }
      EXPECT_NEAR(first / x, 1, binade < 18 ? 0.005 : 0.05) << binade;
      if (binade < 14) {
        EXPECT_NEAR(second / x / x, 1, 0.005) << binade;
      }
    }
  });
}

TEST_P(Moments, StayFiniteAsTheyDecayToNothing) {
  run([](const Communicator& comm, AdamWOptions options) {
    options.beta2 = 0.95;
    Net net({200});
    ShardedAdamW adam(comm, net.parameters(), options);
    net.randomize_gradients(1);
    adam.step();
    net.set_gradient(0, Values(200));
    take_steps(adam, 3000);
    EXPECT_THAT(net.weights_of(0), Each(testing::FloatNear(0, 0.05F)));
    for (const StateKind kind : {StateKind::first_moment, StateKind::second_moment}) {
      EXPECT_THAT(state_of(adam, 0, kind), Each(testing::FloatNear(0, 1e-36F)));
    }
  });
}

TEST_P(Moments, KeepTheirPrecisionNearBothEndsOfTheRange) {
  run([](const Communicator& comm, AdamWOptions options) {
    options.beta1 = options.beta2 = 0.5;
    for (const float size : {1e-18F, 1e18F}) {
      Net net({2});
      net.set_gradient(0, {size, -size});
      ShardedAdamW adam(comm, net.parameters(), options);
      take_steps(adam, 2);
      EXPECT_NEAR(state_of(adam, 0, StateKind::first_moment)[1] / size, -0.75, 0.1);
      EXPECT_NEAR(state_of(adam, 0, StateKind::second_moment)[1] / size / size, 0.75, 0.2);
    }
  });
}

TEST_P(Moments, NeverSeeAGradientWhoseSquareWouldOverflow) {
  run([](const Communicator& comm, AdamWOptions options) {
    Net net({2});
    net.set_gradient(0, {1e20F, 1});
    for (const bool in_norm : {true, false}) {
      std::vector<Parameter> parameters = net.parameters();
      parameters[0].in_norm = in_norm;
      EXPECT_FALSE(ShardedAdamW(comm, parameters, options).step().applied());
    }
    options.max_grad_norm = 1;
    ShardedAdamW clipped(comm, net.parameters(), options);
    EXPECT_TRUE(clipped.step().applied());
    EXPECT_NEAR(net.weights_of(0)[0], -1e-3, 1e-9);
  });
}

TEST_P(Moments, OfZeroStayZeroAndTheirWeightsNeverMove) {
  run([](const Communicator& comm, const AdamWOptions& options) {
    Net net({256, 256});
    net.randomize_weights();
    const Net start = net;
    net.set_gradient(0, pairs(1, 0, 128));
    ShardedAdamW adam(comm, net.parameters(), options);
    take_steps(adam, 500);
    for (std::size_t i = 0; i < 256; ++i)
      EXPECT_EQ(net.weights[0][i] == start.weights[0][i], i % 2 == 1);
    EXPECT_EQ(net.weights[1], start.weights[1]);
    EXPECT_EQ(mean_of_seconds(state_of(adam, 0, StateKind::second_moment)), 0);
    EXPECT_THAT(state_of(adam, 1, StateKind::first_moment), Each(0));
  });
}

TEST_P(Moments, OfAShortBlockIgnoreWhatFollowsItInMemory) {
  run([](const Communicator& comm, AdamWOptions options) {
    options.beta1 = options.beta2 = 0;
    Elements weights(DType::fp32, 260);
    Values values(260, 1e30F);
    std::fill_n(values.begin(), 130, 1);
    Elements gradients = floats(values);
    Elements large = floats(Values(130, 1e17F));
    ShardedAdamW adam(comm,
                      {{"short", weights.part(0, 130), gradients.part(0, 130)},
                       {"next", weights.part(130, 130), large.buffer()}},
                      options);
    take_steps(adam, 2);
    EXPECT_THAT(state_of(adam, 0, StateKind::first_moment), Each(1));
    EXPECT_THAT(state_of(adam, 0, StateKind::second_moment), Each(1));
  });
}

TEST_P(Moments, HaveNoiseOfTheirOwnForEachTensorSeedAndStep) {
  if (GetParam() == StateFormat::fp32) GTEST_SKIP() << "fp32 is not rounded";
  run([](const Communicator& comm, AdamWOptions options) {
    options.beta1 = options.beta2 = 0;
    Net net({1000, 1000});
    for (const std::size_t parameter : {0, 1}) net.set_gradient(parameter, gaussian(1000, 1));
    ShardedAdamW adam(comm, net.parameters(), options);
    options.seed = 1;
    ShardedAdamW reseeded(comm, net.parameters(), options);
    for (const StateKind kind : {StateKind::first_moment, StateKind::second_moment}) {
      adam.step();
      reseeded.step();
      const Values first = state_of(adam, 0, kind);
      EXPECT_NE(first, state_of(adam, 1, kind));
      EXPECT_NE(first, state_of(reseeded, 0, kind));
      adam.step();
      reseeded.step();
      EXPECT_NE(first, state_of(adam, 0, kind));
    }
  });
}

TEST_P(Moments, HaveAMaximumThatDoesNotCreepUp) {
  run([](const Communicator& comm, AdamWOptions options) {
    options.amsgrad = true;
    Net net({1024});
    ShardedAdamW adam(comm, net.parameters(), options);
    std::vector<double> exact(1024);
    std::vector<double> most(1024);
    for (int step = 0; step < 2000; ++step) {
      const Values gradient = gaussian(1024, step);
      for (std::size_t i = 0; i < 1024; ++i)
        most[i] =
            std::max(most[i], exact[i] = 0.999 * exact[i] + 0.001 * gradient[i] * gradient[i]);
      net.set_gradient(0, gradient);
      adam.step();
    }
    const Values stored = state_of(adam, 0, StateKind::max_second_moment);
    EXPECT_NEAR(std::accumulate(stored.begin(), stored.end(), 0.0) /
                    std::accumulate(most.begin(), most.end(), 0.0),
                1, 0.04);
  });
}

}  // namespace
}  // namespace mpx::test
