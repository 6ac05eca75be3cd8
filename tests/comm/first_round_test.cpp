// What a transport's two optional abilities save: the handshake's own hop, and the copies.
#include "support/expectations.hpp"
#include "support/forwarding.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

using oracle::Collective;

// Notes what one call gives the transport.
struct Observer final : Forwarding {
  using Forwarding::Forwarding;
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    const auto is_callers = [&](const void* data) {
      return data >= buffer.data() && data < buffer.data() + buffer.size();
    };
    for (const Send& send : sends) {
      if (!has_waited) before_any_wait += send.bytes;
      if (is_callers(send.data)) from_buffer += send.bytes;
    }
    for (const Receive& receive : receives) {
      if (is_callers(receive.data)) to_buffer += receive.bytes;
    }
    return Forwarding::post(sends, receives, stream);
  }
  std::vector<int> wait(Batch batch, Stream stream, Deadline deadline) override {
    has_waited = true;
    return Forwarding::wait(batch, stream, deadline);
  }

  std::vector<float> buffer;
  bool has_waited = true;
  std::size_t before_any_wait = 0;
  std::size_t from_buffer = 0;
  std::size_t to_buffer = 0;
};

// Runs an allreduce of fp32 in place, and checks what each rank's transport has seen.
void observe(const World& world, std::size_t bytes,
             const std::function<void(const Observer&, const Counters&)>& check) {
  world.run_unconnected([&](int /*rank*/, detail::Parts parts) {
    const auto observer = std::make_shared<Observer>(parts.host);
    parts.host = observer;
    const Communicator comm = detail::assemble(parts, world.options());
    observer->buffer.assign(bytes / sizeof(float), 1);
    observer->has_waited = false;
    comm.allreduce(Buffer{observer->buffer.data(), observer->buffer.size(), DType::fp32});
    EXPECT_EQ(std::ranges::count(observer->buffer, world.size), observer->buffer.size());
    check(*observer, comm.counters());
  });
}

TEST(FirstRound, LeavesBeforeAnyWaitAndTheHandshakeAddsNoMessage) {
  struct Case {
    World world;
    std::size_t bytes;
    std::size_t first_round;
    int messages;
  };
  for (const Case& each : {Case{{2, kSeveralHosts}, 1 << 10, 1 << 10, 1},
                           {{2, kSeveralHosts}, 64 << 10, 64 << 10, 1},
                           {{2, kSeveralHosts}, 512 << 10, 256 << 10, 2},
                           {{4, kSeveralHosts}, 1 << 10, 3 << 10, 3},
                           {{4, kSeveralHosts}, 512 << 10, 384 << 10, 6},
                           {{6, kPairs}, 384 << 10, 128 << 10, 4}}) {
    observe(each.world, each.bytes, [&](const Observer& seen, const Counters& counters) {
      EXPECT_LE(seen.before_any_wait - each.first_round, 512) << each.bytes;
      EXPECT_EQ(counters.between_hosts.messages, each.messages) << each.bytes;
    });
  }
}

TEST(FirstRound, OfRanksThatDisagreeIsDroppedAndWritesNothing) {
  for (const World& world : {World{3, kSeveralHosts}, {4, kPairs}, {7, kTwoLevel}}) {
    world.run([&](const Communicator& comm) {
      const auto size = static_cast<std::size_t>(world.size);
      std::vector<float> input(100'000 * size, 1);
      std::vector<float> output(input.size(), 7);
      const auto call = [&](Collective collective, std::size_t share) {
        const auto part = [&](auto& all, bool whole) {
          return Buffer{all.data(), whole ? share * size : share, DType::fp32};
        };
        if (collective == Collective::allreduce)
          comm.allreduce(part(input, true), part(output, true));
        if (collective == Collective::reduce_scatter)
          comm.reduce_scatter(part(input, true), part(output, false));
        if (collective == Collective::allgather)
          comm.allgather(part(input, false), part(output, true));
        if (collective == Collective::broadcast)
          comm.broadcast(part(input, true), part(output, true), 0);
      };
      // The last host agrees within itself, so that its data is under way too.
      const bool odd = comm.host(comm.rank()) == comm.host(world.size - 1);
      for (const Collective most : oracle::all_collectives()) {
        for (const Collective others : oracle::all_collectives()) {
          for (const std::size_t share : {0, 3, 99'999}) {
            error_of(ErrorCode::mismatch, [&] { odd ? call(others, share) : call(most, 100'000); });
          }
        }
      }
      EXPECT_EQ(std::ranges::count(output, 7), output.size());
      expect_usable(comm);
    });
  }
}

TEST(CallersBuffers, ReachOnlyATransportThatTakesThem) {
  // A rank sends the other's half and then its own, and receives the other's results.
  observe({2, kSeveralHosts}, 4 << 20, [](const Observer& seen, const Counters& /*counters*/) {
    EXPECT_EQ(seen.from_buffer, 4 << 20);
    EXPECT_EQ(seen.to_buffer, 2 << 20);
  });
  observe({.size = 2, .mode = kSeveralHosts, .unsized = 0}, 4 << 20,
          [](const Observer& seen, const Counters& /*counters*/) {
            EXPECT_EQ(seen.from_buffer + seen.to_buffer, 0);
          });
}

}  // namespace
}  // namespace mpx::test
