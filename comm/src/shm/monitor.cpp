#include "shm/monitor.hpp"

#include <algorithm>

#include "reduce/runtime/waiting.hpp"

namespace mpx::detail {
namespace {

// The failure word holds a rank above a cause, which is this or an ErrorCode, and never 0.
constexpr std::uint64_t kGone = 0xFF;
constexpr int kCauseBits = 8;

}  // namespace

std::string Monitor::connect(Control& control) {
  const int index = group_.local_rank();
  const std::size_t bytes = (group_.local_ranks.size() + 1) * sizeof(Entry);
  Entry* entries = nullptr;
  std::string why_not = file_.connect(control, bytes, [&] {
    file_.reserve(0, bytes);
    entries = reinterpret_cast<Entry*>(file_.map(bytes));
    entries[index].has_lock = file_.lock(index) ? 1 : 0;
  });
  if (!why_not.empty()) return why_not;
  entries_ = entries;
  own_ = &entries[index].finished;
  failure_ = &entries[group_.local_ranks.size()].finished;
  return {};
}

bool Monitor::must_stop(Clock::time_point now) {
  if (next_look_ == Clock::time_point{}) {
    next_look_ = now + kLookEvery;
  } else if (now >= next_look_) {
    next_look_ = now + kLookEvery;
    if (interrupt_requested()) throw interrupted();
    if (entries_ != nullptr) look_for_the_missing();
  }
  return failure_->load(std::memory_order_acquire) != 0;
}

void Monitor::look_for_the_missing(int lost) {
  for (std::size_t index = 0; index < group_.local_ranks.size(); ++index) {
    const Entry& entry = entries_[index];
    const bool unlocked =
        group_.local_ranks[index] == lost || (entry.has_lock != 0 && !file_.is_locked(index));
    if (unlocked && entry.finished <= finished_) blame(group_.local_ranks[index], kGone);
  }
}

void Monitor::blame(int rank, std::uint64_t cause) {
  std::uint64_t none = 0;
  failure_->compare_exchange_strong(none, static_cast<std::uint64_t>(rank) << kCauseBits | cause);
}

Error Monitor::error_of(std::uint64_t failure) const {
  const std::string culprit = group_.locate(static_cast<int>(failure >> kCauseBits));
  const std::uint64_t cause = failure & kGone;
  // The deadline would have given this code too, only later.
  if (cause == kGone)
    return {ErrorCode::timeout, culprit + " is gone (it ended, or destroyed its communicator)"};
  const auto code = static_cast<ErrorCode>(cause);
  return {code, culprit +
                    (code == ErrorCode::timeout   ? " timed out"
                     : code == ErrorCode::system  ? " ran out of memory"
                     : code == ErrorCode::aborted ? " was interrupted"
                                                  : " failed") +
                    " and gave up"};
}

void Monitor::throw_late(std::vector<int> late) const {
  const std::uint64_t failure = failure_->load(std::memory_order_acquire);
  if (failure == 0) group_.throw_timeout(std::move(late));
  const Error error = error_of(failure);
  throw Error(error.code(), error.what() + (", while rank " + std::to_string(group_.rank)) +
                                " was waiting for " + group_.locate(late));
}

}  // namespace mpx::detail
