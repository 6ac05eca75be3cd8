#include "reduce/host/quantizer.hpp"

#include <bit>
#include <string>

#include "reduce/arguments.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host/quantizer.cpp"
#include <hwy/foreach_target.h>

#include "reduce/host/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

template <DType T>
bool encode_tile(const float* values, std::size_t count, const Quantized& to, bool keep_nonzero) {
  TileFactors factors(to.format.block_size);
  const bool flagged =
      is_scaled(T) && write_scales(values, to.format.block_size, count, to, factors);
  const auto code = [](const Factors& f, Floats value)
                        HWY_ATTR { return signed_code<T>(nearest_code<T>(f.size(value)), value); };
  const Bits mask = bits(keep_nonzero ? kMagnitudeBits : 0);
  const auto careful_code = [&](const Factors& f, Floats value) HWY_ATTR {
    return signed_code<T>(nonzero_code(nearest_code<T>(f.size(value)), And(as_bits(value), mask)),
                          value);
  };
  std::byte* const codes = to.codes;
  const bool usual = factors.foldable() && !keep_nonzero;
  for (std::size_t i = 0; usual && i < count; i += kQuad)
    store_codes<width(T)>(factors.map<T, /*kFolded=*/true>(i, code, load_quad(values + i)),
                          codes + i * width(T));
  for (std::size_t i = 0; !usual && i < count; i += kQuad)
    store_codes<width(T)>(factors.map<T, /*kFolded=*/false>(i, careful_code, load_quad(values + i)),
                          codes + i * width(T));
  return flagged;
}

template <DType T>
void decode_tile(const Quantized& from, std::size_t count, float* values) {
  TileFactors factors(from.format.block_size);
  if (is_scaled(T)) read_scales<T>(from, count, 1, factors);
  const auto value = [](const Factors& f, Floats code)
                         HWY_ATTR { return copy_sign(f.size(code), code); };
  const std::byte* const codes = from.codes;
  const auto load = [&](std::size_t i)
                        HWY_ATTR { return FiniteLoader<T>::load(codes + i * width(T)); };
  const bool usual = factors.foldable();
  for (std::size_t i = 0; usual && i < count; i += kQuad)
    store_quad(factors.map<T, /*kFolded=*/true>(i, value, load(i)), values + i);
  for (std::size_t i = 0; !usual && i < count; i += kQuad)
    store_quad(factors.map<T, /*kFolded=*/false>(i, value, load(i)), values + i);
}

struct TileLoops {
  bool (*encode)(const float*, std::size_t, const Quantized&, bool);
  void (*decode)(const Quantized&, std::size_t, float*);
};

template <DType... kTypes>
constexpr std::array<TileLoops, kDTypes> loops_of() {
  std::array<TileLoops, kDTypes> loops{};
  ((loops[index_of(kTypes)] = {encode_tile<kTypes>, decode_tile<kTypes>}), ...);
  return loops;
}
constexpr auto kTileLoops = loops_of<DType::fp32, DType::bf16, DType::fp16, DType::e4m3fn,
                                     DType::e5m2, DType::hif8, kInt8>();

bool encode_tiles(const float* values, std::size_t count, const Quantized& to, bool keep_nonzero) {
  const auto encode = kTileLoops[index_of(to.format.dtype)].encode;
  const std::size_t unit = tile_unit(to.format.block_size);
  const std::size_t tile = tile_size(to.format.block_size);
  const std::size_t whole = count / unit * unit;
  bool flagged = false;
  for (std::size_t first = 0; first < whole; first += tile) {
    flagged |= encode(values + first, std::min(tile, whole - first), to.from(first), keep_nonzero);
  }
  if (whole == count) return flagged;
  Padded padded(values + whole, (count - whole) * sizeof(float), unit * sizeof(float));
  PaddedBlocks tail;
  flagged |= encode(as<float>(padded.data()), unit, tail.fetch(to.from(whole), count - whole, unit),
                    keep_nonzero);
  tail.put_back();
  return flagged;
}

void decode_tiles(const Quantized& from, std::size_t count, float* values) {
  const auto decode = kTileLoops[index_of(from.format.dtype)].decode;
  const std::size_t unit = tile_unit(from.format.block_size);
  const std::size_t tile = tile_size(from.format.block_size);
  const std::size_t whole = count / unit * unit;
  for (std::size_t first = 0; first < whole; first += tile) {
    decode(from.from(first), std::min(tile, whole - first), values + first);
  }
  if (whole == count) return;
  Padded padded(values + whole, (count - whole) * sizeof(float), unit * sizeof(float));
  PaddedBlocks tail;
  decode(tail.fetch(from.from(whole), count - whole, unit), unit, as<float>(padded.data()));
  padded.put_back();
}

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::detail {

HWY_EXPORT(encode_tiles);
HWY_EXPORT(decode_tiles);

void check_block_size(std::size_t block_size) {
  if (std::has_single_bit(block_size) && block_size >= kMxBlock && block_size <= kLargestBlock)
    return;
  reject("block_size is " + std::to_string(block_size) + ", but must be a power of two from " +
         std::to_string(kMxBlock) + " to " + std::to_string(kLargestBlock));
}

BlockFormat completed(BlockFormat format) {
  if (format.scale != BlockScale::amax) format.block_size = kMxBlock;
  if (format.target != 0) return format;
  format.target = format.dtype == DType::hif8 ? 15 : largest_code(format.dtype);
  return format;
}

bool encode_blocks(const float* values, std::size_t count, const Quantized& to, bool keep_nonzero) {
  return HWY_DYNAMIC_DISPATCH(encode_tiles)(values, count, to, keep_nonzero);
}

void decode_blocks(const Quantized& from, std::size_t count, float* values) {
  HWY_DYNAMIC_DISPATCH(decode_tiles)(from, count, values);
}

}  // namespace mpx::detail
#endif
