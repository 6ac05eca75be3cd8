// Device memory. Its addresses are mapped without access, so the host cannot touch them, and nor
// can a kernel but through CUDA's load and store functions. The bytes lie at the same offset of a
// second mapping. No address is used twice, and fresh memory holds rubbish.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mpx::sim {

inline constexpr std::size_t kAddressSpace = std::size_t{1} << 38;
inline constexpr std::size_t kGranule = 256;
inline constexpr int kPinned = -1;  // In place of a device: host memory that all can reach.

struct Granule {
  std::uint16_t bytes;  // How many are allocated.
  std::int16_t device;
};

struct AddressSpace {
  std::uintptr_t addresses;
  std::byte* bytes;
  Granule* granules;
  int running_on;  // The device of the kernel that runs.
};
extern AddressSpace space;

std::byte* reach_or_fault(const void* address, std::size_t bytes);

// For one access of a kernel, which must be aligned to its size.
inline std::byte* reach(const void* address, std::size_t bytes) {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) - space.addresses;
  if (offset < kAddressSpace && offset % bytes == 0) {
    const Granule granule = space.granules[offset / kGranule];
    if (offset % kGranule + bytes <= granule.bytes && granule.device == space.running_on)
      return space.bytes + offset;
  }
  return reach_or_fault(address, bytes);
}

// The caller of these holds the machine's lock.

void* allocate(std::size_t bytes, int device);
void release(void* address);
// Whether `address` is allocated, and if so where.
bool find_owner(const void* address, int& device);
// The bytes of a range, which must lie in one allocation on a device.
std::byte* bytes_of(const void* address, std::size_t bytes);
void fill(void* address, int value, std::size_t bytes);

}  // namespace mpx::sim
