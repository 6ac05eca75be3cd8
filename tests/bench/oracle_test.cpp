// The oracle judges everything else, so it is held to the formats' published facts.
#include <bit>
#include <cmath>

#include "oracle/suite.hpp"
#include "oracle/tolerance.hpp"
#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

#ifdef MPX_HAS_CUDA_HEADERS
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace mpx::test {
namespace {

using oracle::Code;
using oracle::round_to;
using oracle::Trial;
using oracle::value_of;
using testing::HasSubstr;

void expect_rounds(DType dtype, float value, Code code, bool flagged) {
  EXPECT_EQ(round_to(dtype, value).code, code) << to_string(dtype) << ' ' << value;
  EXPECT_EQ(round_to(dtype, value).flagged, flagged) << to_string(dtype) << ' ' << value;
}

TEST(Oracle, KnowsHiFloat8) {
  const std::vector<std::pair<Code, double>> values = {
      {0x01, 0x1p-22}, {0x07, 0x1p-16}, {0x7E, 0x1p-15}, {0x70, 0x1p-8}, {0x50, 0.0625},
      {0x38, 0.125},   {0x18, 0.5},     {0x08, 1},       {0x0F, 1.875},  {0x10, 2},
      {0x20, 4},       {0x2F, 15},      {0x40, 16},      {0x4F, 224},    {0x60, 256},
      {0x6E, 32768},   {0x88, -1},      {0x6F, INFINITY}};
  for (const auto& [code, value] : values) EXPECT_EQ(value_of(DType::hif8, code), value) << code;
  const std::vector<std::pair<float, Code>> roundings = {
      {1.0625F, 0x09},  {0.1F, 0x52},     {15.5F, 0x40}, {18.0F, 0x41},
      {40959.0F, 0x6E}, {0x1p-23F, 0x01}, {-1e-9F, 0x00}};
  for (const auto& [value, code] : roundings) expect_rounds(DType::hif8, value, code, false);
  expect_rounds(DType::hif8, 40960, 0x6F, true);
  expect_rounds(DType::hif8, NAN, 0x80, true);
}

TEST(Oracle, KnowsTheEdgesOfEachFormat) {
  expect_rounds(DType::fp16, 65519, 0x7BFF, false);
  expect_rounds(DType::fp16, -65520, 0xFC00, true);
  expect_rounds(DType::bf16, -NAN, 0x7FC0, true);
  expect_rounds(DType::e4m3fn, 464, 0x7E, false);
  expect_rounds(DType::e4m3fn, -465, 0xFE, true);
  expect_rounds(DType::e4m3fn, -INFINITY, 0x7F, true);
  expect_rounds(DType::e5m2, 61439, 0x7B, false);
  expect_rounds(DType::e5m2, 61440, 0x7C, true);
  expect_rounds(DType::e5m2, NAN, 0x7E, true);
  expect_rounds(DType::e4m3fnuz, 240, 0x7F, false);
  expect_rounds(DType::e4m3fnuz, 248, 0x7F, true);
  expect_rounds(DType::e4m3fnuz, -0.0F, 0x00, false);
  expect_rounds(DType::e4m3fnuz, INFINITY, 0x80, true);
  expect_rounds(DType::e4m3b15, 1.0625F, 0x79, false);
  expect_rounds(DType::e4m3b15, 1.0624F, 0x79, false);  // fp16 makes it a tie.
  expect_rounds(DType::e4m3b15, -INFINITY, 0xFF, true);
  expect_rounds(DType::e4m3b15, -NAN, 0x7F, true);
  EXPECT_EQ(value_of(DType::e4m3b15, 0x79), 1.125);
  EXPECT_EQ(value_of(DType::e4m3fnuz, 0x01), 0x1p-10);
}

TEST(Oracle, AgreesWithCudasConversionsInRange) {
#ifdef MPX_HAS_CUDA_HEADERS
  // The last step of 2^12 lands on every tie of each format.
  for (const std::uint64_t step : {4099, 4096}) {
    for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32; bits += step) {
      const auto x = std::bit_cast<float>(static_cast<std::uint32_t>(bits));
      const auto expect = [&](DType dtype, Code code, float back) {
        if (!(std::fabs(x) <= oracle::largest(dtype))) return true;
        return round_to(dtype, x).code == code && value_of(dtype, code) == back;
      };
      const __half half(x);
      const __nv_bfloat16 bfloat(x);
      const __nv_fp8_e4m3 e4m3(x);
      const __nv_fp8_e5m2 e5m2(x);
      ASSERT_TRUE(expect(DType::fp16, __half_raw(half).x, half)) << x;
      ASSERT_TRUE(expect(DType::bf16, __nv_bfloat16_raw(bfloat).x, bfloat)) << x;
      ASSERT_TRUE(expect(DType::e4m3fn, e4m3.__x, static_cast<float>(e4m3))) << x;
      ASSERT_TRUE(expect(DType::e5m2, e5m2.__x, static_cast<float>(e5m2))) << x;
    }
  }
#else
  GTEST_SKIP() << "CUDA's headers were not found";
#endif
}

TEST(Oracle, OrderSensitiveDataTellsTheTreeFromASumInRankOrder) {
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    oracle::Data data(
        {.ranks = 4},
        {.count = 1000, .in = dtype, .out = DType::fp32, .pattern = oracle::Pattern::ordered});
    int different = 0;
    for (std::size_t i = 0; i < 1000; ++i) {
      float sum = 0;
      for (const oracle::Term term : data.terms(i))
        sum += static_cast<float>(value_of(dtype, term.code));
      if (std::bit_cast<Code>(sum) != data.expected(i).code) ++different;
    }
    EXPECT_GT(different, 100) << to_string(dtype);
  }
}

TEST(Oracle, EachSuiteHasLargeProblemsThatRaiseTheFlagAndOthersThatDoNot) {
  for (const DType dtype : kFloatTypes) {
    std::array<int, 2> large = {};
    for (const oracle::Problem& problem :
         oracle::suite({oracle::Collective::allreduce, dtype}, 3, 0, 1 << 18)) {
      if (problem.buffers[0].count < 2000) continue;
      ++large.at(Trial(problem, 0).verify(Trial::Scope::all).expects_flag ? 1 : 0);
    }
    EXPECT_GE(large[0], 3) << to_string(dtype);
    EXPECT_GE(large[1], 1) << to_string(dtype);
  }
}

// Runs a right call on one rank, lets `damage` loose on it, and returns the first finding.
std::string finding_after(const std::function<void(Trial&)>& damage) {
  std::string first;
  World{1}.run([&](const Communicator& comm) {
    Trial trial(
        {.buffers = {{.count = 100, .in = DType::uint8, .out = DType::uint8, .period = 31}}}, 0);
    trial.run(comm);
    damage(trial);
    first = trial.verify(Trial::Scope::share).first;
  });
  return first;
}

TEST(Trial, SeesEachKindOfDamage) {
  const auto flip = [](const void* data, int offset) {
    const_cast<char*>(static_cast<const char*>(data))[offset] ^= 2;
  };
  EXPECT_EQ(finding_after([](Trial&) {}), "");
  EXPECT_THAT(finding_after([&](Trial& t) { flip(t.output(0).data, 30); }),
              HasSubstr("index 30: got "));
  EXPECT_THAT(finding_after([&](Trial& t) { flip(t.output(0).data, 99); }),
              HasSubstr("index 99: got "));
  EXPECT_THAT(finding_after([&](Trial& t) { flip(t.output(0).data, 100); }),
              HasSubstr("guard bytes after"));
  EXPECT_THAT(finding_after([&](Trial& t) { flip(t.output(0).data, -1); }),
              HasSubstr("guard bytes before"));
  EXPECT_THAT(finding_after([&](Trial& t) { flip(t.input(0).data, 70); }),
              HasSubstr("input was overwritten"));
  EXPECT_THAT(finding_after([](Trial& t) { t.reset(); }), HasSubstr("index 0: got 90 (0x5A)"));
}

TEST(WireBound, FailsAResultThatIsOffByAFewRoundings) {
  World{2}.run([](const Communicator& comm) {
    for (const auto& [wire, step] : {std::pair{Wire::bf16, 0x1p-7F},
                                     {Wire::fp16, 0x1p-10F},
                                     {Wire::mxfp8, 0.125F},
                                     {Wire::fp8, 0.125F},
                                     {Wire::int8, 1.0F / 127}}) {
      // The inputs are in [-1, 1].
      Trial trial({.ranks = 2, .buffers = {{.count = 1000}}, .wire = wire}, comm.rank());
      trial.run(comm);
      EXPECT_EQ(trial.verify(Trial::Scope::all).mismatches, 0);
      for (int i = 0; i < 1000; ++i) static_cast<float*>(trial.output(0).data)[i] += 4.5F * step;
      EXPECT_EQ(trial.verify(Trial::Scope::all).mismatches, 1000) << to_string(wire);
    }
  });
}

TEST(MscclppTolerance, PassesALastBitAndFailsAFirstOne) {
  World{1}.run([](const Communicator& comm) {
    Trial trial({.buffers = {{.count = 1000, .in = DType::fp16, .out = DType::fp16}}}, 0);
    trial.run(comm);
    auto* codes = static_cast<std::uint16_t*>(trial.output(0).data);
    for (int i = 0; i < 1000; ++i) codes[i] ^= 1;
    EXPECT_EQ(by_mscclpp_tolerance(trial, oracle::Trial::Scope::share).value().mismatches, 0);
    codes[5] ^= 0x4000;
    EXPECT_EQ(by_mscclpp_tolerance(trial, oracle::Trial::Scope::share).value().mismatches, 1);
  });
  EXPECT_EQ(oracle::widest_gap(DType::e4m3fn, 8), 0.5);
}

}  // namespace
}  // namespace mpx::test
