// The protocol by which ranks pass slots in shared memory.
#include <thread>

#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

// Slots are reused and change hands, so a rank that runs ahead must not overwrite an unread one.
TEST(SharedMemory, RanksThatRunAheadOverwriteNothing) {
  for (const auto& [size, mode] : {std::pair{2, kShm}, {3, kShm}, {5, kShm}, {5, kTwoLevel}}) {
    World{size, mode, tiny_chunks()}.run([](const Communicator& comm) {
      const int ranks = comm.size();
      for (std::uint64_t call = 0; call < 400; ++call) {
        const std::uint64_t random = oracle::mix(call, 99);
        const oracle::Collective collective = oracle::all_collectives()[random % 4];
        oracle::BufferSpec spec{.count = (random >> 8) % 6000,
                                .in = DType::bf16,
                                .out = (random >> 32) % 2 == 0 ? DType::bf16 : DType::fp32,
                                .seed = call,
                                .period = 127};
        // One rank has it all, so nothing that it waits for holds it back.
        if (is_sliced(collective)) spec.counts.resize(ranks);
        if (is_sliced(collective)) spec.counts[(random >> 40) % ranks] = spec.count;
        if (oracle::mix(call, comm.rank()) % 16 == 0)
          std::this_thread::sleep_for(std::chrono::microseconds(300));
        expect_right(comm, {.collective = collective,
                            .ranks = ranks,
                            .buffers = {spec},
                            .root = static_cast<int>(call % ranks)});
      }
    });
  }
}

}  // namespace
}  // namespace mpx::test
