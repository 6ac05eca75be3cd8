#include "reduce/cuda/runtime.hpp"

namespace mpx::detail::gpu {
namespace {

// Each stretch waits for `last_` and records it. A graph does both in nodes of its own, at each
// replay. Between two stretches of one capture, an ordinary edge gives the order instead.
class EventSequence final : public Sequence {
 public:
  explicit EventSequence(int device) : device_(device), last_(make_event()) {}

  void enter(Stream stream) override {
    const OnDevice on(device_);
    const unsigned long long capture = capture_id(stream);
    const bool same_graph = capture != 0 && capture == capture_;
    check(cudaStreamWaitEvent(handle_of(stream), same_graph ? in_capture_.get() : last_.get(),
                              capture != 0 && !same_graph ? cudaEventWaitExternal : 0),
          "cudaStreamWaitEvent");
  }

  void leave(Stream stream) override {
    const OnDevice on(device_);
    const unsigned long long capture = capture_id(stream);
    check(cudaEventRecordWithFlags(last_.get(), handle_of(stream),
                                   capture != 0 ? cudaEventRecordExternal : 0),
          "cudaEventRecord");
    if (capture == 0) return;
    capture_ = capture;
    if (!in_capture_) in_capture_ = make_event();
    check(cudaEventRecord(in_capture_.get(), handle_of(stream)), "cudaEventRecord");
  }

  [[nodiscard]] bool done() const override {
    const OnDevice on(device_);
    const BesideCapture beside;
    return cudaEventQuery(last_.get()) != cudaErrorNotReady;
  }

  void wait() const override {
    const OnDevice on(device_);
    const BesideCapture beside;
    check(cudaEventSynchronize(last_.get()), "cudaEventSynchronize");
  }

 private:
  int device_;
  OwnedEvent last_;
  OwnedEvent in_capture_;
  unsigned long long capture_ = 0;  // Of the last stretch that was captured.
};

class EventTimestamp final : public Timestamp {
 public:
  explicit EventTimestamp(int device) : device_(device), event_(make_event(cudaEventDefault)) {}

  void take(Stream stream) override {
    const OnDevice on(device_);
    check(cudaEventRecord(event_.get(), handle_of(stream)), "cudaEventRecord");
  }

  [[nodiscard]] std::chrono::duration<double> since(const Timestamp& earlier) const override {
    const OnDevice on(device_);
    check(cudaEventSynchronize(event_.get()), "cudaEventSynchronize");
    float milliseconds = 0;
    check(
        cudaEventElapsedTime(
            &milliseconds, static_cast<const EventTimestamp&>(earlier).event_.get(), event_.get()),
        "cudaEventElapsedTime");
    return std::chrono::duration<float, std::milli>(milliseconds);
  }

 private:
  int device_;
  OwnedEvent event_;
};

}  // namespace

std::unique_ptr<Sequence> make_sequence(int device) {
  const OnDevice on(device);
  return std::make_unique<EventSequence>(device);
}

std::unique_ptr<Timestamp> make_timestamp(int device) {
  const OnDevice on(device);
  return std::make_unique<EventTimestamp>(device);
}

}  // namespace mpx::detail::gpu
