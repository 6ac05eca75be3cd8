#pragma once

#include <cstdint>

namespace mpx::detail {

// For its lifetime this thread rounds to nearest, keeps subnormals and traps on nothing. The
// caller's mode comes back afterwards. The control register is written only if it has to be.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(read()) {
    if (differs()) write((saved_ & ~kControlBits) | kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) write(saved_);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

  // The compiler may move arithmetic in registers across either end of the mode, but not across
  // this. Pass it the operands and the result.
  template <class T>
  static T settled(T value) {
    asm volatile("" : "+m"(value));
    return value;
  }

 private:
#if defined(__x86_64__)
  using Word = std::uint32_t;
  static constexpr Word kControlBits = 0xFFC0;  // MXCSR: FTZ, rounding, exception masks, DAZ.
  static constexpr Word kStandard = 0x1F80;
  static Word read() {
    Word word = 0;
    asm volatile("stmxcsr %0" : "=m"(word) : : "memory");
    return word;
  }
  static void write(Word word) { asm volatile("ldmxcsr %0" : : "m"(word) : "memory"); }
#elif defined(__aarch64__)
  using Word = std::uint64_t;
  static constexpr Word kControlBits = 0x07C89F07;  // FPCR: AHP, DN, FZ, rounding, FZ16, traps, AH.
  static constexpr Word kStandard = 0;
  static Word read() {
    Word word = 0;
    asm volatile("mrs %0, fpcr" : "=r"(word) : : "memory");
    return word;
  }
  static void write(Word word) { asm volatile("msr fpcr, %0" : : "r"(word) : "memory"); }
#else
#error "mpx supports x86-64 and aarch64"
#endif

  [[nodiscard]] bool differs() const { return (saved_ & kControlBits) != kStandard; }

  Word saved_;
};

// 1 / value in fp64, whatever the caller's floating-point mode.
inline double inverse_of(float value) {
  const StandardFloatMode mode;
  return StandardFloatMode::settled(1.0 / StandardFloatMode::settled(value));
}

}  // namespace mpx::detail
