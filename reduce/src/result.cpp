#include "mpx/result.hpp"

#include "reduce/arguments.hpp"
#include "reduce/device_status.hpp"
#include "reduce/place.hpp"

namespace mpx {
namespace {

using detail::DeviceKernels;
using detail::DeviceStatus;
using detail::StatusData;

void zero(DeviceStatus& status, DeviceKernels& kernels, Stream stream) {
  kernels.zero(status.enter(kernels, stream), sizeof(StatusData), stream);
  status.leave(kernels, stream);
}

void attach(detail::StatusState& state, DeviceKernels& kernels, Stream stream) {
  state.device = DeviceStatus::take(kernels, stream);
  zero(*state.device, kernels, stream);
}

}  // namespace

bool Result::ready() const { return !queued_ || queued_->ready(); }

void Result::wait() const {
  if (queued_) queued_->read();
}

bool Result::found_inf() const { return queued_ ? queued_->read().found_inf != 0 : found_inf_; }

Status::Status() : state_(std::make_shared<detail::StatusState>()) {}

Status::Status(const Device& device) : Status() {
  if (device.memory() == Memory::host) return;
  if (device.index == Device::kAutomatic)
    detail::refuse("Status: the device needs an index; pass the communicator's device()");
  attach(*state_, detail::device_kernels_on(device.index), {});
}

bool Status::found_inf() const { return detail::StatusAccess::read(*this).found_inf != 0; }

void Status::reset(Stream stream) {
  state_->host = {};
  if (state_->device)
    zero(*state_->device, detail::device_kernels_on(state_->device->device()), stream);
}

namespace detail {

StatusData StatusAccess::read(const Status& status) {
  const StatusState& state = *status.state_;
  StatusData all = state.device ? state.device->read() : StatusData();
  all.add(state.host);
  return all;
}

void StatusAccess::add(const Status& status, const StatusData& found) {
  status.state_->host.add(found);
}

void StatusAccess::check(const Status& status, const DeviceKernels& kernels, Stream stream) {
  const DeviceStatus* const own = status.state_->device.get();
  // Its reset() would have left nothing in the graph.
  if (own == nullptr && kernels.capturing(stream))
    refuse("for graph capture, make the status beforehand as Status(comm.device())");
  if (own != nullptr && own->device() != kernels.device()) {
    refuse("the status is on " + to_string(Device::cuda(own->device())) + ", but the call is on " +
           to_string(Device::cuda(kernels.device())));
  }
}

void StatusAccess::add(const Status& status, DeviceKernels& kernels, const StatusData* found,
                       const std::shared_ptr<Alarm>& alarm, Stream stream) {
  StatusState& state = *status.state_;
  if (!state.device) attach(state, kernels, stream);
  if (alarm) state.device->listen_to(alarm);
  kernels.add(state.device->enter(kernels, stream), found, stream);
  state.device->leave(kernels, stream);
}

}  // namespace detail
}  // namespace mpx
