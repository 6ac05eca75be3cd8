// Loading and storing a quad, four vectors of elements, at a time. Include tuned-inl.h to use
// these.

#if defined(MPX_REDUCE_QUAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_REDUCE_QUAD_INL_H
#undef MPX_REDUCE_QUAD_INL_H
#else
#define MPX_REDUCE_QUAD_INL_H
#endif

#include <cstddef>

#include "reduce/codec-inl.h"
#include "reduce/host/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

inline constexpr std::size_t kQuad = 4 * kLanes;

template <class V>
struct Four {
  V a, b, c, d;
};
using Quad = Four<Floats>;
using Codes = Four<Bits>;

// A function as an argument that is sure to be inlined.
#define MPX_INLINE(...)                                               \
  [&](const auto&... lanes) HWY_ATTR __attribute__((always_inline)) { \
    return __VA_ARGS__(lanes...);                                     \
  }

// Calls apply(vector...) for each of the four.
template <class Apply, class... Quads>
MPX_LANE auto each(const Apply& apply, const Quads&... x) {
  return Four<decltype(apply(x.a...))>{apply(x.a...), apply(x.b...), apply(x.c...), apply(x.d...)};
}

template <class T>
MPX_LANE const T* as(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}
template <class T>
MPX_LANE T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

MPX_LANE Quad operator+(const Quad& x, const Quad& y) {
  return {Add(x.a, y.a), Add(x.b, y.b), Add(x.c, y.c), Add(x.d, y.d)};
}
MPX_LANE Quad operator*(const Quad& x, Floats y) {
  return {Mul(x.a, y), Mul(x.b, y), Mul(x.c, y), Mul(x.d, y)};
}

template <DType T>
MPX_LANE bool in_range(const Quad& x) {
  const Bits most = Max(Max(magnitude(x.a), magnitude(x.b)), Max(magnitude(x.c), magnitude(x.d)));
  return !any(Gt(most, bits(Magnitudes<T>::kLargest)));
}

// Vector `index` of the quad at `from`.
template <std::size_t kWidth>
MPX_LANE Bits load_codes(const std::byte* from, std::size_t index) {
  using Element = hwy::UnsignedFromSize<kWidth>;
  const auto codes = hn::LoadU(hn::Rebind<Element, BitsTag>(), as<Element>(from) + index * kLanes);
  if constexpr (kWidth == 4) {
    return hn::BitCast(BitsTag(), codes);
  } else {
    return hn::PromoteTo(BitsTag(), codes);
  }
}

template <std::size_t kWidth>
MPX_LANE void store_codes(Bits codes, std::byte* to, std::size_t index) {
  using Element = hwy::UnsignedFromSize<kWidth>;
  const hn::Rebind<Element, BitsTag> tag;
  if constexpr (kWidth == 4) {
    hn::StoreU(hn::BitCast(tag, codes), tag, as<Element>(to) + index * kLanes);
  } else {
    const auto narrow = hn::TruncateTo(tag, hn::BitCast(UnsignedTag(), codes));
    hn::StoreU(narrow, tag, as<Element>(to) + index * kLanes);
  }
}

template <std::size_t kWidth>
MPX_LANE void store_codes(const Codes& codes, std::byte* to) {
#ifdef MPX_X86
  if constexpr (kWidth < 4) {
    const packing::Words ab = packing::pack(codes.a, codes.b);
    const packing::Words cd = packing::pack(codes.c, codes.d);
    if constexpr (kWidth == 2) {
      packing::store(packing::in_order<2>(ab), to);
      packing::store(packing::in_order<2>(cd), to + kQuad);
    } else {
      packing::store(packing::in_order<4>(packing::pack(ab, cd)), to);
    }
    return;
  }
#endif
  store_codes<kWidth>(codes.a, to, 0);
  store_codes<kWidth>(codes.b, to, 1);
  store_codes<kWidth>(codes.c, to, 2);
  store_codes<kWidth>(codes.d, to, 3);
}

// A Loader gives, and a Storer takes, values divided by its kUnit. That is a power of two, which
// callers fold into a product that they compute anyway.
template <DType T>
struct Loader {
  static constexpr float kUnit = 1;
  static MPX_LANE Quad load(const std::byte* from) {
    return {decode<T>(load_codes<width(T)>(from, 0)), decode<T>(load_codes<width(T)>(from, 1)),
            decode<T>(load_codes<width(T)>(from, 2)), decode<T>(load_codes<width(T)>(from, 3))};
  }
};

MPX_LANE Quad load_quad(const float* from) {
  return Loader<DType::fp32>::load(reinterpret_cast<const std::byte*>(from));
}

MPX_LANE void store_quad(const Quad& x, float* to) {
  store_codes<4>({as_bits(x.a), as_bits(x.b), as_bits(x.c), as_bits(x.d)},
                 reinterpret_cast<std::byte*>(to));
}

// store() writes to `first`, and to `second` unless that is null. If a value is not in range, or
// near its end, it writes nothing and returns false.
template <DType T>
struct Storer {
  static constexpr float kUnit = 1;
  static MPX_LANE bool store(const Quad& x, std::byte* first, std::byte* second) {
    if (!in_range<T>(x)) return false;
    const Codes codes = {encode_in_range<T>(x.a), encode_in_range<T>(x.b), encode_in_range<T>(x.c),
                         encode_in_range<T>(x.d)};
    store_codes<width(T)>(codes, first);
    if (second != nullptr) store_codes<width(T)>(codes, second);
    return true;
  }
};

// The load and the store of a pass from In to Out. The two may agree on any order of the lanes.
template <DType In, DType Out>
struct Passage {
  using Load = Loader<In>;
  using Store = Storer<Out>;
};

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
