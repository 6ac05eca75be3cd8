#include "mpx/device.hpp"

#include <array>
#include <atomic>
#include <charconv>

#include "reduce/arguments.hpp"
#include "reduce/device_kernels.hpp"
#include "reduce/names.hpp"

namespace mpx {
namespace {

constexpr std::array<detail::Names, 2> kTypes = {{{"cpu", "host"}, {"cuda", "gpu"}}};

std::atomic<void (*)()> memory_release = nullptr;

}  // namespace

void set_device_oom_handler(void (*release)()) { memory_release = release; }

bool detail::release_device_memory() {
  const auto release = memory_release.load();
  if (release != nullptr) release();
  return release != nullptr;
}

std::string to_string(const Device& device) {
  std::string text(detail::canonical_name(kTypes, "device", static_cast<std::size_t>(device.type)));
  if (device.index != Device::kAutomatic) text.append(":").append(std::to_string(device.index));
  return text;
}

Device parse_device(std::string_view name) {
  const std::size_t colon = name.find(':');
  Device device{
      static_cast<DeviceType>(detail::parse_name(kTypes, "device", name.substr(0, colon)))};
  if (colon == std::string_view::npos) return device;
  const char* const end = name.data() + name.size();
  const auto [rest, error] = std::from_chars(name.data() + colon + 1, end, device.index);
  if (error != std::errc() || rest != end || device.index < 0 || device.type == DeviceType::cpu)
    detail::reject("'" + std::string(name) + "' is not a device, such as cpu, cuda or cuda:1");
  return device;
}

}  // namespace mpx
