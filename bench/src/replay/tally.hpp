#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

namespace mpx::bench {

// How results compare with their sums in fp64. It is made of doubles, to be summed over the ranks.
struct Tally {
  double error_squares = 0;  // These two are of the elements whose result is finite.
  double squares = 0;
  double nonzero = 0;  // Sums that are not zero,
  double flushed = 0;  // and how many of those came out as zero.
  double overflows = 0;

  void add(const Tally& other) {
    error_squares += other.error_squares;
    squares += other.squares;
    nonzero += other.nonzero;
    flushed += other.flushed;
    overflows += other.overflows;
  }

  [[nodiscard]] Tally in_units(double from, double to) const {
    const double factor = from == to ? 1 : (from / to) * (from / to);
    return {error_squares * factor, squares * factor, nonzero, flushed, overflows};
  }

  [[nodiscard]] bool all_overflowed() const { return overflows > 0 && nonzero == 0; }
  // Relative, in the L2 norm.
  [[nodiscard]] double error() const {
    return error_squares == 0 ? 0 : std::sqrt(error_squares / squares);
  }
  [[nodiscard]] double flushed_share() const { return flushed == 0 ? 0 : flushed / nonzero; }
};

// What one way to sum did to all tensors.
struct Record {
  struct Tensor {
    std::string name;
    Tally tally;
    bool flagged;
  };

  Tally total;
  std::size_t flagged_tensors = 0;
  double bytes = 0;           // Sent by all ranks,
  double crossing_bytes = 0;  // and of those, between hosts.
  std::vector<Tensor> worst;

  // The tensor's squares are of values in units of `amax`. Tensors that overflow are the worst, and
  // then those with the largest error.
  void add(const Tensor& tensor, double amax, std::size_t kept) {
    const double unit = std::max(unit_, amax);
    total = total.in_units(unit_, unit);
    total.add(tensor.tally.in_units(amax, unit));
    unit_ = unit;
    if (tensor.flagged) ++flagged_tensors;
    if (!tensor.flagged && tensor.tally.error() == 0) return;
    const auto badness = [](const Tensor& t) { return std::pair(t.flagged, t.tally.error()); };
    worst.insert(std::ranges::upper_bound(worst, badness(tensor), std::greater(), badness), tensor);
    if (worst.size() > kept) worst.pop_back();
  }

 private:
  double unit_ = 0;  // That of the total.
};

}  // namespace mpx::bench
