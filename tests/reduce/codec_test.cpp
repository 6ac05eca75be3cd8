#include <bit>
#include <cmath>

#include "oracle/contract.hpp"
#include "support/elements.hpp"
#include "support/simd_test.hpp"

namespace mpx::test {
namespace {

using oracle::Code;

class Codec : public SimdTest {};
INSTANTIATE_TEST_SUITE_P(On, Codec, testing::ValuesIn(SimdTest::targets()), SimdTest::name);

std::span<const DType> narrow_types() { return std::span(kFloatTypes).subspan(1); }

Code codes_of(DType dtype) { return 1U << (8 * size_of(dtype)); }

// Every value of a format, every midpoint between neighbours, and the floats on each side of both.
// e4m3b15 rounds twice, so it gets fp16's.
std::vector<float> boundaries(DType dtype) {
  const DType grid = dtype == DType::e4m3b15 ? DType::fp16 : dtype;
  std::vector<double> values;
  for (Code code = 0; code < codes_of(grid) / 2; ++code) {
    if (std::isfinite(oracle::value_of(grid, code))) values.push_back(oracle::value_of(grid, code));
  }
  std::sort(values.begin(), values.end());
  const double top = values.back();
  const double gap = top - values[values.size() - 2];
  for (const double gaps : {1.0, 2.0, 3.0}) values.push_back(top + gaps * gap);

  std::vector<float> points = {INFINITY,
                               NAN,
                               0x1p-149F,
                               0x1p-126F,
                               0x1.FFFFFEp127F,
                               std::bit_cast<float>(0x7F800001),
                               std::bit_cast<float>(0x7FFFFFFF)};
  for (std::size_t i = 0; i + 1 < values.size(); ++i) {
    for (const double point : {values[i], (values[i] + values[i + 1]) / 2}) {
      const float at = point < 0x1p128 ? static_cast<float>(point) : INFINITY;
      points.insert(points.end(), {std::nextafter(at, 0.0F), at, std::nextafter(at, INFINITY)});
    }
  }
  for (std::size_t i = points.size(); i-- > 0;) points.push_back(-points[i]);
  return points;
}

void expect_encoded(DType dtype, const std::vector<float>& values) {
  Elements codes(dtype, values.size());
  const bool flag = convert({values.data(), values.size()}, codes.buffer()).found_inf();
  bool expected_flag = false;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const oracle::Rounded expected = oracle::round_to(dtype, values[i]);
    expected_flag = expected_flag || expected.flagged;
    ASSERT_EQ(codes[i], expected.code) << to_string(dtype) << " of " << std::hexfloat << values[i];
  }
  ASSERT_EQ(flag, expected_flag) << to_string(dtype) << " of " << std::hexfloat << values.back();
}

TEST_P(Codec, ConvertsEveryCodeToEveryOtherFormat) {
  for (const DType from : narrow_types()) {
    Elements codes(from, codes_of(from));
    for (Code code = 0; code < codes.size(); ++code) codes.set(code, code);
    for (const DType to : kFloatTypes) {
      Elements converted(to, codes.size());
      convert(codes.buffer(), converted.buffer());
      for (Code code = 0; code < codes.size(); ++code) {
        ASSERT_EQ(converted[code], oracle::copied(from, to, {code}, true).code)
            << to_string(from) << " code " << code << " to " << to_string(to);
      }
    }
  }
}

TEST_P(Codec, FlagsExactlyTheCodesThatAreNotFinite) {
  for (const DType dtype : narrow_types()) {
    Elements copy(dtype, 67);
    Elements wide(DType::fp32, 67);
    Elements codes(dtype, 67);
    for (Code code = 0; code < codes_of(dtype); ++code) {
      codes.set(code % 67, code);
      const bool expected = !std::isfinite(oracle::value_of(dtype, code));
      ASSERT_EQ(convert(codes.buffer(), copy.buffer()).found_inf(), expected)
          << to_string(dtype) << ' ' << code;
      ASSERT_EQ(convert(codes.buffer(), wide.buffer()).found_inf(), expected)
          << to_string(dtype) << ' ' << code;
      ASSERT_EQ(wide[code % 67], oracle::copied(dtype, DType::fp32, {code}, true).code);
      codes.set(code % 67, 0);
    }
  }
}

TEST_P(Codec, RoundsEveryBoundaryInRangeInTheFusedLoop) {
  for (const DType dtype : narrow_types()) {
    std::vector<float> values = boundaries(dtype);
    std::erase_if(values,
                  [&](float value) { return !(std::fabs(value) < oracle::largest(dtype)); });
    values.resize(values.size() + 64);
    expect_encoded(dtype, values);
  }
}

TEST_P(Codec, AnAccumulatorRoundsEveryBoundaryAsItsCodesDo) {
  for (const DType accum : narrow_types()) {
    for (const bool in_range : {true, false}) {
      std::vector<float> values = boundaries(accum);
      std::erase_if(values, [&](float value) {
        return in_range && !(std::fabs(value) <= oracle::largest(accum));
      });
      Elements sums(DType::fp32, values.size());
      const std::array inputs = {ConstBuffer{values.data(), values.size()}};
      EXPECT_EQ(reduce_local(inputs, sums.buffer(), Op::sum, accum).found_inf(), !in_range);
      for (std::size_t i = 0; i < values.size(); ++i) {
        const Code code = oracle::round_to(accum, values[i]).code;
        ASSERT_EQ(sums[i], oracle::copied(accum, DType::fp32, {code}, true).code)
            << to_string(accum) << " of " << std::hexfloat << values[i];
      }
    }
  }
}

TEST_P(Codec, RoundsEveryBoundaryBesideNaNsInTheGeneralLoop) {
  for (const DType dtype : narrow_types()) {
    std::vector<float> values;
    for (const float value : boundaries(dtype)) values.insert(values.end(), {value, NAN});
    expect_encoded(dtype, values);
  }
}

TEST_P(Codec, FlagsExactlyTheBoundariesThatOverflowInAnyLane) {
  for (const DType dtype : narrow_types()) {
    std::size_t lane = 0;
    for (const float value : boundaries(dtype)) {
      if (std::fabs(value) < oracle::largest(dtype) * 0.9F) continue;
      // Few enough for fp16's grid under e4m3b15, most of which is far out of range.
      if (dtype == DType::e4m3b15 && std::fabs(value) > 2.1F && std::fabs(value) < 65000) continue;
      std::vector<float> values(131);
      values[lane++ % values.size()] = value;
      expect_encoded(dtype, values);
    }
  }
}

TEST_P(Codec, RoundsFloatsFromAllOverTheRange) {
  std::vector<float> values;
  for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32; bits += 20'011) {
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  for (const DType dtype : narrow_types()) expect_encoded(dtype, values);
}

}  // namespace
}  // namespace mpx::test
