#pragma once

#include <algorithm>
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

  // The address of a tensor's amax in device memory.
  float* place_of(std::string_view name) {
    auto found = indices_.find(name);
    if (found == indices_.end()) {
      if (indices_.size() == blocks_.size() * kInBlock)
        blocks_.push_back(kernels_on(device_).allocate(kInBlock * sizeof(float)));
      found = indices_.emplace(name, indices_.size()).first;
    }
    return reinterpret_cast<float*>(blocks_[found->second / kInBlock].get()) +
           found->second % kInBlock;
  }

  // `cast` is the latest on its stream.
  void note(const Result& cast, Stream stream) { latest_[stream.handle] = cast; }

  // Waits for the casts, and raises the amaxes of `state`, which knows all the names.
  void collect(Fp8State& state) {
    if (latest_.empty()) return;
    for (const auto& [stream, cast] : latest_) cast.wait();
    latest_.clear();
    std::vector<float> amaxes(indices_.size());
    const std::vector<float> zeros(std::min(amaxes.size(), kInBlock));
    for (std::size_t first = 0; first < amaxes.size(); first += kInBlock) {
      const std::size_t bytes = std::min(kInBlock, amaxes.size() - first) * sizeof(float);
      kernels_on(device_).download(&amaxes[first], blocks_[first / kInBlock].get(), bytes);
      kernels_on(device_).upload(blocks_[first / kInBlock].get(), zeros.data(), bytes);
    }
    for (const auto& [name, index] : indices_) {
      // A tensor that was not cast has no amax, and keeps its history.
      Fp8Tensor& tensor = state.tensors.at(name);
      if (tensor.amax) tensor.observe(amaxes[index]);
    }
  }

 private:
  static constexpr std::size_t kInBlock = 4096;

  Device device_;
  std::map<std::string, std::size_t, std::less<>> indices_;
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::map<void*, Result> latest_;
};

}  // namespace mpx::detail
