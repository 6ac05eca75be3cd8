// Weights that have come to differ between the ranks.
#include <cmath>

#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

void flip_last_bit(Net& net, std::size_t parameter) {
  Values values = net.weights_of(parameter);
  values[7] = std::nextafter(static_cast<float>(values[7]), INFINITY);
  net.set_weights(parameter, values);
}

TEST(Replicas, AreComparedInOneOfSoManyStepsWhichThenChangesNothing) {
  for (const bool queued : {false, true}) {
    World{3, kSeveralHosts}.run([&](const Communicator& comm) {
      Net net({300, 1000});
      net.randomize_weights();
      net.randomize_gradients(1);
      ShardedAdamW adam(comm, net.parameters(), {.compare_every = 3});
      const auto step = [&] { static_cast<void>(queued ? adam.queue_step().get() : adam.step()); };
      const auto calls_of_a_step = [&] {
        const std::uint64_t before = comm.counters().calls;
        step();
        return comm.counters().calls - before;
      };
      step();
      const std::uint64_t usual = calls_of_a_step();
      for (const int more : {1, 0, 0}) EXPECT_EQ(calls_of_a_step(), usual + more);

      if (comm.rank() == 2) flip_last_bit(net, 1);
      const Values before = net.weights_of(0);
      for (int again = 0; again < 2; ++again) {
        EXPECT_THAT(error_of(ErrorCode::mismatch, step),
                    HasSubstr("parameter 'p1' differs from the other ranks' on rank 2 on node2"));
      }
      EXPECT_EQ(net.weights_of(0), before);
      EXPECT_EQ(adam.step_count(0), 5);
      adam.reload_weights();
      step();
      EXPECT_EQ(adam.step_count(0), 6);
    });
  }
}

TEST(Replicas, ThatDifferInOneOptimizerStopAllUnderItsScaler) {
  World{4}.run_in_groups(2, [](const Communicator& all, const Communicator& group) {
    Net net({300});
    net.randomize_gradients(1);
    LossScaler scaler(all);
    ShardedAdamW adam(group, net.parameters(), {.compare_every = 1});
    if (all.rank() == 3) flip_last_bit(net, 0);
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { adam.step(scaler); }),
                HasSubstr("parameter 'p0' differs between the ranks"));
    EXPECT_EQ(adam.step_count(0), 0);
    expect_usable(all);
  });
}

TEST(Replicas, ThatDifferAreNotSavedAndTheOldCheckpointRestoresThem) {
  const TemporaryFolder folder;
  World{3}.run([&](const Communicator& comm) {
    Net net({300, 1000});
    net.randomize_weights();
    ShardedAdamW adam(comm, net.parameters());
    save_checkpoint(folder.path(), adam);
    train(comm, net, adam, 0, 1);
    if (comm.rank() == 0) flip_last_bit(net, 0);
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { save_checkpoint(folder.path(), adam); }),
        HasSubstr("save_checkpoint: parameter 'p0' differs from the other ranks' on rank 0"));
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { adam.compare_weights(); }),
                testing::Not(HasSubstr("reload_weights")));

    adam.set_options({.compare_every = 5});
    load_checkpoint(folder.path(), adam);
    adam.compare_weights();
    EXPECT_EQ(adam.step_count(0), 0);
    EXPECT_EQ(adam.options().compare_every, 5);
  });
}

}  // namespace
}  // namespace mpx::test
