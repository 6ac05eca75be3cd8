#pragma once

#include <utility>

#include "diagnostics/waits.hpp"
#include "reduce/runtime/waiting.hpp"
#include "shm/monitor.hpp"
#include "transport/link.hpp"
#include "transport/peer_lost.hpp"

namespace mpx::detail {

// The link of host memory. Its waits block, and the monitor may end one early.
class HostLink final : public Link {
 public:
  HostLink(std::shared_ptr<Transport> transport, const Group& group, Counters& counters,
           std::size_t window, Monitor& monitor, Waits& waits)
      : Link(host_kernels(), group, counters, window),
        transport_(std::move(transport)),
        monitor_(monitor),
        waits_(waits) {}

  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] Monitor& monitor() const { return monitor_; }
  [[nodiscard]] Waits& waits() const { return waits_; }
  [[nodiscard]] bool accepts_user_buffers() const override {
    return transport_->accepts_user_buffers();
  }
  void abort() noexcept {
    if (!transport_->abort()) keep_memory_forever();
  }

 private:
  Transport::Batch start(std::span<const Transport::Send> sends,
                         std::span<const Transport::Receive> receives, Stream stream) override {
    return transport_->post(sends, receives, stream);
  }

  void finish(Transport::Batch batch, Stream stream) override {
    const bool in_turns = transport_->resumes_waits();
    const Transport::Deadline start = Monitor::Clock::now();
    const Transport::Deadline deadline = start + group().timeout;
    Wait wait(waits_, start);
    std::vector<int> late;
    try {
      for (Transport::Deadline now = start;;) {
        const bool stop = monitor_.must_stop(now);
        const Transport::Deadline until =
            in_turns ? std::min(deadline, now + kLookEvery) : deadline;
        late = transport_->wait(batch, stream, stop ? now : until);
        now = Monitor::Clock::now();
        const bool is_long = wait.lasted(now - start);
        if (late.empty()) return;
        if (stop || until == deadline) monitor_.throw_late(late);
        if (is_long) wait.report(late);
      }
    } catch (const PeerLost& lost) {
      wait.give_up({&lost.peer, 1});
      // That peer may only have been the first to notice a failure on this host.
      monitor_.look_now(lost.peer);
      throw Error(lost.code(), group().locate(lost.peer) + " " + lost.what());
    } catch (const Error&) {
      if (!late.empty()) wait.give_up(late);
      throw;
    }
  }

  std::shared_ptr<Transport> transport_;
  Monitor& monitor_;
  Waits& waits_;
};

}  // namespace mpx::detail
