#include "diagnostics/history.hpp"

#include <pthread.h>
#include <unistd.h>

#include <set>

#include "comm/agreement.hpp"
#include "mpx/diagnostics.hpp"

namespace mpx {
namespace detail {
namespace {

// All histories of the process. It is never destroyed, since communicators may outlive static
// objects.
struct Histories {
  std::mutex mutex;
  std::set<const History*> all;
};

Histories& histories() {
  static Histories* const kept = [] {
    auto* const made = new Histories;
    const auto unlock = [] { histories().mutex.unlock(); };
    pthread_atfork([] { histories().mutex.lock(); }, unlock, unlock);
    return made;
  }();
  return *kept;
}

Dump::Place place_of(const Group& group, int rank) {
  return {group.hosts.at(rank), group.job_ranks.empty() ? -1 : group.job_ranks[rank]};
}

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

History::History(const Group& group, std::string directory)
    : group_(group), directory_(std::move(directory)), pid_(getpid()) {
  const std::lock_guard lock(histories().mutex);
  histories().all.insert(this);
}

History::~History() {
  const std::lock_guard lock(histories().mutex);
  histories().all.erase(this);
}

void History::start(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  id_ = id;
}

void History::add(std::uint64_t number, Collective collective, const Call* call) {
  const auto put = []<class T>(std::atomic<T>& field, auto value) {
    field.store(static_cast<T>(value), std::memory_order_release);
  };
  arguments_ = call != nullptr ? call->arguments : 0;
  collective_ = collective;
  const std::size_t index = added_.load(std::memory_order_relaxed);
  Fields<std::atomic>& next = ring_[index % kRecords];
  const std::string_view operation =
      call != nullptr && call->agreement != nullptr ? call->agreement->operation : "";
  put(next.first, number);
  put(next.arguments, arguments_);
  put(next.operation, operation.data());
  put(next.operation_size, operation.size());
  if (call != nullptr) {
    put(next.elements, call->elements());
    put(next.buffers, call->segments.size());
    put(next.collective, collective);
    put(next.dtype, call->segments.empty() ? DType::fp32 : call->segments[0].in);
    put(next.op, call->op);
  }
  put(added_, index + 1);
  put(latest_, number);
}

std::vector<History::Record> History::records() const {
  std::vector<Record> all;
  for (std::size_t index = added_; index-- > 0;) {
    const Fields<std::atomic>& r = ring_[index % kRecords];
    const Record copy = {{r.first, r.arguments, r.elements, r.operation, r.buffers,
                          r.operation_size, r.collective, r.dtype, r.op}};
    if (index + kRecords <= added_) break;
    all.push_back(copy);
  }
  std::ranges::reverse(all);
  return all;
}

std::string History::Record::text() const {
  if (arguments == 0) return "a call that this rank refused";
  std::string text(to_string(collective));
  if (op != Op::sum) text.append(" (").append(to_string(op)).append(")");
  if (buffers != 0)
    text.append(" of ").append(std::to_string(elements)).append(" ").append(to_string(dtype));
  if (buffers > 1) text.append(" in ").append(std::to_string(buffers)).append(" buffers");
  if (operation_size != 0) text.append(" for ").append(operation_name());
  return text;
}

std::string History::name(const CallId& call) const {
  if (call.number == 0) return "set-up";
  std::string text = std::string(to_string(call.collective)) + " #" + std::to_string(call.number);
  const std::vector<Record> all = records();
  const auto after = std::ranges::upper_bound(all, call.number, {}, &Record::first);
  if (after != all.begin() && after[-1].operation_size != 0)
    text.append(" (").append(after[-1].operation_name()).append(")");
  return text;
}

void History::note_wait(Memory where, std::uint64_t call, std::span<const int> late,
                        std::chrono::duration<double> waited) {
  if (call == 0) return;
  Dump::Wait wait = {call, unix_time() - waited.count(), waited.count()};
  for (const int rank : late) wait.late[rank] = place_of(group_, rank);
  if (where == Memory::host) host_waits_ = true;
  const std::lock_guard lock(mutex_);
  waits_[static_cast<std::size_t>(where)] = std::move(wait);
}

void History::end_wait(Memory where) noexcept {
  if (where == Memory::host) host_waits_ = false;
  {
    const std::lock_guard lock(mutex_);
    waits_[static_cast<std::size_t>(where)].reset();
  }
  static_cast<void>(dump());  // The last one says that it is waiting.
}

std::string History::note_error(const Error& error) noexcept try {
  {
    const std::lock_guard lock(mutex_);
    error_ = error.what();
  }
  return dump();
} catch (const std::bad_alloc&) {
  return {};
}

std::string History::dump() const noexcept try {
  if (directory_.empty()) return {};
  const Fault fault = attempt([&] { dump_all(directory_); });
  return fault ? std::string("; the history is not dumped: ").append(fault->what()) : "";
} catch (const std::exception&) {
  return {};
}

std::optional<Dump> History::snapshot() const {
  if (pid_ != getpid()) return std::nullopt;  // It is a forked child's copy.
  const std::lock_guard lock(mutex_);
  if (id_ == 0) return std::nullopt;
  Dump dump = {id_,   group_.rank, group_.size, place_of(group_, group_.rank),
               pid_,  unix_time(), {},          waits_[1] ? waits_[1] : waits_[0],
               error_};
  const std::uint64_t latest = latest_;
  for (const Record& run : records()) {
    if (!dump.runs.empty()) dump.runs.back().last = run.first - 1;
    dump.runs.push_back({run.first, std::max(run.first, latest), run.text(), run.arguments});
  }
  return dump;
}

void History::dump_all(const std::filesystem::path& directory) {
  const std::lock_guard lock(histories().mutex);
  prepare_dump_directory(directory);
  for (const History* const history : histories().all) {
    if (const std::optional<Dump> dump = history->snapshot()) write_dump(*dump, directory);
  }
}

}  // namespace detail

void dump_history(const std::filesystem::path& directory) { detail::History::dump_all(directory); }

}  // namespace mpx
