// Compiles the loops for every Highway target, and picks one at run time.
#include "host/pass.hpp"

#include "mpx/local.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host/pass.cpp"
#include <hwy/foreach_target.h>

#include "host/codes-inl.h"
#include "host/pass-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mpx::detail::HWY_NAMESPACE {

bool any_pass(const Pass& pass, std::size_t count) {
  if (!is_integer(pass.out)) return float_pass(pass, count);
  if (pass.out == DType::int32) {
    integer_pass<std::int32_t>(pass, count);
  } else {
    integer_pass<std::uint8_t>(pass, count);
  }
  return false;
}

bool round_all(float* values, std::size_t count, DType dtype) {
  const std::size_t padded = hwy::RoundUpTo(count, kQuad);
  std::fill(values + count, values + padded, 0.0F);
  return kLoops[index_of(dtype)].round(values, padded);
}

bool scan(const std::byte* data, DType dtype, std::size_t count) {
  return !is_integer(dtype) && kScans[index_of(dtype)](data, count);
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace mpx::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mpx::detail {

[[maybe_unused]] constexpr std::size_t kLongPass = 8192;

HWY_EXPORT(any_pass);
HWY_EXPORT(round_all);
HWY_EXPORT(scan);
HWY_EXPORT(stream_bytes);
HWY_EXPORT(target_name);

// Intel's processors before Sapphire Rapids stall for tens of microseconds when 512-bit arithmetic
// starts after a pause. A long sum of wide types waits for memory, and gains nothing in return.
bool run_pass(const Pass& pass, std::size_t count) {
#if HWY_TARGETS & HWY_AVX2
  if (count >= kLongPass && pass.b.data != nullptr && width(pass.a.dtype) > 1 &&
      width(pass.out) > 1) {
    static const bool stalls = __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f") &&
                               !__builtin_cpu_supports("avxvnni");
    if (stalls) return N_AVX2::any_pass(pass, count);
  }
#endif
  return HWY_DYNAMIC_DISPATCH(any_pass)(pass, count);
}

bool round_values(float* values, std::size_t count, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(round_all)(values, count, dtype);
}

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(stream_bytes)(to, from, bytes);
}

bool has_non_finite(const std::byte* data, DType dtype, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(scan)(data, dtype, count);
}

}  // namespace mpx::detail

std::string_view mpx::simd_target() {
  using namespace detail;  // The macro names each target's namespace without qualification.
  return HWY_DYNAMIC_DISPATCH(target_name)();
}
#endif
