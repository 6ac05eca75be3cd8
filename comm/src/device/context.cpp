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

std::unique_ptr<DeviceKernels> kernels_for(int device) {
  auto kernels = make_device_kernels(device);
  select_device(kernels->device());
  kernels->prepare();
  return kernels;
}

}  // namespace

DeviceContext::DeviceContext(int device, const Group& group, Counters& counters, Waits& waits,
                             std::size_t window)
    : kernels_(kernels_for(device)),
      watchdog_(*kernels_, group, waits),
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

std::string DeviceContext::connect_peers(Control& control, const Tuning& tuning,
                                         const Peers::Needs& needs) {
  peers_ = std::make_unique<Peers>(*kernels_, watchdog_, tuning);
  std::string why_not = peers_->connect(control, needs);
  if (why_not.empty()) return why_not;
  peers_.reset();
  control.check_in();  // All have let go of the regions.
  Regions::sweep(kernels_->device());
  return why_not;
}

DeviceContext::Open DeviceContext::open(const Status* total, Stream stream) {
  calls_->enter(stream);
  const bool captured = kernels_->capturing(stream);
  Open call{captured ? DeviceStatus::unreadable(*kernels_) : DeviceStatus::take(*kernels_, stream)};
  if (!captured) call.result->listen_to(watchdog_.alarm());
  call.report.result = call.result->enter(*kernels_, stream);
  if (total == nullptr) return call;
  call.total = &StatusAccess::attach(*total, *kernels_, stream);
  call.total->listen_to(watchdog_.alarm());
  call.report.total = call.total->enter(*kernels_, stream);
  return call;
}

Result DeviceContext::close(const Open& call, Stream stream) {
  if (call.total != nullptr) call.total->leave(*kernels_, stream);
  call.result->leave(*kernels_, stream);
  calls_->leave(stream);
  return ResultAccess::of(call.result);
}

void DeviceContext::begin(StatusData* status, Stream stream) {
  kernels_->set_guard(status);
  kernels_->clear(status, stream);
  watchdog_.next_epoch(stream);
}

void DeviceContext::end(const StatusData* status, const Report& report, Stream stream) {
  kernels_->copy(report.result, status, sizeof *status, stream);
  watchdog_.report(stream);
  if (report.total != nullptr) kernels_->add(report.total, status, stream);
}

}  // namespace mpx::detail
