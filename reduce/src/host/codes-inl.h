// The loops that work on elements in their own width, with no conversion to fp32.

#if defined(MPX_REDUCE_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_CODES_INL_H
#undef MPX_REDUCE_CODES_INL_H
#else
#define MPX_REDUCE_CODES_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "host/pass.hpp"
#include "reduce/host/tuned-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// Takes whole vectors from `begin`, and returns the index of the first element left.
template <class Tag>
MPX_LANE std::size_t integer_loop(Tag tag, const Pass& pass, std::size_t begin, std::size_t end) {
  using T = hn::TFromD<Tag>;
  const T* const a = as<T>(pass.a.data);
  const T* const b = as<T>(pass.b.data);
  const auto [first, second] = pass.sinks;
  const Op op = pass.op;
  std::size_t i = begin;
  for (; i + hn::Lanes(tag) <= end; i += hn::Lanes(tag)) {
    auto x = hn::LoadU(tag, a + i);
    if (b != nullptr) {
      const auto y = hn::LoadU(tag, b + i);
      x = op == Op::max ? Max(x, y) : op == Op::min ? Min(x, y) : Add(x, y);
    }
    hn::StoreU(x, tag, as<T>(first) + i);
    if (second != nullptr) hn::StoreU(x, tag, as<T>(second) + i);
  }
  return i;
}

template <class T>
void integer_pass(const Pass& pass, std::size_t count) {
  const std::size_t done = integer_loop(hn::ScalableTag<T>(), pass, 0, count);
  integer_loop(hn::CappedTag<T, 1>(), pass, done, count);
}

inline void stream_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  const hn::CappedTag<std::uint8_t, kLine> tag;
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  const std::size_t tail = bytes - (bytes - head) % kLine;
  std::memcpy(to, from, head);
  for (std::size_t i = head; i < tail; i += hn::Lanes(tag)) {
    hn::Stream(hn::LoadU(tag, as<std::uint8_t>(from + i)), tag, as<std::uint8_t>(to + i));
  }
  std::memcpy(to + tail, from + tail, bytes - tail);
}

// Takes whole vectors from `index`, and moves it past them.
template <DType T, class Tag>
MPX_LANE bool scan_loop(Tag tag, const std::byte* data, std::size_t& index, std::size_t end) {
  using Code = hn::TFromD<Tag>;
  constexpr Format kFormat = format_of(T);
  auto found = hn::FirstN(tag, 0);
  for (; index + hn::Lanes(tag) <= end; index += hn::Lanes(tag)) {
    const auto code = hn::LoadU(tag, as<Code>(data) + index);
    const auto size = And(code, hn::Set(tag, static_cast<Code>(kFormat.magnitude_mask())));
    if constexpr (kFormat.has_negative_zero()) {
      found = Or(found, Gt(size, hn::Set(tag, static_cast<Code>(kFormat.largest))));
    } else {
      found = Or(found, Eq(code, hn::Set(tag, static_cast<Code>(kFormat.nan))));
      found = Or(found, Eq(size, hn::Set(tag, static_cast<Code>(kFormat.inf))));
    }
  }
  return !hn::AllFalse(tag, found);
}

template <DType T>
bool scan_type(const std::byte* data, std::size_t count) {
  using Code = hwy::SignedFromSize<width(T)>;
  std::size_t index = 0;
  return scan_loop<T>(hn::ScalableTag<Code>(), data, index, count) ||
         scan_loop<T>(hn::CappedTag<Code, 1>(), data, index, count);
}

inline constexpr auto kScans = table_of_floats<bool (*)(const std::byte*, std::size_t)>(
    [](auto type) { return scan_type<type>; });

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
