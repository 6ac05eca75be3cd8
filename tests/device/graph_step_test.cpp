// A graph of a whole step.
#include "device/streams.hpp"
#include "support/expectations.hpp"
#include "support/twins.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

TEST(GraphOfAStep, ReplaysWithTheBitsOfStep) {
  for (const Wire wire : {Wire::exact, Wire::fp8}) {
    // Threads that share a GPU would wait for each other on its default stream.
    World{World{3}.uses_nccl() ? 3 : 1}.run([&](const Communicator& comm) {
      const SideStream stream;
      Twins twins(comm, comm, {.max_grad_norm = 1, .wire = wire});
      Trainee& own = twins.queued;
      std::optional<QueuedStep> latest;
      const Graph graph(stream, [&] {
        own.adam.reduce(std::array<std::size_t, 1>{3}, own.scaler, stream);
        latest = own.adam.queue_step(own.scaler, {stream, address_of(twins.lr_factor)});
      });
      EXPECT_EQ(own.adam.step_count(0), 0);
      for (int step = 0; step < Twins::kSteps; ++step) {
        twins.step(step, [&] {
          // What the host writes between two replays counts.
          if (step == 6) own.scaler.load_state(own.scaler.save_state());
          graph.launch(stream);
          return latest->get();
        });
      }
      twins.expect_alike();

      own.scaler.reset();
      own.adam.set_step_count(0, 40);
      graph.launch(stream);
      EXPECT_EQ(own.adam.step_count(0), 41);
      EXPECT_EQ(own.scaler.stats().steps, 1);
      stream.wait();
    });
  }
}

TEST(GraphOfAStep, MustHaveAllOfIt) {
  World{1}.run([](const Communicator& comm) {
    const SideStream stream;
    Net net({10, 10});
    ShardedAdamW adam(comm, net.parameters());
    adam.reduce(std::array<std::size_t, 1>{0}, stream);
    const Graph graph(stream, [&] {
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { adam.queue_step({stream}); }),
                  testing::HasSubstr("all parts of a step, or none"));
    });
  });
}

TEST(GraphOfAStep, CannotCompareTheWeights) {
  World{1}.run([](const Communicator& comm) {
    const SideStream stream;
    Net net({10});
    ShardedAdamW adam(comm, net.parameters(), {.compare_every = 100});
    const Graph graph(stream, [&] {
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { adam.queue_step({stream}); }),
                  testing::HasSubstr("a graph cannot follow compare_every"));
    });
  });
}

}  // namespace
}  // namespace mpx::test
