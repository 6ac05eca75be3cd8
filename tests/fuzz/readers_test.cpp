#include "fuzz/readers.hpp"

#include <gtest/gtest.h>

namespace mpx::test {
namespace {

TEST(Readers, SurviveMutatedInputs) {
  int loaded = 0;
  int tried = 0;
  for (const std::string& seed : fuzz_seeds()) {
    ASSERT_TRUE(feed_readers(seed));
    for (int round = 0; round < 1000; ++round) {
      const std::string once = mutated(seed, ++tried);
      const std::string input = round % 4 == 0 ? mutated(once, ~tried) : once;
      ASSERT_NO_THROW(loaded += feed_readers(input) ? 1 : 0) << input;
    }
  }
  EXPECT_GT(loaded, tried / 50) << "the inputs must get past the checksums";
  EXPECT_LT(loaded, tried / 2);
}

}  // namespace
}  // namespace mpx::test
