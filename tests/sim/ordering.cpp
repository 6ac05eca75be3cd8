#include "sim/ordering.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <unordered_map>

#include "sim/fault.hpp"
#include "sim/memory.hpp"
#include "sim/threads.hpp"

namespace mpx::sim {
namespace {

constexpr std::size_t kLine = 128;
constexpr std::uint64_t kUnreleased = std::numeric_limits<std::uint64_t>::max();

struct Release {
  int writer = 0;
  std::uint64_t time = 0;
};

// A line of memory that a peer has stored to, and what it held before.
struct Line {
  Release last;
  std::array<std::byte, kLine> before = {};
};

struct History {
  std::uint64_t now = 0;
  std::unordered_map<std::size_t, Line> lines;
  std::unordered_map<std::size_t, Release> signals;  // By offset.
  std::map<int, std::map<int, std::uint64_t>> seen;  // By device: what its finished blocks had.
};
History& history() {
  static auto* const only = new History;
  return *only;
}

// Before a store lands there.
Line& line_to_change(std::size_t offset, int writer) {
  Line& line = history().lines[offset / kLine];
  if (line.last.time != kUnreleased)
    std::memcpy(line.before.data(), space.bytes + offset / kLine * kLine, kLine);
  line.last = {writer, kUnreleased};
  return line;
}

std::atomic_ref<std::uint64_t> word_at(std::size_t offset) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(space.bytes + offset));
}

Place place_of_signal(const void* address, bool system_scope) {
  const Place place = locate(address, sizeof(std::uint64_t));
  if (!system_scope && (place.shared || place.device != space.running_on))
    fault("an atomic access to memory that a peer uses is not at system scope");
  return place;
}

}  // namespace

View::View(int device, PeerAccess access, long* sent)
    : device_(device),
      access_(access),
      sent_(sent),
      eager_(toss()),
      seen_(history().seen[device]) {}

std::byte* View::for_store(std::size_t offset, std::size_t bytes) {
  *sent_ += static_cast<long>(bytes);
  Store& store = unreleased_.emplace_back(Store{offset, 0, threadIdx.x, barriers_, {}});
  if (access_ != PeerAccess::works) return store.value.data();
  if (!eager_) return store.bytes = bytes, store.value.data();
  line_to_change(offset, device_);
  return space.bytes + offset;
}

const std::byte* View::for_load(std::size_t offset) const {
  const auto found = history().lines.find(offset / kLine);
  if (found == history().lines.end()) return space.bytes + offset;
  const auto [writer, time] = found->second.last;
  const auto known = seen_.find(writer);
  const auto covers = [&, from = writer, needed = time](const Acquired& each) {
    return each.thread == threadIdx.x && each.writer == from && each.time >= needed;
  };
  if ((known != seen_.end() && known->second >= time) || std::ranges::any_of(acquired_, covers))
    return space.bytes + offset;
  return found->second.before.data() + offset % kLine;
}

void View::release(bool all) {
  const auto is_covered = [&](const Store& store) {
    return all || store.barriers != barriers_ || store.thread == threadIdx.x;
  };
  for (const Store& store : unreleased_) {
    if (store.bytes == 0 || !is_covered(store)) continue;
    line_to_change(store.offset, device_);
    std::memcpy(space.bytes + store.offset, store.value.data(), store.bytes);
  }
  const std::uint64_t time = ++history().now;
  std::erase_if(unreleased_, [&](const Store& store) {
    if (is_covered(store)) history().lines[store.offset / kLine].last = {device_, time};
    return is_covered(store);
  });
}

void View::signal(int owner, std::size_t offset, std::uint64_t value, bool releases) {
  peers_.insert(owner);
  if (owner != device_) *sent_ += sizeof value;
  if (releases) release(/*all=*/false);
  if (access_ == PeerAccess::loses_signals) return;
  history().signals[offset] = {device_, releases ? history().now : 0};
  word_at(offset).store(value);
}

void View::acquire(std::size_t offset) {
  const auto found = history().signals.find(offset);
  if (found == history().signals.end()) return;
  const auto same = [&](const Acquired& each) {
    return each.thread == threadIdx.x && each.writer == found->second.writer;
  };
  std::erase_if(acquired_, same);
  acquired_.push_back({threadIdx.x, found->second.writer, found->second.time});
}

void View::pass_barrier() {
  ++barriers_;
  for (const Acquired& each : acquired_)
    seen_[each.writer] = std::max(seen_[each.writer], each.time);
  acquired_.clear();
  if (!peers_.empty()) eager_ = toss();
}

void View::finish() {
  if (peers_.empty() && unreleased_.empty()) return;
  release(/*all=*/true);
  pass_barrier();
  for (const auto& [writer, time] : seen_) {
    std::uint64_t& known = history().seen[device_][writer];
    known = std::max(known, time);
  }
}

std::uint64_t load_atomically(const std::uint64_t* address, bool acquires, bool system_scope) {
  let_others_run(/*has_progressed=*/false);
  const Place place = place_of_signal(address, system_scope);
  const std::uint64_t value = word_at(place.offset).load();
  if (acquires) running_view().acquire(place.offset);
  return value;
}

// NOLINTNEXTLINE(readability-non-const-parameter): it is written through its place.
void store_atomically(std::uint64_t* address, std::uint64_t value, bool releases,
                      bool system_scope) {
  const Place place = place_of_signal(address, system_scope);
  if (place.device != space.running_on) mark_shared(place.offset);
  running_view().signal(place.device, place.offset, value, releases);
  let_others_run(/*has_progressed=*/true);
}

void forget_stores(std::size_t offset, std::size_t bytes) {
  std::erase_if(history().lines,
                [&](const auto& line) { return line.first * kLine - offset < bytes; });
}

}  // namespace mpx::sim
