#include "sim/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "sim/fault.hpp"
#include "sim/threads.hpp"

namespace mpx::sim {
namespace {

constexpr std::size_t kPage = 4096;
constexpr std::size_t kRange = std::size_t{2} << 20;  // A driver reserves addresses in these.
constexpr std::size_t kMostRubbish = std::size_t{64} << 10;

std::byte* reserve(std::size_t bytes, int access) {
  void* start =
      mmap(nullptr, bytes + kRange, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fault("cannot reserve its addresses");
  return static_cast<std::byte*>(start) + -reinterpret_cast<std::uintptr_t>(start) % kRange;
}

struct Allocation {
  std::size_t bytes;
  std::byte* host = nullptr;  // If it is pinned.
  bool is_file = false;
};
// By offset.
std::map<std::size_t, Allocation>& allocations() {
  static auto* const all = new std::map<std::size_t, Allocation>;
  return *all;
}

std::set<std::pair<int, int>>& accesses() {
  static auto* const all = new std::set<std::pair<int, int>>;
  return *all;
}

std::size_t offset_of(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - space.addresses;
}

// Whole pages go back to the system.
void zero(std::size_t offset, std::size_t bytes) {
  const std::size_t head = std::min(bytes, -offset % kPage);
  const std::size_t pages = (bytes - head) / kPage * kPage;
  std::memset(space.bytes + offset, 0, head);
  if (pages != 0) madvise(space.bytes + offset + head, pages, MADV_DONTNEED);
  std::memset(space.bytes + offset + head + pages, 0, bytes - head - pages);
}

}  // namespace

AddressSpace space = {reinterpret_cast<std::uintptr_t>(reserve(kAddressSpace, PROT_NONE)),
                      reserve(kAddressSpace, PROT_READ | PROT_WRITE),
                      reinterpret_cast<Granule*>(reserve(kAddressSpace / kGranule * sizeof(Granule),
                                                         PROT_READ | PROT_WRITE)),
                      0};

Place locate(const void* address, std::size_t bytes) {
  const auto refuse = [&](const char* why) {
    fault("an access of " + std::to_string(bytes) + " bytes " + why);
  };
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) refuse("is misaligned");
  int device = 0;
  if (!find_owner(static_cast<const std::byte*>(address) + bytes - 1, device))
    refuse("is outside all device memory");
  if (device < kPinned && device != space.running_on &&
      !accesses().contains({space.running_on, device}))
    refuse("is to another device");
  const std::size_t offset = offset_of(address);
  return {offset, device, (space.granules[offset / kGranule].owner & Granule::kShared) != 0};
}

void mark_shared(std::size_t offset) {
  space.granules[offset / kGranule].owner |= Granule::kShared;
}

std::byte* reach_slowly(const void* address, std::size_t bytes, Access access) {
  const auto [offset, device, shared] = locate(address, bytes);
  if (device == kPinned) {
    const auto& [start, allocation] = *std::prev(allocations().upper_bound(offset));
    return allocation.host + (offset - start);
  }
  if (access == Access::non_coherent_load)
    fault("a peer's data is read through the non-coherent cache");
  if (device == space.running_on && access == Access::load)
    return const_cast<std::byte*>(running_view().for_load(offset));
  if (device == space.running_on || access == Access::load) return space.bytes + offset;
  mark_shared(offset);
  return running_view().for_store(offset, bytes);
}

void* allocate(std::size_t bytes, int device) {
  static std::size_t next = kGranule;
  if (bytes >= kRange) next += -next % kPage;  // So that a file can take its place.
  if (bytes > kAddressSpace - next - 2 * kPage) return nullptr;
  const std::size_t offset = next;
  next += (bytes / kGranule + 2) * kGranule;
  allocations()[offset] = {bytes};
  for (std::size_t at = 0; at < bytes; at += kGranule) {
    space.granules[(offset + at) / kGranule] = {
        static_cast<std::uint16_t>(std::min(kGranule, bytes - at)),
        static_cast<std::uint16_t>(device)};
  }
  std::memset(space.bytes + offset, 0xCB, std::min(bytes, kMostRubbish));
  return reinterpret_cast<void*>(space.addresses + offset);  // NOLINT(performance-no-int-to-ptr)
}

void* pin(void* host, std::size_t bytes) {
  void* const address = allocate(bytes, kPinned);
  allocations().at(offset_of(address)).host = static_cast<std::byte*>(host);
  return address;
}

void release(void* address) {
  const auto found = allocations().extract(offset_of(address));
  if (!found) fault("freeing what is not allocated");
  const std::size_t bytes = found.mapped().bytes;
  std::fill_n(space.granules + found.key() / kGranule, bytes / kGranule + 1, Granule{});
  if (bytes >= kRange) forget_stores(found.key(), bytes);
  if (!found.mapped().is_file) return zero(found.key(), bytes);
  munmap(space.bytes + found.key(), bytes);
}

bool enable_access(int device, int peer) { return accesses().emplace(device, peer).second; }

std::size_t size_of(const void* address) { return allocations().at(offset_of(address)).bytes; }

void back_with_file(void* address, int file) {
  const std::size_t offset = offset_of(address);
  Allocation& allocation = allocations().at(offset);
  if (allocation.bytes % kRange != 0) fault("exported memory shares its range with other data");
  if (mmap(space.bytes + offset, allocation.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
           file, 0) == MAP_FAILED)
    fault("cannot map a file");
  allocation.is_file = true;
  for (std::size_t at = 0; at < allocation.bytes; at += kGranule) mark_shared(offset + at);
}

bool find_owner(const void* address, int& device) {
  const std::size_t offset = offset_of(address);
  if (offset >= kAddressSpace) return false;
  device = space.granules[offset / kGranule].owner & ~Granule::kShared;
  return offset % kGranule < space.granules[offset / kGranule].bytes;
}

std::byte* bytes_of(const void* address, std::size_t bytes) {
  const std::size_t offset = offset_of(address);
  const auto after = allocations().upper_bound(offset);
  if (offset >= kAddressSpace || after == allocations().begin() ||
      offset + bytes > std::prev(after)->first + std::prev(after)->second.bytes)
    fault("a range of " + std::to_string(bytes) + " bytes is not within device memory");
  return space.bytes + offset;
}

void fill(void* address, int value, std::size_t bytes) {
  std::byte* const start = bytes_of(address, bytes);
  if (value == 0) return zero(start - space.bytes, bytes);
  std::memset(start, value, bytes);
}

}  // namespace mpx::sim
