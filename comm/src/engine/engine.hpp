#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "comm/assemble.hpp"
#include "device/context.hpp"
#include "engine/call.hpp"
#include "engine/data_path.hpp"
#include "engine/home_process.hpp"
#include "engine/settings.hpp"
#include "engine/worker.hpp"
#include "handshake/control.hpp"
#include "handshake/handshake.hpp"
#include "handshake/signature.hpp"
#include "shm/arena.hpp"
#include "shm/monitor.hpp"

namespace mpx::detail {

// What a Communicator is a handle to. It takes each call through the handshake, picks the call's
// route, and keeps the failure rules.
class Engine {
 public:
  Engine(const Parts& parts, const CommOptions& options);
  // Collective. It comes before all else.
  void set_up(const Parts& parts);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] const Topology& topology() const { return *topology_; }
  [[nodiscard]] const Counters& counters() const { return counters_; }
  [[nodiscard]] Device device() const;
  [[nodiscard]] Algorithm algorithm() const;
  [[nodiscard]] std::size_t scratch_bytes() const;

  // It comes after the deferred tasks, unless it is part of one.
  Result run(const Request& request);

  std::shared_ptr<Pending> defer(Worker::Task task);
  // If it is interrupted, it cancels and throws.
  void drain();
  // Fails the communicator, so that its tasks end, and waits for them.
  void cancel();

  // Fails the communicator in place of its next call, for lack of memory in `what`.
  void abandon(std::string_view what) noexcept;
  [[nodiscard]] bool has_failed() const { return failed_with_ != 0; }
  [[nodiscard]] bool ran_out_of_memory() const {
    return failed_with_ == static_cast<int>(ErrorCode::system);
  }

  [[nodiscard]] bool is_at_home() const { return home_.is_this(); }

 private:
  enum class Route : std::uint8_t { rider, doubling, direct };
  // What the peers expect of this rank next, should it have to withdraw.
  enum class Next : std::uint8_t { check_in, header, data };

  // These return an error that all ranks have and that leaves the communicator usable.
  std::optional<Error> connect(const Parts& parts);
  std::optional<Error> connect_device(const Parts& parts);
  std::optional<Error> attempt(const Request& request, Result& result);

  void connect_host();
  [[nodiscard]] bool is_for_device() const;
  std::optional<Error> check(const Request& request);
  [[nodiscard]] bool needs_direct() const;
  [[nodiscard]] Route choose(const DataPath& path) const;
  Result finish_on_host(Route route, const Request& request);
  Result queue_on_device(const Request& request);
  void settle_feedback(const Request& request, Link& link, const DataPath& path) const;
  void explain(Route route);

  // Runs `action`. If it throws, the communicator has failed.
  template <class Name, class Action>
  void guarded(const Name& name, const Action& action);
  // Handles the current exception, and tells whom it can.
  Error fail();
  // Keeps other threads out, unless this one is in a deferred task.
  [[nodiscard]] auto enter(std::string_view what);

  HomeProcess home_;
  Settings settings_;
  Tuning tuning_;
  Group group_;
  std::optional<Topology> topology_;
  Counters counters_;
  Call call_;
  Signature signature_;
  Monitor monitor_;
  Link host_link_;
  Control control_;
  std::optional<DeviceContext> context_;
  std::unique_ptr<Arena> arena_;
  std::optional<DataPath> host_;
  std::optional<DataPath> device_;
  std::unique_ptr<Handshake> handshake_;

  std::uint64_t calls_;
  std::uint32_t explained_ = 0;  // A bit for each memory, collective and route.
  std::optional<Error> failure_;
  std::atomic<int> failed_with_ = 0;  // Its code, for any thread.
  Next next_ = Next::check_in;
  bool explained_inline_ = false;
  std::atomic<bool> busy_ = false;
  Worker worker_;  // The last, since its tasks use the rest.
};

}  // namespace mpx::detail
