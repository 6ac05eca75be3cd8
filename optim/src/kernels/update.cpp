// The optimizer's kernels on host memory, compiled for every Highway target.
#include "kernels/update.hpp"

#include <algorithm>
#include <cstring>

#include "state/formats.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cpp"
#include <hwy/foreach_target.h>

#include "kernels/adaptive_update-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

using UpdateTile = void (*)(const Holding&, const Coefficients&);

// Without amsgrad and with it.
constexpr auto kLoops = table_of_formats([](auto m, auto v, auto m_kept, auto v_kept) {
  return std::array<UpdateTile, 2>{update_tile<m, v, false>, update_tile<m_kept, v_kept, true>};
});

template <DType G>
HWY_NOINLINE void run_widened(UpdateTile loop, Holding tile, const Coefficients& coefficients) {
  HWY_ALIGN std::array<float, kLargestBlock + 2 * kUsualTile> wide;  // The loop prefetches beyond.
  const auto* const narrow = static_cast<const std::byte*>(tile.gradient);
  for (std::size_t i = 0; i < tile.count; i += kQuad) {
    prefetch<width(G)>(narrow, i);
    store_quad(Loader<G>::load(narrow + i * width(G)), &wide[i]);
  }
  tile.gradient = wide.data();
  tile.gradient_type = DType::fp32;
  loop(tile, coefficients);
}

void run_tile(UpdateTile loop, const Holding& tile, const Coefficients& coefficients) {
  const bool reads_bf16 = is_adaptive(tile.moments[kFirst].format.dtype);
  if (tile.gradient_type == DType::fp32 || (tile.gradient_type == DType::bf16 && reads_bf16))
    return loop(tile, coefficients);
  tile.gradient_type == DType::bf16 ? run_widened<DType::bf16>(loop, tile, coefficients)
                                    : run_widened<DType::fp16>(loop, tile, coefficients);
}

// Runs `loop` on fewer elements than a tile's unit, through copies that are padded with zeros.
HWY_NOINLINE void update_tail(UpdateTile loop, const Holding& tail, std::size_t unit,
                              const Coefficients& coefficients) {
  const std::size_t weight_bytes = width(tail.weights.dtype);
  const std::size_t gradient_bytes = width(tail.gradient_type);
  Padded gradient(tail.gradient, tail.count * gradient_bytes, unit * gradient_bytes);
  Padded master(tail.master, tail.count * tail.master_width(), unit * tail.master_width());
  Padded weights(tail.weights.data, tail.count * weight_bytes, unit * weight_bytes);
  std::array<PaddedBlocks, 3> moments;
  Holding tile = {unit,
                  {weights.data(), unit, tail.weights.dtype},
                  master.data(),
                  gradient.data(),
                  {},
                  tail.moment_count,
                  tail.format,
                  tail.gradient_type,
                  tail.has_remainder};
  for (std::size_t i = 0; i < tail.moment_count; ++i)
    tile.moments[i] = moments[i].fetch(tail.moments[i], tail.count, unit);
  run_tile(loop, tile, coefficients);
  weights.put_back();
  master.put_back();  // Last, since fp32 weights are their own master.
  for (std::size_t i = 0; i < tail.moment_count; ++i) moments[i].put_back();
}

void update_part(const Holding& part, const Coefficients& coefficients) {
  const UpdateTile loop =
      kLoops[static_cast<std::size_t>(part.format)][part.moment_count > kMaximum ? 1 : 0];
  const std::size_t unit = tile_unit(part.moments[kFirst].format.block_size);
  const std::size_t size = tile_size(part.moments[kFirst].format.block_size);
  const std::size_t whole = part.count / unit * unit;
  for (std::size_t first = 0; first < whole; first += size) {
    run_tile(loop, part.slice(first, std::min(size, whole - first)), coefficients.from(first));
  }
  if (whole == part.count) return;
  update_tail(loop, part.slice(whole, part.count - whole), unit, coefficients.from(whole));
}

template <DType W>
void refresh_quads(float* master, const std::byte* weights, std::size_t count) {
  for (std::size_t i = 0; i < count; i += kQuad) {
    refresh_quad<W>(master + i, weights + i * width(W));
  }
}

void refresh_part(const Holding& part) {
  const auto refresh =
      part.weights.dtype == DType::bf16 ? refresh_quads<DType::bf16> : refresh_quads<DType::fp16>;
  const std::size_t whole = part.count / kQuad * kQuad;
  refresh(as<float>(part.master), static_cast<const std::byte*>(part.weights.data), whole);
  const std::size_t rest = part.count - whole;
  const std::size_t size = width(part.weights.dtype);
  Padded master(as<float>(part.master) + whole, rest * sizeof(float), kQuad * sizeof(float));
  Padded weights(static_cast<const std::byte*>(part.weights.data) + whole * size, rest * size,
                 kQuad * size);
  refresh(as<float>(master.data()), weights.data(), kQuad);
  master.put_back();
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::detail {

HWY_EXPORT(update_part);
HWY_EXPORT(refresh_part);

namespace {

class HostUpdater final : public Updater {
 public:
  void update(const Holding& part, const Coefficients& coefficients, Stream /*stream*/) override {
    HWY_DYNAMIC_DISPATCH(update_part)(part, coefficients);
  }

  void refresh_master(const Holding& part, Stream /*stream*/) override {
    if (part.has_whole_master()) HWY_DYNAMIC_DISPATCH(refresh_part)(part);
  }

  void add_powers(const Holding& part, bool squares, ExactSum* sum, Stream stream) override {
    for (std::size_t first = 0; first < part.count; first += kNormBlock) {
      const ConstBuffer block =
          slice(part.gradients(), first, std::min(kNormBlock, part.count - first));
      double own = 0;
      host_kernels().measure({source_of(block), block.count, squares ? 2.0 : 1.0, nullptr, &own},
                             stream);
      for (unsigned d = 0; d < ExactSum::kDigits; ++d) sum->digits[d] += ExactSum::digit_of(own, d);
    }
  }

  void flush() override {}
};

}  // namespace

std::unique_ptr<Updater> make_host_updater() { return std::make_unique<HostUpdater>(); }

}  // namespace mpx::detail
#endif
