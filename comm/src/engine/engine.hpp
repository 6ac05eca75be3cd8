#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "algorithms/selector.hpp"
#include "comm/assemble.hpp"
#include "device/context.hpp"
#include "engine/home_process.hpp"
#include "engine/settings.hpp"
#include "engine/worker.hpp"
#include "handshake/control.hpp"
#include "transport/host_link.hpp"

namespace mpx::detail {

// What a Communicator is a handle to. It checks each call, has the selector choose an algorithm,
// takes the call through the handshake and that algorithm, and keeps the failure rules.
class Engine {
 public:
  Engine(const Parts& parts, const CommOptions& options);
  // Collective. It comes before all else.
  void set_up(const Parts& parts);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] const Topology& topology() const { return *topology_; }
  // Any thread may call it.
  [[nodiscard]] Counters counters() const;
  [[nodiscard]] Device device() const { return context_ ? context_->device() : Device::cpu(); }
  [[nodiscard]] std::chrono::nanoseconds warn_after() const { return settings_.warn_after; }
  [[nodiscard]] Algorithm algorithm() const;
  [[nodiscard]] std::size_t scratch_bytes() const;

  // It comes after the deferred tasks, unless it is part of one.
  Result run(const Request& request);

  std::shared_ptr<Pending> defer(Worker::Task task);
  // If it is interrupted, it cancels and throws.
  void drain();
  // Fails the communicator, so that its tasks end, and waits for them.
  void cancel();
  // The same from any thread, with no wait.
  void abort();
  void set_timeout(std::chrono::nanoseconds timeout);

  // Fails the communicator in place of its next call, for lack of memory in `what`.
  void abandon(std::string_view what) noexcept;
  [[nodiscard]] bool has_failed() const { return failed_with_ != 0; }
  [[nodiscard]] bool ran_out_of_memory() const {
    return failed_with_ == static_cast<int>(ErrorCode::system);
  }

  [[nodiscard]] bool is_at_home() const { return home_.is_this(); }

 private:
  // What the peers expect of this rank next, should it have to withdraw.
  enum class Next : std::uint8_t { check_in, header, data };

  // These return an error that all ranks have and that leaves the communicator usable.
  Fault connect(const Parts& parts);
  Fault connect_device(const Parts& parts);
  Fault connect_peers();
  Fault attempt(const Request& request, Result& result);
  Fault explain(const Header& merged, const Agreement& agreement, const Fault& invalid);

  void connect_host(const Parts& parts);
  void choose_handshake(Resources& resources);
  [[nodiscard]] bool is_for_device(const Call& call) const;
  Fault check(const Request& request, Call& call);
  Result run_on_host(const Call& call, CollectiveAlgorithm& algorithm);
  Result queue_on_device(const Call& call, CollectiveAlgorithm& algorithm);
  void log(const Call& call, Selector::Choice& choice);

  // Runs `action`, and returns its Fault. If it throws, the communicator has failed.
  template <class Name, class Action>
  Fault guarded(const Name& name, const Action& action);
  // Fails the communicator with the current exception. It notifies the peers that it can reach,
  // unless `all_hear` says that all of them learn of the failure anyway.
  template <class Name>
  [[noreturn]] void fail(const Name& name, bool all_hear);
  // Notes it in the history, which may have something to add.
  Error recorded(const Error& error) noexcept;
  // Keeps other threads out, unless this one is in a deferred task.
  [[nodiscard]] auto enter(std::string_view what);

  HomeProcess home_;
  Settings settings_;
  Group group_;
  std::optional<Topology> topology_;
  Counters counters_;  // Except `waiting`, which `waits_` has.
  History history_;
  Waits waits_;
  Monitor monitor_;
  HostLink host_link_;
  Control control_;
  std::optional<DeviceContext> context_;
  std::unique_ptr<Arena> arena_;
  std::optional<Packing> packing_;
  std::unique_ptr<Handshake> handshake_;
  std::optional<Selector> host_;
  std::optional<Selector> device_;
  // The latest call's state. It is kept to reuse its memory, and its plan if the next call repeats
  // it.
  Call call_;
  Selector::Choice* choice_ = nullptr;
  Fingerprint fingerprint_;

  std::uint64_t id_ = 0;  // The same on all ranks.
  std::uint64_t calls_;
  Fault failure_;
  std::atomic<int> failed_with_ = 0;  // Its code, for any thread.
  Next next_ = Next::check_in;
  bool out_of_step_ = false;  // As the latest handshake that failed has shown.
  bool logged_inline_ = false;
  std::atomic<bool> busy_ = false;
  Worker worker_;  // The last, since its tasks use the rest.
};

}  // namespace mpx::detail
