// State that the trainer brings along.
#include <cmath>

#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::HasSubstr;

void set(ShardedAdamW& adam, StateKind kind, const Values& values) {
  adam.set_state(0, kind, {values.data(), values.size()});
}

TEST(SetState, TheNextStepGoesOnFromIt) {
  World{3}.run([](const Communicator& comm) {
    Net net({1000}, DType::bf16);
    ShardedAdamW adam(comm, net.parameters(),
                      {.lr = 0.01, .weight_decay = 0, .state = StateFormat::fp32});
    set(adam, StateKind::master, Values(1000, 1.001F));
    set(adam, StateKind::first_moment, Values(1000, 0.5));
    set(adam, StateKind::second_moment, Values(1000, 0.04F));
    adam.set_step_count(0, 9);
    EXPECT_THAT(net.weights_of(0), Each(1));
    net.set_gradient(0, Values(1000, 2));
    adam.step();
    const double first = (0.9 * 0.5 + 0.1 * 2) / (1 - std::pow(0.9, 10));
    const double second = (0.999 * 0.04 + 0.001 * 4) / (1 - std::pow(0.999, 10));
    EXPECT_THAT(
        state_of(adam, 0, StateKind::master),
        Each(FloatNear(static_cast<float>(1.001 - 0.01 * first / std::sqrt(second)), 2e-7F)));
    EXPECT_EQ(adam.step_count(0), 10);
  });
}

TEST(SetState, EveryFormatKeepsItToItsPrecision) {
  World{2}.run([](const Communicator& comm) {
    Values values(3000);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = 1 + static_cast<float>(i % 97);
    for (const StateFormat format : all_state_formats()) {
      Net net({values.size()});
      ShardedAdamW adam(comm, net.parameters(), {.state = format});
      for (const StateKind kind : {StateKind::second_moment, StateKind::first_moment}) {
        set(adam, kind, values);
        const Values kept = state_of(adam, 0, kind);
        // Half a step of two mantissa bits.
        for (std::size_t i = 0; i < values.size(); ++i)
          ASSERT_NEAR(kept[i], values[i], values[i] / 8) << to_string(format) << i;
      }
    }
  });
}

TEST(SetState, BadValuesAndRanksThatDifferAreRefused) {
  World{2}.run([](const Communicator& comm) {
    Net net({4});
    ShardedAdamW adam(comm, net.parameters());
    const auto refusal = [&](StateKind kind, const Values& values) {
      return error_of(ErrorCode::invalid_argument, [&] { set(adam, kind, values); });
    };
    EXPECT_THAT(refusal(StateKind::first_moment, {1, NAN, 1, 1}), HasSubstr("element 1"));
    EXPECT_THAT(refusal(StateKind::second_moment, {1, 1, -1, 1}), HasSubstr("element 2"));
    EXPECT_THAT(refusal(StateKind::master, {1}), HasSubstr("must be 4 of fp32"));
    EXPECT_THAT(refusal(StateKind::max_second_moment, Values(4)), HasSubstr("has no amsgrad"));
    error_of(ErrorCode::invalid_argument, [&] { adam.set_step_count(0, -1); });
    EXPECT_THAT(state_of(adam, 0, StateKind::first_moment), Each(0));

    if (comm.rank() == 0) set(adam, StateKind::first_moment, Values(4, 1));
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { adam.step(); }),
                HasSubstr("every rank must set alike"));
    set(adam, StateKind::first_moment, Values(4, 1));
    EXPECT_TRUE(adam.step().applied());
  });
}

}  // namespace
}  // namespace mpx::test
