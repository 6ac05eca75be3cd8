#include "comm/agreement.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/forwarding.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

// Flips a bit near the end of one long message.
struct Corrupting : Forwarding {
  using Forwarding::Forwarding;
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    for (const Send& send : sends) {
      if (send.bytes > 1000 && countdown-- == 0)
        static_cast<unsigned char*>(const_cast<void*>(send.data))[send.bytes - 4] ^= 1;
    }
    return Forwarding::post(sends, receives, stream);
  }
  int countdown = -1;
};

TEST(Corruption, InTransitThatLeavesTheReplicasDifferentIsNeverSaved) {
  int caught = 0;
  for (int message = 0, left = -1; left < 0; ++message) {
    const TemporaryFolder folder;
    std::array<Values, 3> weights;
    std::array<bool, 3> saved = {};
    World{3, kDirect}.run_unconnected([&](int rank, detail::Parts parts) {
      const auto link = std::make_shared<Corrupting>(parts.host);
      parts.host = link;
      const Communicator comm = detail::assemble(parts, {.algorithm = Algorithm::direct});
      Net net({30'000});
      net.randomize_gradients(rank);
      ShardedAdamW adam(comm, net.parameters());
      if (rank == 1) link->countdown = message;
      adam.step();
      if (rank == 1) left = std::exchange(link->countdown, -1);
      weights[rank] = net.weights_of(0);
      saved[rank] = !detail::attempt([&] { save_checkpoint(folder.path(), adam); });
    });
    const bool alike = weights[0] == weights[1] && weights[1] == weights[2];
    EXPECT_THAT(saved, testing::Each(alike)) << message;
    caught += alike ? 0 : 1;
  }
  EXPECT_GT(caught, 0);
}

}  // namespace
}  // namespace mpx::test
