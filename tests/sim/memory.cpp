#include "sim/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "sim/fault.hpp"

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

// From offset to size.
std::map<std::size_t, std::size_t>& allocations() {
  static auto* const all = new std::map<std::size_t, std::size_t>;
  return *all;
}

// Pinned memory is known by the address of its bytes.
std::size_t offset_of(const void* address) {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  return std::min(value - space.addresses, value - reinterpret_cast<std::uintptr_t>(space.bytes));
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

std::byte* reach_or_fault(const void* address, std::size_t bytes) {
  const std::string access = "an access of " + std::to_string(bytes) + " bytes ";
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) fault(access + "is misaligned");
  int device = 0;
  if (!find_owner(address, device) ||
      !find_owner(static_cast<const std::byte*>(address) + bytes - 1, device))
    fault(access + "is outside all device memory");
  if (device != kPinned) fault(access + "is to another device");
  return space.bytes + offset_of(address);
}

void* allocate(std::size_t bytes, int device) {
  static std::size_t next = kGranule;
  if (bytes > kAddressSpace - next - 2 * kGranule) return nullptr;
  const std::size_t offset = next;
  next += (bytes / kGranule + 2) * kGranule;
  allocations()[offset] = bytes;
  for (std::size_t at = 0; at < bytes; at += kGranule) {
    space.granules[(offset + at) / kGranule] = {
        static_cast<std::uint16_t>(std::min(kGranule, bytes - at)),
        static_cast<std::int16_t>(device)};
  }
  std::memset(space.bytes + offset, 0xCB, std::min(bytes, kMostRubbish));
  if (device == kPinned) return space.bytes + offset;
  return reinterpret_cast<void*>(space.addresses + offset);  // NOLINT(performance-no-int-to-ptr)
}

void release(void* address) {
  const auto found = allocations().extract(offset_of(address));
  if (!found) fault("freeing what is not allocated");
  std::fill_n(space.granules + found.key() / kGranule, found.mapped() / kGranule + 1, Granule{});
  zero(found.key(), found.mapped());
}

bool find_owner(const void* address, int& device) {
  const std::size_t offset = offset_of(address);
  if (offset >= kAddressSpace) return false;
  device = space.granules[offset / kGranule].device;
  return offset % kGranule < space.granules[offset / kGranule].bytes;
}

std::byte* bytes_of(const void* address, std::size_t bytes) {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) - space.addresses;
  const auto after = allocations().upper_bound(offset);
  if (offset >= kAddressSpace || after == allocations().begin() ||
      offset + bytes > std::prev(after)->first + std::prev(after)->second)
    fault("a range of " + std::to_string(bytes) + " bytes is not within device memory");
  return space.bytes + offset;
}

void fill(void* address, int value, std::size_t bytes) {
  std::byte* const start = bytes_of(address, bytes);
  if (value == 0) return zero(start - space.bytes, bytes);
  std::memset(start, value, bytes);
}

}  // namespace mpx::sim
