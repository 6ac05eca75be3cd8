#include "state/values.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "mpx/local.hpp"
#include "state/formats.hpp"
// No step runs these, so they take the kernels' arithmetic in one lane of the baseline target.
#include "kernels/adamw-inl.h"
#include "kernels/adaptive-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail {
namespace {

namespace lane = HWY_NAMESPACE;
using hwy::HWY_NAMESPACE::GetLane;

// Calls visit(first, count) for chunks of whole blocks, whatever their size.
template <class Visit>
void by_chunks(std::size_t count, const Visit& visit) {
  constexpr std::size_t kChunk = std::size_t{1} << 16;
  for (std::size_t first = 0; first < count; first += kChunk)
    visit(first, std::min(kChunk, count - first));
}

// A chunk of a moment, on the host.
class StagedMoment {
 public:
  StagedMoment(const Quantized& whole, std::size_t first, std::size_t count, Kernels& kernels)
      : origin_(whole.from(first)),
        count_(count),
        kernels_(kernels),
        codes_(code_bytes() / sizeof(float) + 1),
        scales_(blocks_in(whole.format, count)) {}

  StagedMoment& fetch() {
    kernels_.download(codes_.data(), origin_.codes, code_bytes());
    kernels_.download(scales_.data(), origin_.scales, scale_bytes(origin_.format, count_));
    return *this;
  }
  void put_back() {
    kernels_.upload(origin_.codes, codes_.data(), code_bytes());
    kernels_.upload(origin_.scales, scales_.data(), scale_bytes(origin_.format, count_));
  }
  Quantized blocks() {
    return {origin_.format, reinterpret_cast<std::byte*>(codes_.data()),
            reinterpret_cast<std::byte*>(scales_.data())};
  }

  // The rest is for adaptive8's second moment.
  lane::Bits rung(std::size_t i) {
    return ladder_of(i).rung_of(lane::bits(std::to_integer<int>(blocks().codes[i])));
  }
  void set_rungs(std::span<const float> values) {
    const std::size_t size = origin_.format.block_size;
    for (std::size_t block = 0; block < scales_.size(); ++block) {
      lane::Bits low = lane::bits(0);
      lane::Bits high = lane::bits(0);
      for (std::size_t i = block * size; i < std::min(count_, (block + 1) * size); ++i) {
        low = Max(low, lane::smallness(size_of(values[i])));
        high = Max(high, size_of(values[i]));
      }
      scales_[block] = GetLane(lane::Ladder::scale_for(low, high, /*negligible=*/lane::bits(0)));
    }
    for (std::size_t i = 0; i < count_; ++i) {
      const lane::Ladder ladder = ladder_of(i);
      const lane::Bits rung =
          ladder.rounded(size_of(values[i]), lane::shift_right<1>(ladder.step()));
      blocks().codes[i] = static_cast<std::byte>(GetLane(ladder.code_of(rung)));
    }
  }

 private:
  static lane::Bits size_of(float value) { return lane::second_size(lane::floats(value)); }
  [[nodiscard]] lane::Ladder ladder_of(std::size_t i) const {
    return lane::Ladder::of(lane::bits(scales_[i >> std::countr_zero(origin_.format.block_size)]));
  }
  [[nodiscard]] std::size_t code_bytes() const { return count_ * width(origin_.format.dtype); }

  Quantized origin_;
  std::size_t count_;
  Kernels& kernels_;
  std::vector<float> codes_;
  std::vector<std::int32_t> scales_;
};

void decode_first(StagedMoment& first, StagedMoment& second, std::span<float> values) {
  decode_blocks(first.blocks(), values.size(), values.data());
  restore_amaxes(first.blocks(), values);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] *= GetLane(lane::rough_root(second.rung(i)));
}

void encode_first(std::vector<float> values, StagedMoment& second, StagedMoment& first) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::clamp(values[i] * GetLane(lane::inverse_rough_root(second.rung(i))), -kLargest,
                           kLargest);
  encode_blocks(values.data(), values.size(), first.blocks(), /*keep_nonzero=*/false);
}

}  // namespace

void load_masters(const Holding& part, float* values, Kernels& kernels) {
  if (!part.has_remainder) return kernels.download(values, part.master, part.count * sizeof(float));
  by_chunks(part.count, [&](std::size_t first, std::size_t count) {
    const Holding chunk = part.slice(first, count);
    std::vector<std::uint16_t> weights(count);
    std::vector<std::uint16_t> remainders(count);
    kernels.download(weights.data(), chunk.weights.data, 2 * count);
    kernels.download(remainders.data(), chunk.master, 2 * count);
    for (std::size_t i = 0; i < count; ++i)
      values[first + i] =
          GetLane(lane::joined_master(lane::bits(weights[i]), lane::bits(remainders[i])));
  });
}

void store_masters(const float* values, const Holding& part, Kernels& kernels) {
  if (!part.has_remainder) kernels.upload(part.master, values, part.count * sizeof(float));
  if (part.weights.dtype == DType::fp32) return;
  by_chunks(part.count, [&](std::size_t first, std::size_t count) {
    const Holding chunk = part.slice(first, count);
    std::vector<std::uint16_t> codes(count);
    mpx::convert(ConstBuffer{values + first, count},
                 Buffer{codes.data(), count, part.weights.dtype});
    kernels.upload(chunk.weights.data, codes.data(), 2 * count);
    if (!part.has_remainder) return;
    for (std::size_t i = 0; i < count; ++i) {
      codes[i] = static_cast<std::uint16_t>(
          GetLane(lane::remainder_of(lane::floats(values[first + i]), lane::bits(codes[i]))));
    }
    kernels.upload(chunk.master, codes.data(), 2 * count);
  });
}

void clear_remainders(const Holding& part, Kernels& kernels) {
  by_chunks(part.count, [&](std::size_t first, std::size_t count) {
    kernels.upload(part.slice(first, count).master, std::vector<std::uint16_t>(count).data(),
                   2 * count);
  });
}

void load_moment(const Moments& from, std::size_t moment, std::span<float> values,
                 Kernels& kernels) {
  by_chunks(values.size(), [&](std::size_t first, std::size_t count) {
    const std::span chunk = values.subspan(first, count);
    StagedMoment own(from[moment], first, count, kernels);
    own.fetch();
    if (!is_adaptive(from[moment].format.dtype))
      return decode_blocks(own.blocks(), count, chunk.data());
    if (moment == kFirst)
      return decode_first(own, StagedMoment(from[kSecond], first, count, kernels).fetch(), chunk);
    for (std::size_t i = 0; i < count; ++i) chunk[i] = std::bit_cast<float>(GetLane(own.rung(i)));
  });
}

void store_moment(std::span<const float> values, std::size_t moment, const Moments& to,
                  Kernels& kernels) {
  by_chunks(values.size(), [&](std::size_t first, std::size_t count) {
    const std::span chunk = values.subspan(first, count);
    StagedMoment own(to[moment], first, count, kernels);
    if (!is_adaptive(to[moment].format.dtype)) {
      encode_blocks(chunk.data(), count, own.blocks(), /*keep_nonzero=*/moment != kFirst);
    } else if (moment == kFirst) {
      encode_first({chunk.begin(), chunk.end()},
                   StagedMoment(to[kSecond], first, count, kernels).fetch(), own);
    } else {
      StagedMoment dependent(to[kFirst], first, count, kernels);
      std::vector<float> kept(count);
      decode_first(dependent.fetch(), own.fetch(), kept);
      own.set_rungs(chunk);
      encode_first(std::move(kept), own, dependent);
      dependent.put_back();
    }
    own.put_back();
  });
}

void restore_amaxes(const Quantized& moment, std::span<float> values) {
  const std::size_t size = moment.format.block_size;
  for (std::size_t first = 0; first < values.size(); first += size) {
    const float amax = reinterpret_cast<const float*>(moment.scales)[first / size];
    for (float& value : values.subspan(first, std::min(size, values.size() - first))) {
      if (std::abs(value) >= amax * (1 - 0x1p-20F)) value = std::copysign(amax, value);
    }
  }
}

}  // namespace mpx::detail
HWY_AFTER_NAMESPACE();
