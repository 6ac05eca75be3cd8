#include "device/context.hpp"

#include "reduce/arguments.hpp"
#include "reduce/runtime/pending.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {
namespace {

int index_on_host(const Roster& roster) {
  const int devices = cuda_device_count();
  // A launcher that gives each rank a GPU of its own hides the others.
  if (devices == 1) return 0;
  if (roster.index_on_machine < devices) return roster.index_on_machine;
  refuse(roster.hosts[roster.rank] + " has " + std::to_string(roster.ranks_on_machine) +
         " ranks, but " + std::to_string(devices) + " GPUs; each rank needs one of its own");
}

std::unique_ptr<DeviceKernels> kernels_for(const Device& wanted, const Roster& roster) {
  auto kernels = make_device_kernels(wanted.index == Device::kAutomatic ? index_on_host(roster)
                                                                        : wanted.index);
  select_device(kernels->device());
  kernels->prepare();
  return kernels;
}

}  // namespace

DeviceLink::DeviceLink(const Device& wanted, const Roster& roster, Counters& counters, int window)
    : kernels_(kernels_for(wanted, roster)),
      watchdog_(std::make_shared<Watchdog>(*kernels_, roster)),
      link_(watchdog_, *kernels_, roster, counters, window),
      calls_(kernels_->make_sequence()) {
  DeviceStatus::unreadable(*kernels_);  // So that a capture finds it there.
}

DeviceLink::~DeviceLink() {
  try {
    calls_->wait();
  } catch (const Error& error) {
    fail(error);
  }
}

void DeviceLink::check_working() const {
  if (!watchdog_->has_failed()) return;
  Alarm& alarm = *watchdog_->alarm();
  if (!alarm.reported()) throw alarm.report();
  throw Error(ErrorCode::aborted,
              std::string("the communicator failed earlier, ") + alarm.error().what());
}

void DeviceLink::check_arguments(const Call& call, const Request& request) const {
  kernels_->check_stream(call.stream);
  if (request.status != nullptr) StatusAccess::check(*request.status, *kernels_, call.stream);
  if (request.placed) return;
  Place place(call.stream, device());
  for (std::size_t i = 0; i < call.segments.size(); ++i) {
    const auto add_pair = [&] {
      if (call.segments[i].given.size() != 0) place.add(request.inputs[i], "input");
      place.add(request.outputs[i], "output");
    };
    call.segments.size() == 1 ? add_pair() : about_buffer(i, add_pair);
  }
}

void DeviceLink::begin(StatusData* status, Stream stream) {
  calls_->enter(stream);
  kernels_->set_guard(status);
  kernels_->clear(status, stream);
  watchdog_->restamp(stream);
}

Result DeviceLink::end(const StatusData* status, const Status* total, Stream stream) {
  const bool captured = kernels_->capturing(stream);
  const auto result =
      captured ? DeviceStatus::unreadable(*kernels_) : DeviceStatus::take(*kernels_, stream);
  if (!captured) result->listen_to(watchdog_->alarm());
  kernels_->copy(result->enter(*kernels_, stream), status, sizeof *status, stream);
  watchdog_->report(stream);
  if (total != nullptr) StatusAccess::add(*total, *kernels_, status, watchdog_->alarm(), stream);
  result->leave(*kernels_, stream);
  calls_->leave(stream);
  return ResultAccess::of(result);
}

void DeviceLink::fail(const Error& error) {
  watchdog_->alarm()->raise(error);
  watchdog_->alarm()->report();
  link_.abort();
}

}  // namespace mpx::detail
