#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "arena.hpp"
#include "call.hpp"
#include "comm/assemble.hpp"
#include "control.hpp"
#include "data_path.hpp"
#include "device_link.hpp"
#include "home_process.hpp"
#include "opening.hpp"
#include "settings.hpp"
#include "signature.hpp"
#include "worker.hpp"

namespace mpx::detail {

// What a Communicator is a handle to. It takes each call through the opening, picks the call's
// route, and keeps the failure rules.
class Engine {
 public:
  // Collective.
  Engine(const Parts& parts, const CommOptions& options);

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] const HostLayout& layout() const { return *layout_; }
  [[nodiscard]] const Counters& counters() const { return counters_; }
  [[nodiscard]] Device device() const;
  [[nodiscard]] Algorithm algorithm() const;
  [[nodiscard]] std::size_t scratch_bytes() const;

  // It comes after the deferred tasks, unless it is part of one.
  Result run(const Request& request);

  std::shared_ptr<Pending> defer(Worker::Task task);
  void drain() const {
    if (is_at_home()) worker_.drain();
  }
  [[nodiscard]] bool is_at_home() const { return home_.is_this(); }

 private:
  enum class Route : std::uint8_t { rider, doubling, direct };

  // These return an error that all ranks have and that leaves the communicator usable.
  std::optional<Error> connect(const Parts& parts);
  std::optional<Error> connect_device(const Parts& parts);
  std::optional<Error> attempt(const Request& request, Result& result);

  void connect_host();
  [[nodiscard]] bool is_for_device() const;
  std::string check(const Request& request);
  [[nodiscard]] bool needs_direct() const;
  [[nodiscard]] Route choose(const DataPath& path) const;
  Result finish_on_host(Route route, const Request& request);
  Result queue_on_device(const Request& request);
  void settle_feedback(const Request& request, Link& link, const DataPath& path) const;
  void explain(Route route);

  // Runs `action`. If it throws, the communicator has failed.
  template <class Name, class Action>
  void guarded(const Name& name, const Action& action);

  HomeProcess home_;
  Settings settings_;
  Tuning tuning_;
  Roster roster_;
  std::optional<HostLayout> layout_;
  Counters counters_;
  Call call_;
  Signature signature_;
  Link host_link_;
  Control control_;
  std::optional<DeviceLink> device_link_;
  std::unique_ptr<Arena> arena_;
  std::optional<DataPath> host_;
  std::optional<DataPath> device_;
  std::unique_ptr<Opening> opening_;

  std::uint64_t calls_;
  std::uint32_t explained_ = 0;  // A bit for each memory, collective and route.
  std::string failure_;          // Empty while the communicator works.
  bool explained_inline_ = false;
  std::atomic<bool> busy_ = false;
  Worker worker_;  // The last, since its tasks use the rest.
};

}  // namespace mpx::detail
