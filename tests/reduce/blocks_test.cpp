#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/simd_test.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using Values = std::vector<float>;

class Blocks : public SimdTest {};
INSTANTIATE_TEST_SUITE_P(On, Blocks, testing::ValuesIn(SimdTest::targets()), SimdTest::name);

const std::vector<BlockFormat> kAmaxFormats = {
    {DType::e4m3fn, BlockScale::amax, 128, 448},  {DType::e5m2, BlockScale::amax, 32, 57344},
    {DType::fp16, BlockScale::amax, 4096, 65504}, {DType::hif8, BlockScale::amax, 128, 15},
    {DType::hif8, BlockScale::amax, 64, 224},     {DType::uint8, BlockScale::amax, 256, 127}};
const std::vector<BlockFormat> kMxFormats = {{DType::e4m3fn, BlockScale::mx},
                                             {DType::e5m2, BlockScale::mx},
                                             {DType::e4m3fn, BlockScale::mx_floor},
                                             {DType::e5m2, BlockScale::mx_floor}};

std::vector<BlockFormat> all_formats() {
  std::vector<BlockFormat> all = kAmaxFormats;
  all.insert(all.end(), kMxFormats.begin(), kMxFormats.end());
  return all;
}

struct Encoded {
  Encoded(const Values& values, const BlockFormat& how)
      : format(how),
        codes(how.dtype, values.size()),
        scales(how.scale == BlockScale::amax ? DType::fp32 : DType::uint8,
               block_count(how, values.size())),
        flagged(quantize({values.data(), values.size()}, how, codes.buffer(), scales.buffer())
                    .found_inf()) {}

  Values decoded() {
    Values values(codes.size());
    dequantize(codes.buffer(), scales.buffer(), format, {values.data(), values.size()});
    return values;
  }

  BlockFormat format;
  Elements codes;
  Elements scales;
  bool flagged;
};

// Each run of 32 has a size of its own, from subnormal to the largest, and a wide spread within.
Values varied(std::size_t count) {
  std::mt19937 random(count);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Values values(count);
  for (std::size_t i = 0, binade = 0; i < count; ++i) {
    if (i % 32 == 0) binade = i % 256 == 0 ? random() % 270 : binade;
    values[i] = std::ldexp(uniform(random), static_cast<int>(binade) - 142 -
                                                static_cast<int>(i % 3 * (random() % 16)));
  }
  return values;
}

float block_amax(const Values& values, std::size_t index, std::size_t block) {
  float amax = 0;
  for (std::size_t i = index / block * block;
       i < std::min(values.size(), (index / block + 1) * block); ++i)
    amax = std::max(amax, std::abs(values[i]));
  return amax;
}

TEST_P(Blocks, FollowTheAmaxFormulaAtEverySizeAndLength) {
  for (const BlockFormat& format : kAmaxFormats) {
    for (const std::size_t count : {0, 1, 33, 130, 1024, 9001}) {
      const Values values = varied(count);
      Encoded encoded(values, format);
      const Values decoded = encoded.decoded();
      EXPECT_FALSE(encoded.flagged);
      float amax = 0;
      for (std::size_t i = 0; i < count; ++i) {
        if (i % format.block_size == 0) amax = block_amax(values, i, format.block_size);
        const float k = amax < 0x1p-64F ? 0x1p64F : amax > 0x1p64F ? 0x1p-64F : 1;
        const float target = format.target;
        const float scaled =
            amax == 0 ? values[i]
                      : std::clamp(values[i] * k * (target / (amax * k)), -target, target);
        const bool whole = format.dtype == DType::uint8;
        const oracle::Code code = whole ? static_cast<std::uint8_t>(std::lrint(scaled))
                                        : oracle::round_to(format.dtype, scaled).code;
        const float value = whole ? std::nearbyint(scaled)
                                  : static_cast<float>(oracle::value_of(format.dtype, code));
        ASSERT_EQ(encoded.scales[i / format.block_size], std::bit_cast<oracle::Code>(amax));
        ASSERT_EQ(encoded.codes[i], code) << to_string(format.dtype) << " " << i << " of " << count;
        ASSERT_EQ(decoded[i], std::clamp(value * (amax * k / target) / k, -amax, amax));
      }
    }
  }
}

TEST_P(Blocks, FollowTheMxRules) {
  for (const BlockFormat& format : kMxFormats) {
    const Values values = varied(9001);
    Encoded encoded(values, format);
    const Values decoded = encoded.decoded();
    const double largest = oracle::largest(format.dtype);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double amax = block_amax(values, i, 32);
      const double exponent = format.scale == BlockScale::mx
                                  ? std::ceil(std::log2(amax / largest))
                                  : std::floor(std::log2(amax)) - std::floor(std::log2(largest));
      const double scale = std::exp2(std::max(exponent, -127.0));
      const oracle::Code code =
          oracle::round_to(format.dtype,
                           static_cast<float>(std::clamp(values[i] / scale, -largest, largest)))
              .code;
      ASSERT_EQ(encoded.scales[i / 32], std::log2(scale) + 127);
      ASSERT_EQ(encoded.codes[i], code);
      ASSERT_EQ(decoded[i], static_cast<float>(std::clamp<double>(
                                oracle::value_of(format.dtype, code) * scale, -FLT_MAX, FLT_MAX)));
    }
  }
}

TEST_P(Blocks, HaveThePublishedMxScales) {
  const Values amaxes = {1, 1.75F, 1.8F, 448, 449, 512, 0};
  const std::vector<oracle::Code> up = {119, 119, 120, 127, 128, 128, 0};
  const std::vector<oracle::Code> floor = {119, 119, 119, 127, 127, 128, 0};
  for (std::size_t i = 0; i < amaxes.size(); ++i) {
    EXPECT_EQ(Encoded({amaxes[i]}, kMxFormats[0]).scales[0], up[i]);
    EXPECT_EQ(Encoded({amaxes[i]}, kMxFormats[2]).scales[0], floor[i]);
  }
}

TEST_P(Blocks, KeepZerosAndTheRelativePrecisionOfTinyAndHugeValues) {
  for (const BlockFormat& format : all_formats()) {
    EXPECT_THAT(Encoded(Values(200), format).decoded(), Each(0.0F));
    for (const float size : {1e-37F, 1e37F, FLT_MAX}) {
      const Values decoded = Encoded({size, -0.6F * size}, format).decoded();
      EXPECT_NEAR(decoded[0] / size, 1, 0.126);
      EXPECT_NEAR(decoded[1] / size, -0.6, 0.076);
    }
  }
  EXPECT_EQ(Encoded({1e-42F}, {}).decoded()[0], 1e-42F);
}

TEST_P(Blocks, MapTheAmaxToTheDefaultTarget) {
  EXPECT_EQ(Encoded({-3}, {DType::e4m3fn}).codes[0], 0xFE);
  EXPECT_EQ(Encoded({3}, {DType::hif8}).codes[0], 0x2F);
  EXPECT_EQ(Encoded({-3}, {DType::uint8}).codes[0], 0x81);
}

TEST_P(Blocks, FlagInfAndNanAndSpoilOnlyTheirOwnBlock) {
  for (const BlockFormat& format : all_formats()) {
    for (const float bad : {INFINITY, -INFINITY, NAN}) {
      Values values(4096 + 3, 1);
      values.back() = bad;
      Encoded encoded(values, format);
      const Values decoded = encoded.decoded();
      EXPECT_TRUE(encoded.flagged);
      EXPECT_EQ(encoded.scales[encoded.scales.size() - 1],
                format.scale == BlockScale::amax ? 0x7FC00000 : 0xFF);
      EXPECT_EQ(decoded[4095], 1);
      EXPECT_TRUE(std::isnan(decoded[4096]));
    }
  }
}

TEST_P(Blocks, DecodeForeignCodesWithoutHidingOrMakingInf) {
  std::array<std::uint8_t, 3> codes = {0x7B, 0xFC, 0x7E};  // The largest, -inf and NaN.
  std::uint8_t scale = 254;
  Values values(3);
  EXPECT_TRUE(dequantize({codes.data(), 3, DType::e5m2}, {&scale, 1, DType::uint8}, kMxFormats[1],
                         {values.data(), 3})
                  .found_inf());
  EXPECT_EQ(values[0], FLT_MAX);
  EXPECT_EQ(values[1], -INFINITY);
  EXPECT_TRUE(std::isnan(values[2]));
}

TEST(BlockArguments, AreChecked) {
  Values values(130);
  Elements codes(DType::e4m3fn, 130);
  const auto refusal = [&](const BlockFormat& format, const Buffer& scales) {
    return error_of(ErrorCode::invalid_argument, [&] {
      quantize({values.data(), 130}, format, codes.buffer(), scales);
    });
  };
  Values scales(2);
  EXPECT_THAT(refusal({}, {scales.data(), 1}),
              HasSubstr("the scales must be 2 of fp32, not 1 of fp32"));
  EXPECT_THAT(refusal({}, {values.data(), 2}), HasSubstr("must not overlap"));
  EXPECT_THAT(refusal({.block_size = 100}, {scales.data(), 2}), HasSubstr("power of two"));
  EXPECT_THAT(refusal({.target = 449}, {scales.data(), 2}), HasSubstr("from 1 to 448"));
  EXPECT_THAT(refusal({DType::bf16}, {scales.data(), 2}), HasSubstr("not bf16"));
  EXPECT_THAT(refusal({DType::hif8, BlockScale::mx}, {scales.data(), 2}), HasSubstr("MX codes"));
}

}  // namespace
}  // namespace mpx::test
