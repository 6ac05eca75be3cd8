#include "mpx/result.hpp"

#include "reduce/arguments.hpp"
#include "reduce/runtime/device_status.hpp"
#include "reduce/runtime/pending.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx {
namespace {

using detail::DeviceKernels;
using detail::DeviceStatus;
using detail::StatusData;

void zero(DeviceStatus& status, DeviceKernels& kernels, Stream stream) {
  kernels.zero(status.enter(kernels, stream), sizeof(StatusData), stream);
  status.leave(kernels, stream);
}

}  // namespace

bool Result::ready() const { return pending_ ? pending_->ready() : !queued_ || queued_->ready(); }

void Result::wait() const { static_cast<void>(found_inf()); }

bool Result::found_inf() const {
  if (pending_) return pending_->get();
  return queued_ ? queued_->read().found_inf != 0 : found_inf_;
}

Status::Status() : state_(std::make_shared<detail::StatusState>()) {}

Status::Status(const Device& device) : Status() {
  if (device.memory() == Memory::host) return;
  if (device.index == Device::kAutomatic)
    detail::reject("Status: the device needs an index; pass the communicator's device()");
  detail::StatusAccess::attach(*this, detail::device_kernels_on(device.index), {});
}

bool Status::found_inf() const { return detail::StatusAccess::read(*this).found_inf != 0; }

void Status::reset(Stream stream) {
  state_->host = {};
  state_->pending.clear();
  if (state_->device)
    zero(*state_->device, detail::device_kernels_on(state_->device->device()), stream);
}

namespace detail {

StatusData StatusAccess::read(const Status& status) {
  const StatusState& state = *status.state_;
  StatusData all = state.device ? state.device->read() : StatusData();
  all.add(state.host);
  for (const auto& call : state.pending) call->wait();
  for (const auto& call : state.pending) all.found_inf |= call->get() ? 1 : 0;
  return all;
}

void StatusAccess::add(const Status& status, const StatusData& found) {
  status.state_->host.add(found);
}

void StatusAccess::add(const Status& status, std::shared_ptr<Pending> call) {
  StatusState& state = *status.state_;
  // So that a Status that is never reset does not grow.
  std::erase_if(state.pending, [&](const std::shared_ptr<Pending>& earlier) {
    if (!earlier->ready() || earlier->error()) return false;
    state.host.found_inf |= earlier->get() ? 1 : 0;
    return true;
  });
  state.pending.push_back(std::move(call));
}

void StatusAccess::check(const Status& status, const DeviceKernels& kernels, Stream stream) {
  const DeviceStatus* const own = status.state_->device.get();
  // Its reset() would have left nothing in the graph.
  if (own == nullptr && kernels.capturing(stream))
    reject("for graph capture, make the status beforehand as Status(comm.device())");
  if (own != nullptr && own->device() != kernels.device()) {
    reject("the status is on " + to_string(Device::cuda(own->device())) + ", but the call is on " +
           to_string(Device::cuda(kernels.device())));
  }
}

Status StatusAccess::unwritten(DeviceKernels& kernels, Stream stream) {
  const Status status;
  status.state_->device = DeviceStatus::take(kernels, stream);
  return status;
}

DeviceStatus& StatusAccess::attach(const Status& status, DeviceKernels& kernels, Stream stream) {
  std::shared_ptr<DeviceStatus>& part = status.state_->device;
  if (!part) zero(*(part = DeviceStatus::take(kernels, stream)), kernels, stream);
  return *part;
}

void StatusAccess::add(const Status& status, DeviceKernels& kernels, const StatusData* found,
                       Stream stream) {
  DeviceStatus& part = attach(status, kernels, stream);
  kernels.add(part.enter(kernels, stream), found, stream);
  part.leave(kernels, stream);
}

}  // namespace detail
}  // namespace mpx
