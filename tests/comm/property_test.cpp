// Every algorithm gives the oracle's bits, and so each other's, on seeded random problems.
#include "oracle/suite.hpp"
#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

std::vector<int> rank_counts() {
  // Beyond 8, a device has another kernel.
  if (on_device()) return {1, 2, 3, 4, 5, 8, 11};
  return {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 64};
}

class Property : public testing::TestWithParam<std::tuple<Mode, int>> {};
INSTANTIATE_TEST_SUITE_P(By, Property,
                         testing::Combine(testing::ValuesIn(all_modes()),
                                          testing::ValuesIn(rank_counts())),
                         [](const auto& instance) {
                           return std::get<0>(instance.param).name +
                                  ("_" + std::to_string(std::get<1>(instance.param)));
                         });

TEST_P(Property, RandomProblemsGetTheContractsBits) {
  const Mode mode = std::get<0>(GetParam());
  const int ranks = std::get<1>(GetParam());

  std::vector<oracle::Problem> problems;
  for (int i = 0; i < (ranks <= 9 ? 12 : 4); ++i) {
    const std::uint64_t random = oracle::mix(ranks, i);
    const DType dtype = all_dtypes()[random % 10];
    const bool narrow = is_float(dtype) && i >= 4;
    const oracle::Case subject{oracle::all_collectives()[i % 4], dtype,
                               narrow ? kFloatTypes[random / 10 % 8] : DType::fp32};
    std::ranges::copy(
        oracle::suite(subject, ranks, random, std::size_t{4096} * std::min(ranks, 32)),
        std::back_inserter(problems));
  }
  expect_all_right(World{ranks, mode, tiny_chunks()}, problems);
}

}  // namespace
}  // namespace mpx::test
