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
  /// As for `cudaSetDevice`. With kAutomatic, a rank that sees one GPU takes it. Otherwise the
  /// first of these that gives each rank on the host its own GPU is used: the thread's current
  /// device, the launcher's local rank, and the rank's index on its host.
  int index = kAutomatic;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int number = kAutomatic) { return {DeviceType::cuda, number}; }

  /// The kind of memory that it computes on.
  [[nodiscard]] constexpr Memory memory() const {
    return type == DeviceType::cpu ? Memory::host : Memory::device;
  }
  constexpr bool operator==(const Device&) const = default;
};

/// `cpu`, `cuda`, or with an index, as in `cuda:1`.
MPX_EXPORT std::string to_string(const Device& device);
/// Parses those names, and also `host` and `gpu`. For any other it throws an Error.
MPX_EXPORT Device parse_device(std::string_view name);

/// How many GPUs this process can use. If there is none, it throws an Error with the code `device`
/// that names the cause.
MPX_EXPORT int cuda_device_count();

/// When a GPU allocation runs out of memory, mpx calls `release` and retries once. Use it to empty
/// a caching allocator, such as PyTorch's. The process has one such callback, and null removes it.
/// It must not throw.
MPX_EXPORT void set_device_oom_handler(void (*release)());

}  // namespace mpx
