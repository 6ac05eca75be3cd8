// Storing a quad of moments, rounded stochastically.

#if defined(MPX_OPTIM_STOCHASTIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MPX_OPTIM_STOCHASTIC_INL_H
#undef MPX_OPTIM_STOCHASTIC_INL_H
#else
#define MPX_OPTIM_STOCHASTIC_INL_H
#endif

#include "kernels/adaptive-inl.h"
#include "reduce/host/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

// Stores the stochastic_code() of each element of a quad.
template <DType T, bool kSigned>
struct StochasticStorer {
  template <bool kFolded>
  static MPX_LANE void store(const Quad& x, const Codes& noise, const TileFactors& factors,
                             std::size_t element, std::byte* to) {
    store_codes<width(T)>(
        factors.map<T, kFolded>(element, MPX_INLINE(stochastic_code<T, kSigned>), x, noise), to);
  }
};

template <>
struct StochasticStorer<kInt8, true> {
  template <bool kFolded>
  static MPX_LANE void store(const Quad& x, const Codes& noise, const TileFactors& factors,
                             std::size_t element, std::byte* to) {
    const auto code = [](const Factors& f, Floats value, Bits own)
                          HWY_ATTR { return stochastic_int8(f.product(value), own); };
    store_codes<1>(factors.map<kInt8, kFolded>(element, code, x, noise), to);
  }
};

#ifdef MPX_X86

// The limit, the sign and the test for zero wait until the codes share a vector. The amax maps to
// the largest value or below, so limiting the code is the same as limiting the value.
template <DType T, bool kSigned>
requires(T == DType::e4m3fn || T == DType::e5m2) struct StochasticStorer<T, kSigned> {
  static MPX_LANE Bits biased_code(const Factors& factors, Floats value, Bits noise) {
    const Floats scaled = factors.product(value);
    return Magnitudes<T>::biased_stochastic(kSigned ? magnitude(scaled) : as_bits(scaled), noise);
  }

  template <bool kFolded>
  static MPX_LANE void store(const Quad& x, const Codes& noise, const TileFactors& factors,
                             std::size_t element, std::byte* to) {
    const Codes biased = factors.map<T, kFolded>(element, MPX_INLINE(biased_code), x, noise);
    const auto bias = packing::words(Magnitudes<T>::kCodeBias);
    const auto sizes = Min(packing::pack(Sub(packing::pack(biased.a, biased.b), bias),
                                         Sub(packing::pack(biased.c, biased.d), bias)),
                           packing::bytes(format_of(T).largest));
    const auto kinds =
        packing::pack_signed(packing::pack_signed(x.a, x.b), packing::pack_signed(x.c, x.d));
    const auto codes =
        kSigned ? packing::with_signs(sizes, kinds) : Max(sizes, Min(kinds, packing::bytes(1)));
    packing::store(packing::in_order<4>(codes), to);
  }
};

#endif

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
