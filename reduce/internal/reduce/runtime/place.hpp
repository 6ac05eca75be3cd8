// Where buffers are, and the kernels that serve them outside any communicator.
#pragma once

#include <optional>
#include <string_view>

#include "mpx/result.hpp"
#include "reduce/device_kernels.hpp"

namespace mpx::detail {

// A GPU's kernels belong to the calling thread, so each user must flush them before it returns.
// The device needs an explicit index.
Kernels& kernels_on(const Device& device);
DeviceKernels& device_kernels_on(int device);

// The one device that all of a call's buffers are on.
class Place {
 public:
  explicit Place(Stream stream) : stream_(stream) {}
  // With the device settled beforehand.
  Place(Stream stream, const Device& device) : stream_(stream), device_(device) {}

  // Takes a checked buffer and its multiplier. Throws an Error if they are not where they say, or
  // not with the others. An empty buffer is anywhere.
  void add(const ConstBuffer& buffer, std::string_view role) {
    if (buffer.count == 0) return;
    if (buffer.memory == Memory::host && device_ == Device::cpu()) return;
    settle(buffer, role);
  }

  [[nodiscard]] Device device() const { return device_.value_or(Device::cpu()); }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] Kernels& kernels() const { return kernels_on(device()); }

  // Whether a graph is capturing the stream. Throws an Error if the stream is another device's.
  [[nodiscard]] bool is_captured() const;
  // For work whose outcome the host needs. Throws an Error if the stream is being captured.
  void reject_capture() const;

 private:
  void settle(const ConstBuffer& buffer, std::string_view role);

  Stream stream_;
  std::optional<Device> device_;
};

// The status of one call outside any communicator, on the way to its Result.
class LocalCall {
 public:
  // The flag is added to `total` too, unless that is null. Throws an Error if it or the stream does
  // not suit the place.
  explicit LocalCall(const Place& place, const Status* total = nullptr);
  LocalCall(const LocalCall&) = delete;
  LocalCall& operator=(const LocalCall&) = delete;

  [[nodiscard]] Kernels& kernels() const { return kernels_; }
  [[nodiscard]] StatusData* status() const { return status_; }

  // One of these ends the call. The second waits.
  Result finish();
  StatusData read();

 private:
  Stream stream_;
  const Status* total_;
  Kernels& kernels_;
  StatusData on_host_;
  StatusData* status_ = &on_host_;
  std::shared_ptr<DeviceStatus> on_device_;
  bool captured_ = false;
};

// Queues the conversion of a checked pair, as convert() describes it.
void convert_pair(const LocalCall& call, const ConstBuffer& input, const Buffer& output,
                  Stream stream);

}  // namespace mpx::detail
