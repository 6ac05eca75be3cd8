#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "handshake/handshake.hpp"
#include "mpx/counters.hpp"
#include "mpx/options.hpp"

namespace mpx::detail {

// Decides which calls are packed between hosts. All ranks decide alike.
//
// The automatic choice tries both ways on the program's own calls, which shows what the link, the
// processor and the data are worth together. Of every kPeriod calls that could be packed, the first
// kTrials go raw. If those were slow, as many are packed. The rest go the faster way.
class Packing {
 public:
  Packing(Compress mode, const Counters& counters) : mode_(mode), counters_(counters) {}

  [[nodiscard]] bool is_possible() const { return mode_ != Compress::off; }
  [[nodiscard]] bool is_on() const { return on_; }
  void count_saved(std::size_t bytes) { saved_ += bytes; }

  // Before a call's handshake.
  void plan(bool could_be_packed);
  // Once the ranks have agreed on it, or are about to.
  void start() {
    if (timed_) start_ = {Clock::now(), raw_bytes()};
  }
  // Collective, after the call. Returns whether the way of the coming calls has changed.
  bool finish(Handshake& handshake, int rank);
  [[nodiscard]] bool is_chosen() const { return chosen_; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr unsigned kTrials = 3;
  static constexpr unsigned kPeriod = 256;

  [[nodiscard]] std::uint64_t raw_bytes() const { return counters_.between_hosts.bytes + saved_; }

  Compress mode_;
  const Counters& counters_;
  bool on_ = false;
  bool timed_ = false;
  std::uint64_t saved_ = 0;
  std::pair<Clock::time_point, std::uint64_t> start_;
  unsigned calls_ = 0;  // In this period.
  bool tries_ = false;
  bool chosen_ = false;
  std::array<double, 2> fastest_ = {};  // Raw bytes a second: sent raw, and packed.
};

}  // namespace mpx::detail
