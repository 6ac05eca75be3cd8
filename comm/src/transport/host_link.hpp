#pragma once

#include <utility>

#include "reduce/runtime/waiting.hpp"
#include "shm/monitor.hpp"
#include "transport/link.hpp"
#include "transport/peer_lost.hpp"

namespace mpx::detail {

// The link of host memory. Its waits block, and the monitor may end one early.
class HostLink final : public Link {
 public:
  HostLink(std::shared_ptr<Transport> transport, const Group& group, Counters& counters,
           std::size_t window, Monitor& monitor)
      : Link(host_kernels(), group, counters, window),
        transport_(std::move(transport)),
        monitor_(monitor) {}

  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] Monitor& monitor() const { return monitor_; }
  [[nodiscard]] bool takes_any_memory() const override { return transport_->takes_any_memory(); }
  void abort() noexcept {
    if (!transport_->abort()) keep_memory_forever();
  }

 private:
  Transport::Batch start(std::span<const Transport::Send> sends,
                         std::span<const Transport::Receive> receives, Stream stream) override {
    return transport_->post(sends, receives, stream);
  }

  void finish(Transport::Batch batch, Stream stream) override try {
    const bool in_turns = transport_->resumes_waits();
    Transport::Deadline now = Monitor::Clock::now();
    const Transport::Deadline deadline = now + group().timeout;
    while (true) {
      const bool stop = monitor_.must_stop(now);
      const Transport::Deadline until = in_turns ? std::min(deadline, now + kLookEvery) : deadline;
      std::vector<int> late = transport_->wait(batch, stream, stop ? now : until);
      const Transport::Deadline before = std::exchange(now, Monitor::Clock::now());
      counters().waiting += now - before;
      if (late.empty()) return;
      if (stop || until == deadline) monitor_.throw_late(std::move(late));
    }
  } catch (const PeerLost& lost) {
    // That peer may only have been the first to notice a failure on this host.
    monitor_.look_now(lost.peer);
    throw Error(lost.code(), group().locate(std::span(&lost.peer, 1)) + " " + lost.what());
  }

  std::shared_ptr<Transport> transport_;
  Monitor& monitor_;
};

}  // namespace mpx::detail
