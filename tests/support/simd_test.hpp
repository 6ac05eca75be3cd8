#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstdint>
#include <string>
#include <vector>

#include "mpx/local.hpp"

namespace mpx::test {

// A test that is repeated on each compiled SIMD target. One that this processor lacks is skipped.
class SimdTest : public testing::TestWithParam<std::int64_t> {
 public:
  static std::vector<std::int64_t> targets() {
    std::vector<std::int64_t> all;
    for (std::int64_t rest = HWY_TARGETS; rest != 0; rest &= rest - 1) all.push_back(rest & -rest);
    return all;
  }
  static std::string name(const testing::TestParamInfo<std::int64_t>& info) {
    return hwy::TargetName(info.param);
  }

 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0) GTEST_SKIP() << "this processor lacks it";
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_EQ(simd_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

}  // namespace mpx::test
