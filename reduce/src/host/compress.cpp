// A compression, as passes and block conversions over tiles that stay in the first-level cache.
#include "host/loops.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace mpx::detail {
namespace {

constexpr std::size_t kTile = 2048;
static_assert(kTile % kWireBlock == 0);

std::byte* bytes_of(float* values) { return reinterpret_cast<std::byte*>(values); }

class Compressor {
 public:
  explicit Compressor(const Compression& job) : job_(job) {}

  bool run() {
    for (first_ = 0; first_ < job_.sum.count; first_ += count_) {
      count_ = std::min(kTile, job_.sum.count - first_);
      add_up();
      encode();
      if (job_.sum.sinks[0] != nullptr || job_.residuals.now != nullptr) decode();
    }
    return flagged_;
  }

 private:
  void add_up() {
    flagged_ |= reduce_tree({.sources = job_.sum.sources,
                             .accum = job_.sum.accum,
                             .factor = job_.sum.factor,
                             .sinks = {y_.data()},
                             .count = count_},
                            first_);
    const auto& [now, before, load, store, factors_at] = job_.residuals;
    if (now == nullptr) return;
    std::memcpy(before + first_, now + first_, count_ * sizeof(float));
    pass({.a = y(),
          .b = {bytes_of(now + first_), DType::fp32, load},
          .sinks = {bytes_of(y_.data())}});
  }

  void encode() {
    if (job_.to.scales != nullptr) {
      flagged_ |= encode_blocks(y_.data(), count_, job_.to.from(first_), /*keep_nonzero=*/false);
    } else if (job_.to.codes != nullptr) {
      pass({.a = y(), .b = {}, .out = job_.to.format.dtype, .sinks = {plain_codes()}});
    }
  }

  void decode() {
    Operand value = y();
    if (job_.to.scales != nullptr) {
      decode_blocks(job_.to.from(first_), count_, decoded_.data());
      value = {bytes_of(decoded_.data())};
    } else if (job_.to.codes != nullptr) {
      value = {plain_codes(), job_.to.format.dtype};
    }
    const DType out = job_.sum.out;
    auto* const sink = static_cast<std::byte*>(job_.sum.sinks[0]);
    std::byte* const output =
        sink != nullptr ? sink + first_ * width(out) : bytes_of(unwanted_.data());
    pass({.a = value, .b = {}, .factor = job_.late, .out = out, .sinks = {output}});
    if (job_.residuals.now == nullptr) return;

    // Two fused passes are faster than one general pass on mixed types.
    Operand given = {output, out, -1};
    if (out != DType::fp32) {
      pass({.a = {output, out}, .b = {}, .sinks = {bytes_of(decoded_.data())}});
      given = {bytes_of(decoded_.data()), DType::fp32, -1};
    }
    pass({.a = y(job_.late),
          .b = given,
          .factor = job_.residuals.store,
          .sinks = {bytes_of(job_.residuals.now + first_)}});
  }

  void pass(const Pass& work) { flagged_ |= run_pass(work, count_); }
  Operand y(float weight = 1) { return {bytes_of(y_.data()), DType::fp32, weight}; }
  [[nodiscard]] std::byte* plain_codes() const {
    return job_.to.codes + first_ * width(job_.to.format.dtype);
  }

  const Compression& job_;
  std::size_t first_ = 0;
  std::size_t count_ = 0;
  bool flagged_ = false;
  alignas(64) std::array<float, kTile> y_;
  std::array<float, kTile> decoded_;
  std::array<float, kTile> unwanted_;
};

}  // namespace

bool run_compression(const Compression& job) { return Compressor(job).run(); }

}  // namespace mpx::detail
