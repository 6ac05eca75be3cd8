#include "reduce/runtime/place.hpp"

#include <map>

#include "reduce/arguments.hpp"
#include "reduce/runtime/device_status.hpp"
#include "reduce/runtime/pending.hpp"

namespace mpx::detail {

DeviceKernels& device_kernels_on(int device) {
  thread_local std::map<int, std::unique_ptr<DeviceKernels>> all;
  std::unique_ptr<DeviceKernels>& kernels = all[device];
  if (!kernels) kernels = make_device_kernels(device);
  return *kernels;
}

Kernels& kernels_on(const Device& device) {
  return device.memory() == Memory::host ? host_kernels() : device_kernels_on(device.index);
}

void Place::settle(const ConstBuffer& buffer, std::string_view role) {
  const auto join = [&](const void* data, std::string_view name) {
    Device own = Device::cpu();
    if (buffer.memory == Memory::device) {
      const bool known = device_ && device_->memory() == Memory::device;
      own = Device::cuda(
          device_holding(data, name, stream_, known ? device_->index : current_device()));
    }
    if (device_.value_or(own) != own) {
      reject(std::string(name) + " is on " + to_string(own) + ", but the call runs on " +
             to_string(*device_));
    }
    device_ = own;
  };
  join(buffer.data, role);
  if (buffer.multiplier.pointer() != nullptr) join(buffer.multiplier.pointer(), "the multiplier");
}

bool Place::is_captured() const {
  if (device().memory() == Memory::host) return false;
  DeviceKernels& kernels = device_kernels_on(device().index);
  kernels.check_stream(stream_);
  return kernels.capturing(stream_);
}

void Place::reject_capture() const {
  if (!is_captured()) return;
  reject("a graph cannot capture this call, since it depends on what the host computes each step");
}

LocalCall::LocalCall(const Place& place, const Status* total)
    : stream_(place.stream()), total_(total), kernels_(place.kernels()) {
  if (place.device().memory() == Memory::host) return;
  auto& kernels = static_cast<DeviceKernels&>(kernels_);
  kernels.check_stream(stream_);
  if (total_ != nullptr) StatusAccess::check(*total_, kernels, stream_);
  captured_ = kernels.capturing(stream_);
  // A captured call has no status of its own, and writes straight to the total.
  on_device_ = !captured_          ? DeviceStatus::take(kernels, stream_)
               : total_ != nullptr ? StatusAccess::on_device(*total_)
                                   : DeviceStatus::unreadable(kernels);
  status_ = on_device_->enter(kernels, stream_);
  if (!captured_) kernels.zero(status_, sizeof(StatusData), stream_);
}

Result LocalCall::finish() {
  if (!on_device_) {
    if (total_ != nullptr) StatusAccess::add(*total_, on_host_);
    return Result(on_host_.found_inf != 0);
  }
  auto& kernels = static_cast<DeviceKernels&>(kernels_);
  if (total_ != nullptr && !captured_) StatusAccess::add(*total_, kernels, status_, stream_);
  on_device_->leave(kernels, stream_);
  return ResultAccess::of(captured_ ? DeviceStatus::unreadable(kernels) : std::move(on_device_));
}

StatusData LocalCall::read() {
  if (!on_device_) return on_host_;
  on_device_->leave(static_cast<DeviceKernels&>(kernels_), stream_);
  return on_device_->read();
}

void convert_pair(const LocalCall& call, const ConstBuffer& input, const Buffer& output,
                  Stream stream) {
  call.kernels().convert({.source = source_of(input),
                          .out = output.dtype,
                          .sinks = {output.data},
                          .count = output.count,
                          .check_inf = true,
                          .status = call.status()},
                         stream);
}

}  // namespace mpx::detail
