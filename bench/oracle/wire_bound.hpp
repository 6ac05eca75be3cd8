// What a lossy wire may give, as an interval for each element.
//
// An encoding moves a value by a bounded amount. Adding, scaling and rounding never change
// the order of two values, so running the contract on the ends of intervals bounds its result.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "mpx/communicator.hpp"
#include "oracle/problem.hpp"

namespace mpx::oracle {

// The longest block of any wire.
inline constexpr std::size_t kWireBlock = 128;

using Senders = std::vector<std::vector<int>>;

// The ranks of each host, with the hosts in the order of their first ranks.
Senders ranks_by_host(const Communicator& comm);

// The ranks whose inputs are summed before they are encoded: those of each host, or each alone.
Senders senders_of(const Communicator& comm);

struct Interval {
  double low = 0;
  double high = 0;
};

struct BlockBounds {
  std::vector<Interval> elements;  // Empty where something may overflow, and anything goes.
  bool must_flag = false;
};

class WireBound {
 public:
  WireBound(const Problem& problem, const BufferSpec& spec, Senders senders);

  [[nodiscard]] const Senders& senders() const { return senders_; }

  // The block that a position lies in. Blocks start anew in each slice.
  [[nodiscard]] Span block_at(std::size_t position) const;
  const BlockBounds& bounds(Span block);

 private:
  using Intervals = std::vector<Interval>;

  BlockBounds derive(Span block);
  Intervals host_sums(Span block, const std::vector<int>& ranks, bool& flagged) const;
  [[nodiscard]] bool encode(Intervals& values) const;
  [[nodiscard]] bool add_up(const std::vector<Intervals>& terms, Intervals& sums) const;

  Collective collective_;
  Wire wire_;
  Data data_;
  Senders senders_;
  std::vector<std::size_t> edges_;  // Of the slices.
  float early_ = 1;                 // The factors before and after the way back.
  float late_ = 1;
  std::map<std::pair<std::size_t, std::size_t>, BlockBounds> known_;  // By phase and length.
};

}  // namespace mpx::oracle
