#include "device/context.hpp"

#include "reduce/arguments.hpp"
#include "reduce/runtime/pending.hpp"
#include "reduce/runtime/place.hpp"

namespace mpx::detail {
namespace {

// The link of device memory. Its waits only order a stream, so the watchdog keeps the deadline.
class DeviceLink final : public Link {
 public:
  DeviceLink(Watchdog& watchdog, Kernels& kernels, const Group& group, Counters& counters,
             std::size_t window)
      : Link(kernels, group, counters, window), watchdog_(watchdog) {}

 private:
  Transport::Batch start(std::span<const Transport::Send> sends,
                         std::span<const Transport::Receive> receives, Stream stream) override {
    watchdog_.note_post(sends, receives, stream);
    kernels().flush();
    try {
      return watchdog_.transport().post(sends, receives, stream);
    } catch (const Error&) {
      if (watchdog_.alarm()->raised()) throw watchdog_.alarm()->report();  // That is why.
      throw;
    }
  }

  void finish(Transport::Batch batch, Stream stream) override {
    kernels().flush();
    std::vector<int> late = watchdog_.transport().wait(
        batch, stream, Transport::Deadline::clock::now() + group().timeout);
    watchdog_.note_wait(stream);
    if (!late.empty()) group().throw_timeout(std::move(late));
  }

  Watchdog& watchdog_;
};

int device_for(const Group& group) {
  const int devices = cuda_device_count();
  // A launcher that gives each rank a GPU of its own hides the others.
  if (devices == 1) return 0;
  if (group.index_on_machine < devices) return group.index_on_machine;
  reject(group.hosts[group.rank] + " has " + std::to_string(group.ranks_on_machine) +
         " ranks, but " + std::to_string(devices) + " GPUs; each rank needs one of its own");
}

std::unique_ptr<DeviceKernels> kernels_for(const Device& wanted, const Group& group) {
  auto kernels =
      make_device_kernels(wanted.index == Device::kAutomatic ? device_for(group) : wanted.index);
  select_device(kernels->device());
  kernels->prepare();
  return kernels;
}

}  // namespace

DeviceContext::DeviceContext(const Device& wanted, const Group& group, Counters& counters,
                             std::size_t window)
    : kernels_(kernels_for(wanted, group)),
      watchdog_(*kernels_, group),
      link_(std::make_unique<DeviceLink>(watchdog_, *kernels_, group, counters, window)),
      calls_(kernels_->make_sequence()) {
  DeviceStatus::unreadable(*kernels_);  // So that a capture finds it there.
}

DeviceContext::~DeviceContext() {
  try {
    calls_->wait();
  } catch (const Error& error) {
    watchdog_.fail(error);
  }
}

void DeviceContext::check_working() {
  if (!watchdog_.has_failed()) return;
  Alarm& alarm = *watchdog_.alarm();
  if (!alarm.reported()) throw alarm.report();
  throw Error(ErrorCode::aborted,
              std::string("the communicator failed earlier, ") + alarm.error().what());
}

void DeviceContext::check_arguments(const Call& call) const {
  kernels_->check_stream(call.stream);
  if (call.status != nullptr) StatusAccess::check(*call.status, *kernels_, call.stream);
  if (!call.ownership.empty()) return;
  Place place(call.stream, device());
  for (std::size_t i = 0; i < call.segments.size(); ++i) {
    const auto add_pair = [&] {
      if (call.segments[i].given.size() != 0) place.add(call.inputs[i], "input");
      place.add(call.outputs[i], "output");
    };
    call.segments.size() == 1 ? add_pair() : about_buffer(i, add_pair);
  }
}

void DeviceContext::begin(StatusData* status, Stream stream) {
  calls_->enter(stream);
  kernels_->set_guard(status);
  kernels_->clear(status, stream);
  watchdog_.next_epoch(stream);
}

Result DeviceContext::end(const StatusData* status, const Status* total, Stream stream) {
  const bool captured = kernels_->capturing(stream);
  const auto result =
      captured ? DeviceStatus::unreadable(*kernels_) : DeviceStatus::take(*kernels_, stream);
  if (!captured) result->listen_to(watchdog_.alarm());
  kernels_->copy(result->enter(*kernels_, stream), status, sizeof *status, stream);
  watchdog_.report(stream);
  if (total != nullptr) StatusAccess::add(*total, *kernels_, status, watchdog_.alarm(), stream);
  result->leave(*kernels_, stream);
  calls_->leave(stream);
  return ResultAccess::of(result);
}

}  // namespace mpx::detail
