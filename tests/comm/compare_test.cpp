// Comparing buffers across the ranks.
#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Elements holding(const Bytes& bytes) { return {DType::uint8, bytes}; }

Bytes pattern(std::size_t bytes) {
  Bytes made(bytes);
  for (std::size_t i = 0; i < bytes; ++i) made[i] = static_cast<std::uint8_t>(i * i / 7);
  return made;
}

TEST(Compare, NamesTheOddRanksAndTheirBuffers) {
  World{5, kTwoLevel}.run([](const Communicator& comm) {
    Bytes second = pattern(70'001);
    Bytes third = pattern(3);
    const auto compare = [&] {
      std::array all = {holding(pattern(100)), holding(second), holding(third), holding({})};
      return comm.compare(
          std::array{all[0].buffer(), all[1].buffer(), all[2].buffer(), all[3].buffer()});
    };
    EXPECT_FALSE(compare());
    if (comm.rank() == 0) second.back() ^= 1;
    const Difference one = compare().value_or(Difference());
    EXPECT_THAT(one.indices, ElementsAre(1));
    EXPECT_THAT(one.outlier_ranks, ElementsAre(0));
    EXPECT_EQ(one.message, "buffer 1 differs from the other ranks' on rank 0 on node0");
    if (comm.rank() == 3) third.push_back(0);
    const Difference two = compare().value_or(Difference());
    EXPECT_THAT(two.indices, ElementsAre(1, 2));
    EXPECT_THAT(two.outlier_ranks, ElementsAre(0, 3));
    expect_usable(comm);
  });
}

TEST(Compare, SeesEveryBitAndEveryOrderWhereverABufferStarts) {
  World{2}.run([](const Communicator& comm) {
    constexpr std::size_t kBytes = 41;
    const auto differs = [&](const auto& change) {
      Bytes bytes = pattern(kBytes);
      if (comm.rank() == 1) change(bytes);
      bytes.insert(bytes.begin(), 3 * comm.rank(), 0xFF);
      Elements elements = holding(bytes);
      return comm.compare(elements.part(bytes.size() - kBytes, kBytes)).has_value();
    };
    EXPECT_FALSE(differs([](auto& /*bytes*/) {}));
    for (std::size_t bit = 0; bit < 8 * kBytes; ++bit)
      EXPECT_TRUE(differs([&](auto& bytes) {
        bytes[bit / 8] ^= static_cast<std::uint8_t>(1U << bit % 8);
      })) << bit;
    EXPECT_TRUE(
        differs([](auto& b) { std::swap_ranges(b.begin(), b.begin() + 16, b.begin() + 16); }));
    EXPECT_TRUE(differs([](auto& bytes) { bytes[7] ^= 0x80, bytes[15] ^= 0x80; }));
  });
}

TEST(Compare, BlamesNobodyInParticularWithoutAMajority) {
  World{4}.run([](const Communicator& comm) {
    Elements own = holding({static_cast<std::uint8_t>(comm.rank() % 2)});
    const Difference found = comm.compare(own.buffer()).value_or(Difference());
    EXPECT_THAT(found.outlier_ranks, ElementsAre(0, 1, 2, 3));
    EXPECT_THAT(found.message, HasSubstr("no majority"));
  });
}

TEST(Compare, AMistakeOnOneRankIsAnErrorOnAll) {
  World{3}.run([](const Communicator& comm) {
    Elements own = holding({1});
    std::vector<ConstBuffer> buffers(comm.rank() == 1 ? 2 : 1, own.buffer());
    const auto compare = [&] { static_cast<void>(comm.compare(buffers)); };
    EXPECT_THAT(error_of(ErrorCode::mismatch, compare),
                HasSubstr("compare: the number of buffers to compare differs"));
    buffers.resize(1);
    if (comm.rank() == 2) buffers[0].data = nullptr;
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, compare), HasSubstr("rank 2: buffer 0"));
    expect_usable(comm);
  });
}

}  // namespace
}  // namespace mpx::test
