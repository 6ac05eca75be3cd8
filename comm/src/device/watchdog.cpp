#include "device/watchdog.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "peer/launch.hpp"

namespace mpx::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::nanoseconds kLongestNap = std::chrono::milliseconds(20);
constexpr std::size_t kMostPeerLists = 4096;

std::uint64_t load(std::uint64_t& word) { return std::atomic_ref(word).load(); }

// The communicator's thread may change it.
std::chrono::nanoseconds timeout_of(const Group& group) {
  return std::atomic_ref(const_cast<std::chrono::nanoseconds&>(group.timeout)).load();
}

}  // namespace

Watchdog::Watchdog(DeviceKernels& kernels, const Group& group, Waits& waits)
    : kernels_(kernels), group_(group), waits_(waits), heartbeat_(kernels.allocate_heartbeat()) {
  std::vector<int>& all = peer_lists_.emplace_back(group.size);
  std::iota(all.begin(), all.end(), 0);
  std::erase(all, group.rank);
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::watch(std::shared_ptr<Transport> transport) {
  transport_ = std::move(transport);
  thread_ = std::thread([this] { run(); });
}

void Watchdog::run() {
  for (bool stopping = false; !stopping && !has_failed();) {
    try {
      look();
    } catch (const Error& error) {
      waits_.history().note_error(error);
      alarm_->raise(error);
    } catch (const std::exception& error) {
      alarm_->raise({ErrorCode::transport, error.what()});
    }
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, std::min(kLongestNap, timeout_of(group_) / 8),
                   [&] { return stopping_ || alarm_->raised(); });
    stopping = stopping_;
  }
  if (!has_failed()) return;
  std::atomic_ref(heartbeat_->give_up).store(1);
  if (transport_) transport_->abort();
}

std::chrono::nanoseconds Watchdog::Seen::lasted(std::uint64_t now) {
  if (std::exchange(word, now) != now) since = Clock::now();
  return now == 0 ? std::chrono::nanoseconds() : Clock::now() - since;
}

Watchdog::Stall Watchdog::stall_of_transport() {
  const std::uint64_t progress = load(heartbeat_->progress);
  const auto tag = std::bit_cast<Tag>(load(heartbeat_->tag));
  try {
    transport_->progress();
  } catch (const Error& error) {
    throw_in(tag, error);
  }
  const std::chrono::nanoseconds waited = progress_.lasted(tag.peers == 0 ? 0 : progress);
  if (tag.peers == 0) return {};
  const std::lock_guard lock(mutex_);
  return {tag, waited, peer_lists_.at(tag.peers - 1)};
}

// A peer is late if some thread has waited for it more than half as long as the longest wait.
Watchdog::Stall Watchdog::stall_of_peers() {
  Stall stall;
  for (std::size_t i = 0; i < stalls_.size(); ++i) {
    const std::chrono::nanoseconds waited = stalls_[i].lasted(load(heartbeat_->stalls[i]));
    if (waited > stall.waited) stall = {std::bit_cast<Tag>(stalls_[i].word), waited};
  }
  for (std::size_t i = 0; i < stalls_.size(); ++i) {
    if (stalls_[i].lasted(stalls_[i].word) > stall.waited / 2)
      stall.late.push_back(group_.local_ranks.at(i % kMostPeers));
  }
  return stall;
}

void Watchdog::look() {
  Stall stall = stall_of_peers();
  if (Stall other = transport_ ? stall_of_transport() : Stall(); other.waited > stall.waited)
    stall = std::move(other);
  if (stall.waited < reported_) {
    reported_ = {};
    waits_.history().end_wait(Memory::device);
  }
  const CallId call = {static_cast<Collective>(stall.call.collective), stall.call.number};
  if (stall.waited >= timeout_of(group_)) {
    waits_.history().note_wait(Memory::device, call.number, stall.late, stall.waited);
    try {
      group_.throw_timeout(stall.late);
    } catch (const Error& error) {
      throw_in(stall.call, error);
    }
  }
  if (stall.waited < std::max(waits_.warn_after(), 2 * reported_)) return;
  reported_ = stall.waited;
  waits_.report(Memory::device, call, stall.late, stall.waited);
}

void Watchdog::throw_in(Tag call, const Error& error) {
  std::string place = "on the device";
  if (call.number != 0) {
    place.append(", in ").append(to_string(static_cast<Collective>(call.collective)));
    place.append(" #").append(std::to_string(call.number));
  }
  throw Error(error.code(), place + ": " + error.what());
}

bool Watchdog::has_failed() {
  if (const std::uint64_t failed = load(heartbeat_->failed))
    alarm_->raise(Alarm::peer_failure(failed));
  return alarm_->raised();
}

void Watchdog::fail(const Error& error) {
  alarm_->raise(error);
  alarm_->report();
  std::atomic_ref(heartbeat_->give_up).store(1);
  wake_.notify_one();
}

void Watchdog::name_call(Collective collective, std::uint64_t number) {
  call_ = {0, static_cast<std::uint8_t>(collective), number % (std::uint64_t{1} << 40)};
}

void Watchdog::tick(Tick tick, Stream stream) {
  Tag tag = {};
  if (!open_.empty()) {
    tag = call_;
    tag.peers = open_.front();
  }
  tick.heartbeat = heartbeat_.get();
  tick.number = ++ticks_;
  tick.tag = std::bit_cast<std::uint64_t>(tag);
  kernels_.tick(tick, stream);
}

void Watchdog::note_post(std::span<const Transport::Send> sends,
                         std::span<const Transport::Receive> receives, Stream stream) {
  peers_.clear();
  for (const Transport::Send& send : sends) peers_.push_back(send.peer);
  for (const Transport::Receive& receive : receives) peers_.push_back(receive.peer);
  {
    const std::lock_guard lock(mutex_);
    if (!peer_indices_.contains(peers_) && peer_lists_.size() < kMostPeerLists) {
      peer_lists_.push_back(peers_);
      peer_indices_[peers_] = static_cast<std::uint16_t>(peer_lists_.size());
    }
    const auto known = peer_indices_.find(peers_);
    open_.push_back(known != peer_indices_.end() ? known->second : 1);
  }
  report(stream);
}

void Watchdog::note_wait(Stream stream) {
  open_.erase(open_.begin());
  tick({.listen = true}, stream);
}

}  // namespace mpx::detail
