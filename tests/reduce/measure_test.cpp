#include <cmath>
#include <random>

#include "reduce/kernels.hpp"
#include "reduce/runtime/extents.hpp"
#include "support/elements.hpp"
#include "support/simd_test.hpp"

namespace mpx::test {
namespace {

class Sizes : public SimdTest {};
INSTANTIATE_TEST_SUITE_P(On, Sizes, testing::ValuesIn(SimdTest::targets()), SimdTest::name);

TEST_P(Sizes, AreSummedInFp64ForEveryTypeAndPower) {
  std::mt19937 random(1);
  for (const DType dtype : kFloatTypes) {
    for (const std::size_t count : {0, 1, 17, 1024, 2051}) {
      Elements elements(dtype, count);
      for (std::size_t i = 0; i < count; ++i)
        elements.set(
            i,
            oracle::round_to(dtype, std::uniform_real_distribution<float>(-1.5, 1)(random)).code);
      for (const double power : {1.0, 2.0, 3.5, double{INFINITY}}) {
        double expected = 0;
        for (std::size_t i = 0; i < count; ++i) {
          const double size = std::abs(oracle::value_of(dtype, elements[i])) * 0x1p70;
          expected =
              std::isinf(power) ? std::max(expected, size) : expected + std::pow(size, power);
        }
        double total = 0;
        const double unit = 1;
        detail::host_kernels().measure(
            {{elements.buffer().data, dtype, 0x1p70F}, count, power, &unit, &total}, {});
        EXPECT_NEAR(total, expected, expected * 1e-13)
            << to_string(dtype) << " " << count << " " << power;
      }
    }
  }
}

TEST_P(Sizes, AreRecordedByACastThatSaturates) {
  std::vector<float> values(1030, 0.3F);
  values[1] = 1000;
  values[1029] = -3e38F;
  Elements codes(DType::e5m2, values.size());
  float amax = 0;
  detail::StatusData status;
  const auto cast = [&] {
    detail::host_kernels().saturate(
        {{values.data()}, 100, DType::e5m2, codes.buffer().data, values.size(), &amax, &status},
        {});
  };
  cast();
  EXPECT_EQ(oracle::value_of(DType::e5m2, codes[0]), 32);
  EXPECT_EQ(oracle::value_of(DType::e5m2, codes[1]), 57344);
  EXPECT_EQ(oracle::value_of(DType::e5m2, codes[1029]), -57344);
  EXPECT_EQ(amax, 3e38F);
  EXPECT_EQ(status.found_inf, 0);

  values[2] = -INFINITY;
  cast();
  EXPECT_EQ(oracle::value_of(DType::e5m2, codes[2]), -INFINITY);
  EXPECT_EQ(amax, INFINITY);
  EXPECT_EQ(status.found_inf, 1);
}

TEST(Extents, ClashExactlyWhenSomePairDoes) {
  struct Entry {
    std::size_t begin, count, item;
    bool written;
  };
  std::mt19937 random(2);
  std::array<char, 64> memory{};
  for (int trial = 0; trial < 50000; ++trial) {
    std::vector<Entry> entries(2 + random() % 5);
    detail::Extents extents;
    for (Entry& entry : entries) {
      entry = {random() % 40, random() % 20, random() % 3, random() % 4 == 0};
      extents.add({&memory[entry.begin], entry.count, DType::uint8}, entry.item, entry.written);
    }
    bool expected = false;
    for (const Entry& a : entries) {
      for (const Entry& b : entries) {
        expected |= a.item != b.item && a.written &&
                    std::max(a.begin, b.begin) < std::min(a.begin + a.count, b.begin + b.count);
      }
    }
    ASSERT_EQ(extents.find_clash().has_value(), expected) << trial;
  }
}

}  // namespace
}  // namespace mpx::test
