// The speed of lossless compression on one core, for messages of the default size. It prints JSON.
#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <vector>

#include "job/median.hpp"
#include "mpx/local.hpp"
#include "reduce/lossless.hpp"

namespace mpx::bench {
namespace {

constexpr std::size_t kMessage = 256 << 10;
// Enough different messages that the branch predictor cannot learn them.
constexpr std::size_t kMessages = 64;

template <class Work>
double gigabytes_per_second(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return kMessage / 1e9 /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// A message is in the cache, as it is when a sum or a copy has just written it. All are made
// first, since some processors stall when wide vectors follow a pause.
template <class Make>
nlohmann::ordered_json measure(const char* name, const Make& make) {
  std::vector<decltype(make())> values(kMessage / sizeof(make()));
  decltype(values) all(kMessages * values.size());
  std::ranges::generate(all, make);
  const std::span raw = std::as_bytes(std::span(values));
  std::vector<std::byte> code(detail::packed_bound(kMessage));
  std::vector<std::byte> back(kMessage);
  std::vector<double> packing;
  std::vector<double> unpacking;
  std::size_t total = 0;
  bool intact = true;
  for (std::size_t message = 0; message < kMessages; ++message) {
    std::copy_n(&all[message * values.size()], values.size(), values.begin());
    std::size_t bytes = 0;
    packing.push_back(
        gigabytes_per_second([&] { bytes = detail::pack_losslessly(raw, code.data()); }));
    unpacking.push_back(gigabytes_per_second([&] {
      intact = detail::unpack_losslessly({code.data(), bytes}, back) && intact;
    }));
    intact = intact && std::ranges::equal(raw, back);
    total += bytes;
  }
  return {{"data", name},
          {"size", static_cast<double>(total) / (kMessage * kMessages)},
          {"pack_gbps", median(packing)},
          {"unpack_gbps", median(unpacking)},
          {"ok", intact}};
}

}  // namespace
}  // namespace mpx::bench

int main() try {
  using mpx::bench::measure;
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  const auto bf16 = [&] {
    return static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(normal(random)) + 0x8000) >>
                                      16);
  };
  const auto wide = [&] { return std::bit_cast<float>(std::uint32_t{bf16()} << 16); };
  const nlohmann::ordered_json results = {
      measure("Gaussian bf16", bf16),
      measure("fp32 sums of 4 of those", [&] { return (wide() + wide()) + (wide() + wide()); }),
      measure("Gaussian fp32", [&] { return normal(random); }),
      measure("Random bits", [&] { return static_cast<std::uint32_t>(random()); })};
  std::cout << nlohmann::ordered_json{{"simd", mpx::simd_target()}, {"results", results}}.dump(1)
            << "\n";
  return std::ranges::all_of(results, [](const auto& row) { return static_cast<bool>(row["ok"]); })
             ? 0
             : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
