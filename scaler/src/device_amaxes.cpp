#include "device_amaxes.hpp"

#include <algorithm>

namespace mpx::detail {

float* DeviceAmaxes::place_of(std::string_view name) {
  auto found = indices_.find(name);
  if (found == indices_.end()) {
    if (indices_.size() == blocks_.size() * kInBlock)
      blocks_.push_back(kernels_on(device_).allocate(kInBlock * sizeof(float)));
    found = indices_.emplace(name, indices_.size()).first;
  }
  return reinterpret_cast<float*>(blocks_[found->second / kInBlock].get()) +
         found->second % kInBlock;
}

void DeviceAmaxes::collect(Fp8State& state) {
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

}  // namespace mpx::detail
