#include "diagnostics/waits.hpp"

#include "mpx/diagnostics.hpp"

namespace mpx {
namespace {

using WaitHandler = std::shared_ptr<const std::function<void(const LongWait&)>>;

std::mutex wait_handler_mutex;
// Threads of mpx's may outlive static objects, so it is never destroyed.
WaitHandler& wait_handler() {
  static auto* const kept = new WaitHandler;
  return *kept;
}

WaitHandler current_wait_handler() {
  const std::lock_guard lock(wait_handler_mutex);
  return wait_handler();
}

}  // namespace

void set_long_wait_handler(std::function<void(const LongWait&)> handler) {
  WaitHandler given =
      handler ? std::make_shared<WaitHandler::element_type>(std::move(handler)) : nullptr;
  const std::lock_guard lock(wait_handler_mutex);
  wait_handler().swap(given);
}

namespace detail {

Waits::Clock::duration Waits::total() const {
  const Clock::rep word = word_.load(std::memory_order_relaxed);
  const Clock::rep now = (word & 1) != 0 ? Clock::now().time_since_epoch().count() : 0;
  const Clock::rep total = (word >> 1) + now;
  // The wait may have ended just before `now`, and a later reading must not be less.
  Clock::rep highest = highest_;
  while (highest < total && !highest_.compare_exchange_weak(highest, total)) {
  }
  return Clock::duration(std::max(highest, total));
}

void Waits::report(Memory where, const CallId& call, std::vector<int> late,
                   Clock::duration waited) const try {
  sort_ranks(late);
  history_.note_wait(where, call.number, late, waited);
  LongWait wait = {history_.name(call), group_.rank, late, waited, {}};
  wait.message = wait.call + ": " + group_.locate(group_.rank) + " has waited " +
                 seconds_text(wait.waited.count()) + " for " + group_.locate(late) +
                 (where == Memory::device ? ", on the device" : "") + history_.dump();
  if (const WaitHandler handler = current_wait_handler()) return (*handler)(wait);
  settings_.write_log(wait.message, LogLevel::warn);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the wait may yet end well.
}

}  // namespace detail
}  // namespace mpx
