// Device memory. Its addresses are mapped without access, so the host cannot touch them, and nor
// can a kernel but through CUDA's load and store functions. The bytes lie at the same offset of a
// second mapping. No address is used twice, and fresh memory holds rubbish.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mpx::sim {

inline constexpr std::size_t kAddressSpace = std::size_t{1} << 38;
inline constexpr std::size_t kGranule = 256;
// In place of a device:
inline constexpr int kPinned = 1000;    // Host memory that all can reach.
inline constexpr int kImported = 1001;  // Memory of another process's device.

struct Granule {
  std::uint16_t bytes;  // How many are allocated.
  std::uint16_t owner;  // A device, and kShared once a peer may have stored to it.

  static constexpr std::uint16_t kShared = 1 << 15;
};

struct AddressSpace {
  std::uintptr_t addresses;
  std::byte* bytes;
  Granule* granules;
  int running_on;  // The device of the kernel that runs.
};
extern AddressSpace space;

struct Place {
  std::size_t offset;
  int device;
  bool shared;
};
// Faults unless the running kernel may make this access, which must be aligned to its size.
Place locate(const void* address, std::size_t bytes);
void mark_shared(std::size_t offset);

enum class Access : std::uint8_t { load, non_coherent_load, store };
std::byte* reach_slowly(const void* address, std::size_t bytes, Access access);

// The bytes that one access of a kernel gets.
inline std::byte* reach(const void* address, std::size_t bytes, Access access) {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) - space.addresses;
  if (offset < kAddressSpace && offset % bytes == 0) {
    const Granule granule = space.granules[offset / kGranule];
    if (offset % kGranule + bytes <= granule.bytes && granule.owner == space.running_on)
      return space.bytes + offset;
  }
  return reach_slowly(address, bytes, access);
}

// The caller of these holds the machine's lock.

void* allocate(std::size_t bytes, int device);
// Gives host memory an address on the devices.
void* pin(void* host, std::size_t bytes);
void release(void* address);
// Returns false if it has been enabled before.
bool enable_access(int device, int peer);
// Makes the file the bytes of an allocation, which other processes can then map too.
void back_with_file(void* address, int file);
std::size_t size_of(const void* address);
// Before memory is freed. It faults if another process still has it open.
void withdraw_export(void* address);
// Returns whether it was managed memory.
bool free_managed(void* address);
// Whether `address` is allocated, and if so where.
bool find_owner(const void* address, int& device);
// The bytes of a range, which must lie in one allocation on a device.
std::byte* bytes_of(const void* address, std::size_t bytes);
void fill(void* address, int value, std::size_t bytes);

}  // namespace mpx::sim
