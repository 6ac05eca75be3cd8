// How block b of each rank's kernel keeps in step with block b of the others.
//
// A block works in steps. In a step it writes to its peers' slots, and reads what they wrote to its
// own in the step before. Between two steps lies an exchange, in which it signals every peer and
// waits for every peer's signal. The count of a block's exchanges is its epoch. That lies in device
// memory, so a graph's replay goes on from it.
//
// Slots and signals are doubled, and the epoch's parity chooses. So what a block writes for epoch
// e + 2 replaces what it wrote for e. By then it has the peer's signal for e + 1, which the peer
// gave after it had read all of e. That holds from one kernel to the next too.
#pragma once

#include <cuda/atomic>

#include "peer/launch.hpp"
#include "reduce/cuda/grid.cuh"
#include "reduce/cuda/sum.hpp"

namespace mpx::detail::gpu {

// The start of a region.
struct PeerControl {
  // By parity, block and sender. Each has one writer, which is a peer.
  std::array<std::array<std::array<std::uint64_t, kMostPeers>, kMostPeerBlocks>, 2> signals;
  std::array<std::uint32_t, kMostPeerBlocks> exchanges;
  StatusData found;  // By the call's launches so far.
  Partials partials;
};
static_assert(sizeof(PeerControl) <= PeerShape::kControlBytes);

MPX_LANE PeerControl* control_of(const PeerLaunch& launch, unsigned rank) {
  return reinterpret_cast<PeerControl*>(launch.regions[rank]);
}

class Signals {
 public:
  MPX_LANE explicit Signals(const PeerLaunch& launch)
      : launch_(launch), epoch_(launch.first_epoch + __ldcg(exchanges())) {}

  // Of the slots that this step reads, and of those that it writes.
  [[nodiscard]] MPX_LANE unsigned read_parity() const { return epoch_ % 2; }
  [[nodiscard]] MPX_LANE unsigned write_parity() const { return (epoch_ + 1) % 2; }

  // All threads call it. If any rank's block is flagged, some thread of this one is afterwards.
  // Returns false once the guard has failed.
  MPX_LANE bool exchange(bool& flagged) {
    ++epoch_;
    // The release covers what the block's other threads wrote before this barrier.
    flagged = __syncthreads_or(flagged) != 0;
    std::uint32_t failure = 0;
    if (serves_a_peer()) {
      const std::uint64_t own = kValid | std::uint64_t{launch_.arguments} << kArgumentsAt | epoch_;
      signal(threadIdx.x, launch_.rank, read_parity())
          .store(flagged ? own | kFlagged : own, cuda::memory_order_release);
      const std::uint64_t heard = await(signal(launch_.rank, threadIdx.x, read_parity()));
      flagged |= (heard & kFlagged) != 0;
      if ((heard & ~kFlagged) != own)
        failure =
            (heard & kFailed) != 0 ? static_cast<std::uint32_t>(heard) : StatusData::kMismatch;
      if (failure != 0) atomicOr(&launch_.guard->failed, failure);
    }
    // And the acquire covers what they read after this one.
    return __syncthreads_or(failure != 0) == 0;
  }

  // One of these two ends the block's part. After the second, no peer waits for its deadline.
  MPX_LANE void finish() const {
    if (threadIdx.x == 0) __stcg(exchanges(), epoch_ - launch_.first_epoch);
  }
  MPX_LANE void fail() const {
    if (!serves_a_peer()) return;
    const std::uint64_t word = kFailed | __ldcg(&launch_.guard->failed);
    for (unsigned parity = 0; parity < 2; ++parity)
      signal(threadIdx.x, launch_.rank, parity).store(word, cuda::memory_order_relaxed);
  }

 private:
  using Signal = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>;

  // A signal's low half is an epoch, or with kFailed the bits of a guard's failure.
  static constexpr std::uint64_t kValid = std::uint64_t{1} << 32;
  static constexpr std::uint64_t kFlagged = std::uint64_t{1} << 33;
  static constexpr std::uint64_t kFailed = std::uint64_t{1} << 34;
  static constexpr int kArgumentsAt = 35;

  // In cycles, about a millisecond. Until then a wait touches no host memory.
  static constexpr long long kPatience = 1 << 21;

  [[nodiscard]] MPX_LANE bool serves_a_peer() const {
    return threadIdx.x < launch_.shape.ranks && threadIdx.x != launch_.rank;
  }
  [[nodiscard]] MPX_LANE std::uint32_t* exchanges() const {
    return &control_of(launch_, launch_.rank)->exchanges[blockIdx.x];
  }
  [[nodiscard]] MPX_LANE Signal signal(unsigned to, unsigned from, unsigned parity) const {
    return Signal(control_of(launch_, to)->signals[parity][blockIdx.x][from]);
  }

  // Returns the signal of this epoch, or one of failure. A long wait is shown to the watchdog.
  [[nodiscard]] MPX_LANE std::uint64_t await(const Signal& incoming) const {
    std::uint64_t* const stall = &launch_.heartbeat->stalls[blockIdx.x * kMostPeers + threadIdx.x];
    bool stalled = false;
    std::uint64_t word = 0;
    for (const long long start = clock64();;) {
      word = incoming.load(cuda::memory_order_acquire);
      if ((word & kFailed) != 0) break;
      if ((word & kValid) != 0 && static_cast<std::uint32_t>(word) == epoch_) break;
      if (clock64() - start < kPatience) continue;
      if (!stalled) __stwt(stall, launch_.tag | (epoch_ << 1 & 0xFFFFU) | 1U);
      stalled = true;
      word = __ldcg(&launch_.guard->failed);
      if (__ldcv(&launch_.heartbeat->give_up) != 0) word |= StatusData::kBroken;
      if (word == 0) continue;
      word |= kFailed;
      break;
    }
    if (stalled) __stwt(stall, std::uint64_t{0});
    return word;
  }

  const PeerLaunch& launch_;
  std::uint32_t epoch_;
};

}  // namespace mpx::detail::gpu
