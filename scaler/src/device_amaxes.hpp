#pragma once

#include <map>
#include <string>
#include <vector>

#include "reduce/runtime/place.hpp"
#include "scaler/fp8_state.hpp"

namespace mpx::detail {

// The amaxes that casts on one device have found since the last update. They lie together, so that
// the update fetches them at once.
class DeviceAmaxes {
 public:
  explicit DeviceAmaxes(const Device& device) : device_(device) {}

  [[nodiscard]] const Device& device() const { return device_; }

  // In device memory.
  float* place_of(std::string_view name);
  // `cast` is the latest on its stream.
  void note(const Result& cast, Stream stream) { latest_[stream.handle] = cast; }

  // Waits for the casts, and raises the amaxes of `state`, which knows all the names.
  void collect(Fp8State& state);

 private:
  static constexpr std::size_t kInBlock = 4096;

  Device device_;
  std::map<std::string, std::size_t, std::less<>> indices_;
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::map<void*, Result> latest_;
};

}  // namespace mpx::detail
