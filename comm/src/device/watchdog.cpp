#include "device/watchdog.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>

namespace mpx::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::nanoseconds kLongestNap = std::chrono::milliseconds(20);
constexpr std::size_t kMostPeerLists = 4096;

std::uint64_t load(std::uint64_t& word) { return std::atomic_ref(word).load(); }

}  // namespace

Watchdog::Watchdog(DeviceKernels& kernels, const Group& group)
    : kernels_(kernels), group_(group), heartbeat_(kernels.allocate_heartbeat()) {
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
  std::uint64_t seen = 0;
  Deadline since = Clock::now();
  for (bool stopping = false; !stopping && !has_failed();) {
    try {
      look(seen, since);
    } catch (const Error& error) {
      alarm_->raise(error);
    } catch (const std::exception& error) {
      alarm_->raise({ErrorCode::transport, error.what()});
    }
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, std::min(kLongestNap, group_.timeout / 8),
                   [&] { return stopping_ || alarm_->raised(); });
    stopping = stopping_;
  }
  if (!has_failed()) return;
  std::atomic_ref(heartbeat_->give_up).store(1);
  transport_->abort();
}

// Throws what has gone wrong. The heartbeat's progress has been `seen` since `since`.
void Watchdog::look(std::uint64_t& seen, Deadline& since) {
  const std::uint64_t progress = load(heartbeat_->progress);
  const auto tag = std::bit_cast<Tag>(load(heartbeat_->tag));
  if (std::exchange(seen, progress) != progress || tag.peers == 0) since = Clock::now();
  try {
    transport_->progress();
    if (tag.peers == 0 || Clock::now() - since < group_.timeout) return;
    const std::lock_guard lock(mutex_);
    group_.throw_timeout(peer_lists_.at(tag.peers - 1));
  } catch (const Error& error) {
    std::string place = "on the device";
    if (tag.is_call != 0) {
      place.append(", in ").append(to_string(static_cast<Collective>(tag.collective)));
      place.append(" #").append(std::to_string(tag.number));
    }
    throw Error(error.code(), place + ": " + error.what());
  }
}

bool Watchdog::has_failed() {
  if (load(heartbeat_->failed) != 0) alarm_->raise(Alarm::peer_failure());
  return alarm_->raised();
}

bool Watchdog::abort() noexcept {
  alarm_->raise({ErrorCode::aborted, "the communicator has failed"});
  std::atomic_ref(heartbeat_->give_up).store(1);
  wake_.notify_one();
  return true;  // Freeing device memory waits for the device.
}

void Watchdog::name_call(Collective collective, std::uint64_t number) {
  call_ = {.peers = 0,
           .collective = static_cast<std::uint64_t>(collective) & 7U,
           .is_call = 1,
           .number = number & ((std::uint64_t{1} << 44) - 1)};
}

void Watchdog::tick(Tick tick, Stream stream) {
  Tag tag = {};
  if (!open_.empty()) {
    tag = call_;
    tag.peers = open_.front().peers;
  }
  tick.heartbeat = heartbeat_.get();
  tick.number = ++ticks_;
  tick.tag = std::bit_cast<std::uint64_t>(tag);
  kernels_.tick(tick, stream);
}

void Watchdog::next_epoch(Stream stream) { tick({.listen = true, .next_epoch = true}, stream); }

void Watchdog::report(Stream stream) { tick({}, stream); }

std::uint16_t Watchdog::index_of_peers(std::span<const Send> sends,
                                       std::span<const Receive> receives) {
  peers_.clear();
  for (const Send& send : sends) peers_.push_back(send.peer);
  for (const Receive& receive : receives) peers_.push_back(receive.peer);
  const std::lock_guard lock(mutex_);
  if (const auto known = peer_indices_.find(peers_); known != peer_indices_.end())
    return known->second;
  if (peer_lists_.size() == kMostPeerLists) return 1;
  peer_lists_.push_back(peers_);
  return peer_indices_[peers_] = static_cast<std::uint16_t>(peer_lists_.size());
}

Transport::Batch Watchdog::post(std::span<const Send> sends, std::span<const Receive> receives,
                                Stream stream) {
  open_.push_back({0, index_of_peers(sends, receives)});
  report(stream);
  kernels_.flush();
  try {
    return open_.back().batch = transport_->post(sends, receives, stream);
  } catch (const Error&) {
    if (alarm_->raised()) throw alarm_->report();  // That is why.
    throw;
  }
}

std::vector<int> Watchdog::wait(Batch batch, Stream stream, Deadline deadline) {
  kernels_.flush();
  std::vector<int> late = transport_->wait(batch, stream, deadline);
  std::erase_if(open_, [&](const Open& open) { return open.batch == batch; });
  tick({.listen = true}, stream);
  return late;
}

}  // namespace mpx::detail
