#include "oracle/numbers.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace mpx::oracle {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The value of a code without its sign, were none set aside for inf and NaN.
double binary_value(Code code, int mantissa_bits, int bias) {
  const int exponent = static_cast<int>(code >> mantissa_bits);
  const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

double hif8_value(Code code) {
  if (code < 8) return code == 0 ? 0 : std::ldexp(1, static_cast<int>(code) - 23);
  const int exponent_bits = code >= 0x60   ? 4
                            : code >= 0x40 ? 3
                            : code >= 0x20 ? 2
                            : code >= 0x10 ? 1
                                           : 0;
  const int mantissa_bits = std::min(3, 5 - exponent_bits);
  int exponent = 0;
  if (exponent_bits > 0) {
    const int leading = 1 << (exponent_bits - 1);
    const int field = static_cast<int>(code >> mantissa_bits) % (2 * leading);
    exponent = (field >= leading ? -1 : 1) * (leading + field % leading);
  }
  return std::ldexp(1 + std::ldexp(code % (1U << mantissa_bits), -mantissa_bits), exponent);
}

struct Definition {
  Code sign;
  double (*magnitude)(Code);
  double largest;
  double beyond;  // The value that would follow the largest.
  Code inf;       // 0 if there is none.
  Code nan;       // Likewise. If it is `sign`, there is no -0.
  bool ties_away;
  int precision;
};

// From fp16 on, in the order of DType.
constexpr std::array<Definition, 7> kDefinitions = {{
    {0x8000, [](Code c) { return binary_value(c, 10, 15); }, 65504, 65536, 0x7C00, 0x7E00, false,
     11},
    {0x8000, [](Code c) { return binary_value(c, 7, 127); }, 0x1.FEp127, 0x1p128, 0x7F80, 0x7FC0,
     false, 8},
    {0x80, [](Code c) { return binary_value(c, 3, 7); }, 448, 480, 0, 0x7F, false, 4},
    {0x80, [](Code c) { return binary_value(c, 2, 15); }, 57344, 65536, 0x7C, 0x7E, false, 3},
    {0x80, [](Code c) { return binary_value(c, 3, 8); }, 240, 256, 0, 0x80, false, 4},
    {0x80, [](Code c) { return binary_value(c, 3, 15); }, 1.875, 2, 0, 0, true, 4},
    {0x80, hif8_value, 32768, 49152, 0x6F, 0x80, true, 4},
}};

// A format of at most 16 bits, as the list of its values.
class Ladder {
 public:
  explicit Ladder(const Definition& format)
      : definition(format), values(2 * std::size_t{format.sign}) {
    for (Code code = 0; code < format.sign; ++code) {
      double value = format.magnitude(code);
      if (value <= format.largest) {
        rungs.push_back({value, code});
      } else {
        value = code == format.inf ? kInf : kNan;
      }
      values[code] = value;
      values[code + format.sign] = -value;
    }
    if (format.nan == format.sign) values[format.sign] = kNan;
    std::sort(rungs.begin(), rungs.end(), [](Rung a, Rung b) { return a.value < b.value; });
    rungs.push_back({format.beyond, rungs.back().code + 1});
    for (std::uint32_t upper = 0, rung = 0; upper < starts_.size(); ++upper) {
      starts_[upper] = rung = climb(rung, std::bit_cast<float>(upper << 16));
    }
  }

  [[nodiscard]] Rounded round(float value) const {
    const Code top = rungs[rungs.size() - 2].code;
    if (std::isnan(value)) return {definition.nan != 0 ? definition.nan : top, true};
    if (std::isinf(value) && definition.inf == 0 && definition.nan != 0)
      return {definition.nan, true};

    const float size = std::fabs(value);
    std::uint32_t rung = climb(starts_[std::bit_cast<std::uint32_t>(size) >> 16], size);
    const double middle = (rungs[rung].value + rungs[rung + 1].value) / 2;
    const bool tie_goes_up = definition.ties_away || rungs[rung].code % 2 == 1;
    rung += static_cast<std::uint32_t>(size > middle) +
            (static_cast<std::uint32_t>(size == middle) & static_cast<std::uint32_t>(tie_goes_up));

    const bool overflow = rung == rungs.size() - 1;
    const Code code = !overflow ? rungs[rung].code : definition.inf != 0 ? definition.inf : top;
    const Code sign = std::bit_cast<Code>(value) / 0x80000000 * definition.sign;
    return {code == 0 && definition.nan == definition.sign ? 0 : code + sign, overflow};
  }

  struct Rung {
    double value;
    Code code;
  };
  const Definition& definition;
  std::vector<double> values;  // By code.
  std::vector<Rung> rungs;     // The finite values from 0 up, then the one beyond.

 private:
  // The highest finite rung that is not above `size`, searching up from `rung`.
  [[nodiscard]] std::uint32_t climb(std::uint32_t rung, float size) const {
    while (rung + 2 < rungs.size() && rungs[rung + 1].value <= size) ++rung;
    return rung;
  }

  std::vector<std::uint32_t> starts_ = std::vector<std::uint32_t>(1 << 15);  // By upper 16 bits.
};

const Ladder& ladder(DType dtype) {
  static const std::vector<Ladder> ladders(kDefinitions.begin(), kDefinitions.end());
  return ladders.at(static_cast<std::size_t>(dtype) - 1);
}

}  // namespace

double value_of(DType dtype, Code code) {
  switch (dtype) {
    case DType::fp32: return std::bit_cast<float>(code);
    case DType::int32: return static_cast<std::int32_t>(code);
    case DType::uint8: return code;
    default: return ladder(dtype).values[code];
  }
}

Rounded round_to(DType dtype, float value) {
  if (dtype == DType::fp32) {
    return {std::isnan(value) ? 0x7FC00000 : std::bit_cast<Code>(value), !std::isfinite(value)};
  }
  if (dtype == DType::e4m3b15) {
    value = static_cast<float>(value_of(DType::fp16, ladder(DType::fp16).round(value).code));
  }
  return ladder(dtype).round(value);
}

float largest(DType dtype) {
  if (dtype == DType::fp32) return std::numeric_limits<float>::max();
  return static_cast<float>(ladder(dtype).definition.largest);
}

float smallest(DType dtype) {
  if (dtype == DType::fp32) return std::numeric_limits<float>::denorm_min();
  return static_cast<float>(ladder(dtype).rungs[1].value);
}

int precision(DType dtype) {
  return dtype == DType::fp32 ? 24 : ladder(dtype).definition.precision;
}

double widest_gap(DType dtype, double limit) {
  const auto& rungs = ladder(dtype).rungs;
  double gap = 0;
  for (std::size_t i = 1; i + 1 < rungs.size() && rungs[i].value <= limit; ++i) {
    gap = std::max(gap, rungs[i].value - rungs[i - 1].value);
  }
  return gap;
}

}  // namespace mpx::oracle
