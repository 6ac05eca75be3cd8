// Runs the suites on device memory. Ranks use NCCL where each has a GPU, and otherwise copy from
// each other. MPX_TEST_TRANSPORT forces `copy`, or `nccl`, which needs settings that let ranks
// share a GPU.
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "device/peer_copy.hpp"
#include "mpx/error.hpp"
#include "support/target.hpp"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  try {
    const int gpus = mpx::cuda_device_count();
    if (argc == 2 && std::string_view(argv[1]) == "--count_gpus")
      return std::cout << gpus << '\n' ? 0 : 1;
  } catch (const mpx::Error& error) {
    std::cout << "skipped: " << error.what() << '\n';
    return kSkipped;
  }
  mpx::test::target().memory = mpx::Memory::device;
  const char* const variable = std::getenv("MPX_TEST_TRANSPORT");
  const std::string forced = variable != nullptr ? variable : "";
  mpx::test::target().transport_without_nccl = mpx::test::peer_copy_transport;
  if (forced == "copy") mpx::test::target().nccl = mpx::test::Target::never;
  if (forced == "nccl") mpx::test::target().nccl = mpx::test::Target::always;
  testing::InitGoogleTest(&argc, argv);
  // These are in the shared files, but have nothing to do with a device.
  std::string filter = GTEST_FLAG_GET(filter);
  filter += filter.find('-') == std::string::npos ? '-' : ':';
  GTEST_FLAG_SET(filter, filter + "SharedMemory.*:Sharding.*:Safetensors.*:On/BitsOnEachTarget.*");
  return RUN_ALL_TESTS();
}
