#include <thread>

#include "support/elements.hpp"
#include "support/expectations.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

std::string summary(const PrecisionPolicy& policy) {
  std::string text = policy.name;
  for (const DType dtype : {policy.parameter, policy.compute, policy.gradient, policy.accum})
    text.append(" ").append(to_string(dtype));
  return text.append(" ").append(to_string(policy.scaler_mode));
}

TEST(Policy, OneNameSetsEveryTypeAndTheScalersMode) {
  EXPECT_EQ(summary(parse_policy("fp32")), "fp32 fp32 fp32 fp32 fp32 off");
  EXPECT_EQ(summary(parse_policy("fp16")), "fp16 fp16 fp16 fp16 fp32 dynamic");
  EXPECT_EQ(summary(parse_policy("BF16")), "bf16 bf16 bf16 bf16 fp32 off");
  EXPECT_EQ(summary(parse_policy("mixed-fp16")), "mixed_fp16 fp32 fp16 fp16 fp32 dynamic");
  EXPECT_EQ(summary(parse_policy("mixed_bf16")), "mixed_bf16 fp32 bf16 bf16 fp32 off");
  EXPECT_EQ(summary(parse_policy("fp8")), "fp8 bf16 e4m3fn e5m2 fp32 off");
  EXPECT_EQ(summary({}), summary(parse_policy("mixed_bf16")));
  EXPECT_EQ(parse_policy("O0").name, "fp32");
  EXPECT_EQ(parse_policy("O1").name, "mixed_fp16");
  EXPECT_EQ(parse_policy("O2").name, "fp16");
  EXPECT_EQ(parse_policy("o3").name, "fp16");
  EXPECT_THAT(error_of(ErrorCode::invalid_argument, [] { parse_policy("O4"); }),
              HasSubstr("mixed_bf16"));
}

TEST(Policy, RunsProductsInTheComputeTypeUnlessOverridden) {
  PrecisionPolicy policy = parse_policy("mixed_fp16");
  for (const char* name : {"matmul", "Linear", "convolution", "conv2d"})
    EXPECT_EQ(policy.dtype_for(name), DType::fp16) << name;
  for (const char* name : {"softmax", "layer_norm", "cross_entropy", "", "novel"})
    EXPECT_EQ(policy.dtype_for(name), DType::fp32) << name;
  policy.overrides = {{"LayerNorm", DType::bf16}, {"convolution", DType::fp32}};
  EXPECT_EQ(policy.dtype_for("layer_norm"), DType::bf16);
  EXPECT_EQ(policy.dtype_for("conv2d"), DType::fp32);
  EXPECT_EQ(policy.dtype_for("matmul"), DType::fp16);
}

TEST(Policy, IsCurrentForAScopeOnItsThread) {
  {
    const PolicyScope outer(parse_policy("fp16"));
    {
      const PolicyScope inner(parse_policy("fp8"));
      EXPECT_EQ(current_policy().name, "fp8");
      std::jthread([] { EXPECT_EQ(current_policy().name, "mixed_bf16"); }).join();
    }
    EXPECT_EQ(current_policy().name, "fp16");
  }
  EXPECT_EQ(current_policy().name, "mixed_bf16");
}

TEST(Policy, CastsAWholeListOrNoneOfIt) {
  const PrecisionPolicy policy = parse_policy("fp16");
  Elements values = floats({1.5F, 1e5F});
  const std::array inputs = {values.part(0, 1), values.part(1, 1)};
  Elements halves(DType::fp16, 2);
  Elements wrong(DType::bf16, 1);
  EXPECT_THAT(
      error_of(ErrorCode::invalid_argument,
               [&] {
                 policy.cast("linear", inputs, std::array{halves.part(0, 1), wrong.buffer()});
               }),
      HasSubstr("output 1 is bf16, but policy fp16 runs linear in fp16"));
  EXPECT_EQ(halves[0], 0);
  EXPECT_TRUE(
      policy.cast("linear", inputs, std::array{halves.part(0, 1), halves.part(1, 1)}).found_inf());
  Status status;
  for (const Buffer& input : {inputs[1], inputs[0]}) {
    policy.cast("linear", std::array{input}, std::array{halves.part(0, 1)}, {.status = &status});
    EXPECT_TRUE(status.found_inf());
  }
  EXPECT_EQ(halves[0], 0x3E00);
  EXPECT_EQ(halves[1], 0x7C00);
}

TEST(Policy, IsRecommendedByComputeCapability) {
  EXPECT_EQ(recommended_policy(0, 0).name, "fp32");
  EXPECT_EQ(recommended_policy(6, 1).name, "fp32");
  EXPECT_EQ(recommended_policy(7, 0).name, "mixed_fp16");
  EXPECT_EQ(recommended_policy(8, 0).name, "mixed_bf16");
  EXPECT_EQ(recommended_policy(8, 6).name, "mixed_bf16");
  EXPECT_EQ(recommended_policy(8, 9).name, "fp8");
  EXPECT_EQ(recommended_policy(10, 0).name, "fp8");
}

}  // namespace
}  // namespace mpx::test
