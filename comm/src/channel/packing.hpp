#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "handshake/handshake.hpp"
#include "mpx/options.hpp"

namespace mpx::detail {

// Decides which calls are packed between hosts. All ranks decide alike.
//
// The automatic choice tries both ways on the program's own calls, which shows what the link, the
// processor and the data are worth together. Of every kPeriod calls that could be packed, the first
// kTrials go raw. If those were slow, as many are packed. The rest go the faster way.
class Packing {
 public:
  explicit Packing(Compress mode) : mode_(mode) {}

  [[nodiscard]] bool is_possible() const { return mode_ != Compress::off; }
  [[nodiscard]] bool is_on() const { return on_; }
  // Such a call makes its handshake first, so that the wait for a late rank is not timed.
  [[nodiscard]] bool is_on_trial() const {
    return counted_ && calls_ < (tries_ ? 2 * kTrials : kTrials);
  }
  // The raw bytes of a round, in its busier direction.
  void count(std::size_t bytes) { moved_ += bytes; }

  // Before a call's handshake.
  void plan(bool could_be_packed);
  // After it.
  void start() {
    if (is_on_trial()) start_ = Clock::now();
    moved_ = 0;
  }
  // Collective, after the call. Returns whether is_chosen() has changed.
  bool finish(Handshake& handshake, int rank);
  [[nodiscard]] bool is_chosen() const { return chosen_; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr unsigned kTrials = 3;
  static constexpr unsigned kPeriod = 256;

  Compress mode_;
  bool on_ = false;
  bool counted_ = false;  // Whether this call is one of the period's.
  std::uint64_t moved_ = 0;
  Clock::time_point start_;
  unsigned calls_ = 0;  // In this period.
  bool tries_ = false;
  bool chosen_ = false;
  std::array<double, 2> fastest_ = {};  // Raw bytes per second: sent raw, and packed.
};

}  // namespace mpx::detail
