#include "reduce/lossless.hpp"

#include <gmock/gmock.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <random>

#include "support/simd_test.hpp"

namespace mpx::test {
namespace {

using Data = std::vector<std::byte>;

// Bytes that end where a page without access begins.
class Fenced {
 public:
  explicit Fenced(std::span<const std::byte> content) {
    mprotect(map_ + kRoom, kFence, PROT_NONE);
    bytes = {map_ + kRoom - content.size(), content.size()};
    std::ranges::copy(content, bytes.begin());
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(map_, kRoom + kFence); }

  std::span<std::byte> bytes;

 private:
  static constexpr std::size_t kRoom = 1 << 20;
  static constexpr std::size_t kFence = 1 << 16;
  std::byte* map_ = static_cast<std::byte*>(
      mmap(nullptr, kRoom + kFence, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

Data packed(const Data& raw) {
  const Fenced from(raw);
  const Fenced to(Data(detail::packed_bound(raw.size())));
  const std::span code = to.bytes.first(detail::pack_losslessly(from.bytes, to.bytes.data()));
  return {code.begin(), code.end()};
}

std::optional<Data> unpacked(const Data& code, std::size_t size) {
  const Fenced to((Data(size)));
  if (!detail::unpack_losslessly(Fenced(code).bytes, to.bytes)) return std::nullopt;
  return Data(to.bytes.begin(), to.bytes.end());
}

template <class Make>
Data filled(std::size_t count, const Make& make) {
  std::vector<decltype(make())> values(count);
  std::ranges::generate(values, make);
  const std::span bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

struct Gradients {
  float next() {
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(normal(random)) & 0xFFFF0000);
  }
  Data bf16(std::size_t count) {
    return filled(count, [&] {
      return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(next()) >> 16);
    });
  }
  Data sums_of_4(std::size_t count) {
    return filled(count, [&] { return (next() + next()) + (next() + next()); });
  }

  std::mt19937 random{1};
  std::normal_distribution<float> normal{0, 0.01F};
};

// Blocks that take every width, with and without mirroring, and escapes from none to most.
Data varied_blocks(std::size_t size) {
  std::mt19937 random(2);
  Data all;
  while (all.size() < size) {
    const auto common = static_cast<std::uint32_t>(random() << (random() % 3 * 8));
    std::uint32_t noisy = ~0U;
    for (int mask = 0; mask < 3; ++mask) noisy &= static_cast<std::uint32_t>(random());
    const auto odd_in_256 = random() % 200 >> random() % 8;
    std::ranges::copy(filled(256,
                             [&] {
                               const bool odd = random() % 256 < odd_in_256;
                               return common ^
                                      (static_cast<std::uint32_t>(random()) & (odd ? ~0U : noisy));
                             }),
                      std::back_inserter(all));
  }
  all.resize(size);
  return all;
}

class Lossless : public SimdTest {};
INSTANTIATE_TEST_SUITE_P(On, Lossless, testing::ValuesIn(SimdTest::targets()), SimdTest::name);

TEST_P(Lossless, AnyBytesSurvive) {
  std::uint16_t code = 0;
  for (const Data& raw :
       {Data(), varied_blocks(1), varied_blocks(1023), varied_blocks(1024), varied_blocks(1025),
        varied_blocks(500'003), Data(4096), Data(4096, std::byte{0xFF}),
        filled(1 << 16, [&] { return code++; }), Gradients().sums_of_4(9000)})
    EXPECT_TRUE(unpacked(packed(raw), raw.size()) == raw) << raw.size();
}

TEST_P(Lossless, HasTheFormatThatItsHeaderDescribes) {
  // 512 times bf16's 1, but the first is -0.5: an exponent of 126 among 127s, and one sign.
  int index = 0;
  const Data raw = filled(512, [&] { return std::uint16_t(index++ == 0 ? 0xBF00 : 0x3F80); });
  std::vector<int> expected = {2, 1};  // The mantissas and signs of the even elements: 1, 0, 0, ...
  expected.push_back(0xFE);
  expected.insert(expected.end(), 31, 0xFF);
  expected.insert(expected.end(), 32, 0);
  expected.insert(expected.end(), {1, 127, 1});  // Their exponents, of which 126 is an escape.
  expected.insert(expected.end(), 31, 0);
  expected.insert(expected.end(), {126, 0, 0, 0, 127});  // The odd elements are all alike.
  std::vector<int> got;
  for (const std::byte byte : packed(raw)) got.push_back(static_cast<int>(byte));
  EXPECT_EQ(got, expected);
}

TEST_P(Lossless, WritesWhatThePlainestTargetDoes) {
  const Data raw = varied_blocks(300'000);
  const Data code = packed(raw);
  hwy::SetSupportedTargetsForTest(targets().back());
  EXPECT_TRUE(packed(raw) == code);
}

TEST_P(Lossless, GradientsShrinkAndNoiseGrowsByUnderOnePercent) {
  constexpr std::size_t kCount = 1 << 17;
  const auto bits_of_each = [](const Data& raw) {
    return 8.0 * static_cast<double>(packed(raw).size()) / kCount;
  };
  EXPECT_LT(bits_of_each(Gradients().bf16(kCount)), 11.6);
  EXPECT_LT(bits_of_each(Gradients().sums_of_4(kCount)), 19);
  EXPECT_LT(bits_of_each(Data(2 * kCount)), 0.2);
  std::mt19937 random(3);
  EXPECT_LT(bits_of_each(filled(kCount, [&] { return static_cast<std::uint32_t>(random()); })),
            32 * 1.01);
}

TEST_P(Lossless, ACodeOfAnotherLengthIsRefused) {
  const Data raw = varied_blocks(3 * 1024 + 5);
  Data code = packed(raw);
  EXPECT_FALSE(unpacked(code, raw.size() + 1024));
  EXPECT_FALSE(unpacked(code, raw.size() - 1024));
  code.emplace_back();
  EXPECT_FALSE(unpacked(code, raw.size()));
  for (code.pop_back(); !code.empty();) {
    code.pop_back();
    ASSERT_FALSE(unpacked(code, raw.size())) << code.size();
  }
}

TEST_P(Lossless, ADamagedCodeTouchesNothingOutside) {
  const Data raw = Gradients().sums_of_4(512);
  const Data code = packed(raw);
  int refused = 0;
  for (std::size_t at = 0; at < code.size(); ++at) {
    Data damaged = code;
    damaged[at] ^= std::byte{0xFF} >> at % 8;
    refused += unpacked(damaged, raw.size()) ? 0 : 1;
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace mpx::test
