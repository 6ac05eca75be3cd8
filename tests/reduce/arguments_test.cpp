#include "support/elements.hpp"
#include "support/expectations.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

std::string refusal(const std::function<void()>& call) {
  return error_of(ErrorCode::invalid_argument, call);
}

TEST(Names, DTypesAreReadUnderEverySpelling) {
  const std::vector<std::pair<DType, std::vector<const char*>>> spellings = {
      {DType::fp32, {"fp32", "float", "float32", "F32"}},
      {DType::fp16, {"fp16", "half", "Float16"}},
      {DType::bf16, {"BF16", "bfloat16"}},
      {DType::e4m3fn,
       {"e4m3fn", "e4m3", "fp8", "f8e4m3", "fp8_e4m3fn", "float8_e4m3fn", "FP8-E4M3"}},
      {DType::e5m2, {"e5m2", "f8e5m2", "float8_e5m2", "F8_E5M2"}},
      {DType::e4m3fnuz, {"e4m3fnuz", "float8_e4m3fnuz"}},
      {DType::e4m3b15, {"e4m3b15", "fp8_e4m3b15"}},
      {DType::hif8, {"hif8", "HiFloat8"}},
      {DType::int32, {"int32", "i32"}},
      {DType::uint8, {"uint8", "u8"}}};
  for (const auto& [dtype, names] : spellings) {
    for (const char* name : names) EXPECT_EQ(parse_dtype(name), dtype) << name;
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): that is what is tested.
    EXPECT_EQ(parse_dtype(to_string(dtype).data()), dtype) << "as a C string";
  }
  EXPECT_EQ(all_dtypes().size(), spellings.size());
}

TEST(Names, AnUnknownNameListsTheKnownOnes) {
  EXPECT_EQ(refusal([] { parse_dtype("fp64"); }),
            "unknown dtype 'fp64'; use one of: fp32, fp16, bf16, e4m3fn, e5m2, e4m3fnuz, e4m3b15, "
            "hif8, int32, uint8");
  for (const char* name : {"", "fp8_bf16", "f8u8", "fp32 float", "e5m2fnuz"}) {
    EXPECT_THAT(refusal([&] { parse_dtype(name); }), HasSubstr("unknown dtype"));
  }
  EXPECT_EQ(refusal([] { parse_op("prod"); }),
            "unknown op 'prod'; use one of: sum, mean, max, min");
  EXPECT_THAT(refusal([] { parse_wire("zip"); }), HasSubstr("exact"));
  EXPECT_THAT(refusal([] { parse_algorithm("ring"); }), HasSubstr("auto, shm, doubling, direct"));
  EXPECT_EQ(parse_op("AVG"), Op::mean);
}

TEST(Names, AValueThatIsNoEnumeratorIsRefused) {
  EXPECT_EQ(refusal([] { size_of(static_cast<DType>(77)); }), "77 is not a valid dtype");
  EXPECT_EQ(refusal([] { to_string(static_cast<Op>(9)); }), "9 is not a valid op");
}

TEST(LocalCalls, RefuseWhatTheyCannotDo) {
  Elements a(DType::fp32, 8);
  Elements integers(DType::int32, 8);
  EXPECT_THAT(refusal([&] { convert(a.part(0, 4), a.part(1, 4)); }), HasSubstr("partly overlap"));
  EXPECT_THAT(refusal([&] { convert(a.part(0, 3), a.part(4, 4)); }), HasSubstr("has 3 elements"));
  EXPECT_THAT(refusal([&] { convert({nullptr, 8}, a.buffer()); }), HasSubstr("input is null"));
  EXPECT_THAT(refusal([&] { convert(integers.buffer(), a.buffer()); }),
              HasSubstr("cannot convert"));
  EXPECT_THAT(refusal([&] {
                convert({a.buffer().data, 1, DType::fp32, Memory::device}, a.part(1, 1));
              }),
              HasSubstr("different kinds of memory"));
  EXPECT_THAT(refusal([&] { reduce_local(BufferList(), a.buffer()); }), HasSubstr("at least one"));
  const auto* inside = static_cast<const float*>(a.part(7, 1).data);
  EXPECT_THAT(refusal([&] { convert(a.buffer().times(inside), a.buffer()); }),
              HasSubstr("multiplier lies in the output"));
  EXPECT_FALSE(convert({}, {}).found_inf());
}

}  // namespace
}  // namespace mpx::test
