#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "mpx/buffer.hpp"
#include "mpx/export.hpp"

namespace mpx {

enum class DeviceType : std::uint8_t { cpu = 0, cuda = 1 };

/// What computes on a buffer: the host's processor, or one GPU.
struct Device {
  static constexpr int kAutomatic = -1;

  DeviceType type = DeviceType::cpu;
  /// As for `cudaSetDevice`. With kAutomatic a rank takes the only GPU that it sees. Of several, it
  /// takes its thread's current one, or else that of its launcher's local rank, or else that of its
  /// index on its host: the first rule that gives each rank of the host a GPU of its own.
  int index = kAutomatic;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int number = kAutomatic) { return {DeviceType::cuda, number}; }

  /// The kind of memory that it computes on.
  [[nodiscard]] constexpr Memory memory() const {
    return type == DeviceType::cpu ? Memory::host : Memory::device;
  }
  constexpr bool operator==(const Device&) const = default;
};

/// `cpu`, `cuda` or such as `cuda:1`.
MPX_EXPORT std::string to_string(const Device& device);
/// Reads those, and `host` and `gpu`. Throws an Error that lists the names.
MPX_EXPORT Device parse_device(std::string_view name);

/// How many GPUs this process can use. If it is none, that throws an Error with the code `device`,
/// which names the cause.
MPX_EXPORT int cuda_device_count();

/// If a GPU has no memory for mpx, it calls `release` and tries once more. That is for an allocator
/// that keeps what was freed, as PyTorch's does. There is one for the process, and null removes it.
/// It must not throw.
MPX_EXPORT void set_device_memory_release(void (*release)());

}  // namespace mpx
