// A collective call with made-up data. Any rank can compute any input or result from the seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mpx/buffer.hpp"
#include "mpx/options.hpp"
#include "oracle/contract.hpp"

namespace mpx::oracle {

enum class Collective : std::uint8_t { allreduce, reduce_scatter, allgather, broadcast };

std::span<const Collective> all_collectives();
std::string_view to_string(Collective collective);
bool reduces(Collective collective);
// Whether each rank has a slice of its own.
bool is_sliced(Collective collective);

enum class Pattern : std::uint8_t {
  uniform,   // In [-1, 1], or narrower where an 8-bit sum could overflow. Integers are tiny.
  wide,      // Every binade from the smallest subnormal up to where a sum could overflow.
  ordered,   // Two large values that cancel, among values about the size of their last place.
  gaussian,  // As gradients are. It is cut off at uniform's range, which is 4 standard deviations.
  any_bits,  // Every code, inf and NaN too.
  // Uniform, but for one element:
  one_inf,       // on one rank, or NaN in a format with no inf;
  one_nan,       // on one rank;
  one_overflow,  // where every rank has the largest value.
};

// A prime, so that a misplaced chunk is unlikely to land on a copy of its own values.
inline constexpr std::size_t kPrimePeriod = 65521;

// One input and its output.
struct BufferSpec {
  std::size_t count = 0;                 // Of the whole vector.
  std::vector<std::size_t> counts = {};  // By rank, if the slices are not equal.
  DType in = DType::fp32;
  DType out = DType::fp32;
  Pattern pattern = Pattern::uniform;
  std::uint64_t seed = 0;
  bool multipliers = false;  // They differ between ranks, and some ranks have none.
  // The data repeats after this many elements, which bounds the cost of checking it.
  std::size_t period = std::numeric_limits<std::size_t>::max();
};

struct Problem {
  Collective collective = Collective::allreduce;
  int ranks = 1;
  std::vector<BufferSpec> buffers = {};
  Op op = Op::sum;
  DType accum = DType::fp32;
  double scale = 1;
  Wire wire = Wire::exact;
  int root = 0;
  bool check_inf = false;
  bool in_place = false;    // For the buffers whose two types have one width.
  bool misaligned = false;  // Each rank's buffers start at another offset.
  Memory memory = Memory::host;

  [[nodiscard]] bool lossy() const { return wire != Wire::exact && ranks > 1; }
};

std::string describe(const Problem& problem);

// A good hash of two words.
std::uint64_t mix(std::uint64_t a, std::uint64_t b);

struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
};

// The inputs and results of one buffer of a problem. Positions are in the whole vector.
class Data {
 public:
  Data(const Problem& problem, const BufferSpec& spec);

  [[nodiscard]] const BufferSpec& spec() const { return spec_; }
  [[nodiscard]] const Arithmetic& arithmetic() const { return arithmetic_; }
  // What a rank's input and output hold.
  [[nodiscard]] Span given(int rank) const;
  [[nodiscard]] Span kept(int rank) const;

  [[nodiscard]] Code input(int rank, std::size_t position) const;
  [[nodiscard]] float multiplier(int rank) const;
  // The inputs that a result is made from. Valid until the next call.
  std::span<const Term> terms(std::size_t position);
  Rounded expected(std::size_t position);

 private:
  [[nodiscard]] float random_value(int rank, std::uint64_t element, std::uint64_t random) const;

  Collective collective_;
  int ranks_;
  int root_;
  bool check_inf_;
  BufferSpec spec_;
  Arithmetic arithmetic_;
  std::vector<std::size_t> bounds_;
  float amplitude_ = 1;
  int lowest_exponent_ = 0;
  int highest_exponent_ = 0;
  std::size_t odd_position_ = 0;  // Where the one_* patterns differ from uniform.
  int odd_rank_ = 0;
  std::vector<Term> terms_;
};

}  // namespace mpx::oracle
