// This thread's floating-point control register.
#pragma once

#include <cstdint>

namespace mpx::test {

#if defined(__x86_64__)
inline std::uint64_t float_control() { return __builtin_ia32_stmxcsr() & ~0x3FU; }
inline void set_float_control(std::uint64_t word) {
  __builtin_ia32_ldmxcsr(static_cast<unsigned>(word));
}
inline constexpr std::uint64_t kFlushToZero = 0x8040;
#else
inline std::uint64_t float_control() { return __builtin_aarch64_get_fpcr64(); }
inline void set_float_control(std::uint64_t word) { __builtin_aarch64_set_fpcr64(word); }
inline constexpr std::uint64_t kFlushToZero = 1 << 24;
#endif

}  // namespace mpx::test
