// Lossless packing between hosts. The mode `packed` of the other suites has its bits.
#include <thread>

#include "support/expectations.hpp"
#include "support/forwarding.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

constexpr std::size_t kPackedCount = 1 << 20;

Elements gaussian_bf16(std::size_t count, int rank) {
  return elements_of(DType::bf16, normal(count, rank));
}

// What the first host sends in an allreduce of bf16, as a share of the buffer.
double share_sent(const World& world, const std::function<Elements(int rank)>& make,
                  Wire wire = Wire::exact) {
  std::atomic<std::uint64_t> bytes = 0;
  world.run([&](const Communicator& comm) {
    comm.allreduce(make(comm.rank()).buffer(), {.wire = wire});
    if (comm.host(comm.rank()) == comm.host(0)) bytes += comm.counters().between_hosts.bytes;
  });
  return static_cast<double>(bytes) / (2 * kPackedCount);
}

TEST(Packing, SendsThreeQuartersOfGaussianDataAndOfFourRanksSumsARingsBytes) {
  const auto gaussian = [](int rank) { return gaussian_bf16(kPackedCount, rank); };
  EXPECT_LT(share_sent({2, {"", {}, own_host, Compress::on}}, gaussian), 0.74);
  EXPECT_LT(share_sent({8, {"", {}, hosts_of<4>, Compress::on}}, gaussian), 0.98);
  EXPECT_NEAR(share_sent({2, {"", {}, own_host, Compress::off}}, gaussian), 1, 0.001);
  EXPECT_NEAR(share_sent({2, {"", {}, own_host, Compress::on}}, gaussian, Wire::bf16), 1, 0.001);
}

TEST(Packing, NoiseTravelsRawWithEveryBit) {
  const auto noise = [](int rank) {
    std::mt19937 random(rank);
    std::vector<std::uint16_t> codes(kPackedCount);
    std::ranges::generate(codes, [&] { return static_cast<std::uint16_t>(random()); });
    return codes;
  };
  World{2, {"", {}, own_host, Compress::on}}.run([&](const Communicator& comm) {
    std::vector<std::uint16_t> all(2 * kPackedCount);
    comm.allgather(ConstBuffer{noise(comm.rank()).data(), kPackedCount, DType::bf16},
                   Buffer{all.data(), all.size(), DType::bf16});
    EXPECT_TRUE(std::ranges::equal(std::span(all).first(kPackedCount), noise(0)));
    EXPECT_TRUE(std::ranges::equal(std::span(all).last(kPackedCount), noise(1)));
    EXPECT_NEAR(static_cast<double>(comm.counters().between_hosts.bytes) / kPackedCount, 2, 0.002);
  });
}

// Flips one bit of the n-th message that it sends after it has been armed.
struct Flipper final : Forwarding {
  using Forwarding::Forwarding;
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    for (const Send& send : sends) {
      if (left-- == 0) static_cast<char*>(const_cast<void*>(send.data))[byte % send.bytes] ^= 4;
    }
    return Forwarding::post(sends, receives, stream);
  }

  int left = -1;
  std::size_t byte = 0;
};

TEST(Packing, ADamagedLabelOrMessageIsAnError) {
  // After the header come a label and its message.
  for (const auto& [message, byte] :
       {std::pair{1, 0}, {1, 3}, {1, 4}, {1, 9}, {2, 0}, {2, 300}, {2, 50'000}}) {
    const World world{2, {"", {}, own_host, Compress::on}, {.packing_bytes = 0}, /*timeout=*/0.5};
    world.run_unconnected([&, message = message, byte = byte](int rank, detail::Parts parts) {
      const auto flipper = std::make_shared<Flipper>(parts.host);
      parts.host = flipper;
      CommOptions options = world.options();
      options.timeout = std::chrono::seconds(60);
      const Communicator comm = detail::assemble(parts, options);
      Elements data = gaussian_bf16(200'000, rank);
      if (rank == 0) {
        EXPECT_THAT(
            error_of(ErrorCode::transport, [&] { comm.allreduce(data.buffer()); }),
            testing::EndsWith("a packed message from rank 1 on node1 was damaged in transit"));
        return;
      }
      comm.set_timeout(std::chrono::duration<double>(world.timeout));
      flipper->left = message;
      flipper->byte = byte;
      EXPECT_THROW(comm.allreduce(data.buffer()), Error);
    });
  }
}

// A link on which each batch and each byte take so long that nothing else counts.
struct SlowLink final : Forwarding {
  SlowLink(std::shared_ptr<Transport> inner, int each_batch_ms, int each_byte_ns)
      : Forwarding(std::move(inner)), batch(each_batch_ms), byte(each_byte_ns) {}
  Batch post(std::span<const Send> sends, std::span<const Receive> receives,
             Stream stream) override {
    for (const Send& send : sends) std::this_thread::sleep_for(batch + send.bytes * byte);
    return Forwarding::post(sends, receives, stream);
  }

  std::chrono::milliseconds batch;
  std::chrono::nanoseconds byte;
};

// What rank 1 sends in its first call after the trials, as a share of the buffer.
double share_after_trial(int each_batch_ms, int each_byte_ns,
                         const std::function<void(const Communicator&, const Buffer&)>& call) {
  const World world{2, {"", {}, own_host, Compress::automatic}, {.packing_bytes = 0}};
  std::array<double, 2> shares = {};
  world.run_unconnected([&](int rank, detail::Parts parts) {
    const auto link = std::make_shared<SlowLink>(parts.host, 0, 0);
    parts.host = link;
    const Communicator comm = detail::assemble(parts, world.options());
    link->batch = std::chrono::milliseconds(each_batch_ms);
    link->byte = std::chrono::nanoseconds(each_byte_ns);
    for (int number = 0; number < 7; ++number) {
      const std::uint64_t before = comm.counters().between_hosts.bytes;
      Elements zeros(DType::bf16, 50'000);
      call(comm, zeros.buffer());
      shares[rank] = static_cast<double>(comm.counters().between_hosts.bytes - before) / 100'000;
    }
  });
  return shares[1];
}

TEST(Packing, IsChosenWhereBytesCostMostEvenIfTheFirstRankOnlyReceives) {
  EXPECT_LT(share_after_trial(0, 1000, [](auto& comm, auto& data) { comm.allreduce(data); }), 0.1);
  EXPECT_LT(
      share_after_trial(0, 1000, [](auto& comm, auto& data) { comm.broadcast(data, data, 1); }),
      0.1);
}

TEST(Packing, IsNotChosenWhereMessagesCostMostHoweverLateARankComes) {
  const auto late = [](const Communicator& comm, const Buffer& data) {
    if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    comm.allreduce(data);
  };
  EXPECT_GT(share_after_trial(40, 0, late), 1);
}

}  // namespace
}  // namespace mpx::test
