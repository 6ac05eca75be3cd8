#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "reduce/arguments.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {

// Values on the host that place() mirrors on a GPU, where kernels may change them.
template <class T>
class Mirrored {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  explicit Mirrored(std::vector<T> values) : host_(std::move(values)) {}

  // These two wait for the kernels that change the values.
  [[nodiscard]] const std::vector<T>& read() const {
    if (stale_) {
      uses_->wait();
      kernels_on(device_).download(host_.data(), memory_.get(), bytes());
      stale_ = captured_;
    }
    return host_;
  }
  template <class Change>
  void edit(const Change& change) {
    static_cast<void>(read());
    change(std::span(host_));
    ++version_;
    if (memory_) kernels_on(device_).upload(memory_.get(), host_.data(), bytes());
  }

  // For what no kernel changes.
  [[nodiscard]] const std::vector<T>& last_known() const { return host_; }
  // It differs after each edit, and after each kernel that was queued to make one.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  // Whether such a kernel was ever queued there.
  [[nodiscard]] bool is_changed_on(const Device& device) const {
    return changed_there_ && device == device_;
  }

  // Their address on `device`, after a copy on first use. Throws an Error if they are on another
  // GPU.
  T* place(const Device& device) {
    if (device.memory() == Memory::host) return const_cast<T*>(read().data());
    if (!memory_) {
      DeviceKernels& kernels = device_kernels_on(device.index);
      std::shared_ptr<std::byte> memory = kernels.allocate(bytes());
      kernels.upload(memory.get(), host_.data(), bytes());
      uses_ = kernels.make_sequence();
      memory_ = std::move(memory);
      device_ = device;
    }
    if (device != device_)
      reject("it is on " + to_string(device_) + " already, and not on " + to_string(device));
    return reinterpret_cast<T*>(memory_.get());
  }

  // A kernel on the placed values lies between these two.
  T* enter(Stream stream) {
    uses_->enter(stream);
    return reinterpret_cast<T*>(memory_.get());
  }
  void leave(Stream stream, bool changed) {
    uses_->leave(stream);
    if (!changed) return;
    ++version_;
    stale_ = changed_there_ = true;
    captured_ = captured_ || device_kernels_on(device_.index).capturing(stream);
  }

 private:
  [[nodiscard]] std::size_t bytes() const { return host_.size() * sizeof(T); }

  mutable std::vector<T> host_;
  mutable bool stale_ = false;
  bool captured_ = false;  // A graph may change them at any time.
  bool changed_there_ = false;
  std::uint64_t version_ = 0;
  Device device_;
  std::shared_ptr<std::byte> memory_;
  std::unique_ptr<Sequence> uses_;
};

}  // namespace mpx::detail
