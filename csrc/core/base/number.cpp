#include "core/base/number.h"

#include <bit>
#include <cmath>
#include <iomanip>
#include <limits>

#include "core/base/error.h"

namespace ferrule {
namespace {

struct Bounds {
  Wide low, high;
};

Bounds bounds_of(DType dtype) {
  const Wide count = Wide{1} << 8 * info(dtype).size;
  if (info(dtype).kind == DTypeInfo::Signed) return {-count / 2, count / 2 - 1};
  return {0, dtype == DType::Bool ? 1 : count - 1};
}

constexpr Word kTooLarge = ~Word{0};

// Converts to a 16-bit float with `fraction` fraction bits, directly, to avoid double rounding.
// Overflow gives kTooLarge: with an optional here, gcc returns all of `encode`'s results in memory.
[[gnu::noinline]] Word encode_short_float(double value, int fraction) {
  const Word sign = std::signbit(value) ? 0x8000 : 0, infinity = 0x7FFF >> fraction << fraction;
  if (std::isnan(value)) return sign | infinity | Word{1} << (fraction - 1);
  if (std::isinf(value)) return sign | infinity;
  const int least = 2 - (1 << (14 - fraction));
  const int exponent = value == 0 ? least : std::max(std::ilogb(value), least);
  // The leading 1, and a carry out of the fraction, both add to the exponent field.
  const Word bits = (Word(exponent - least) << fraction) +
                    Word(std::nearbyint(std::ldexp(std::abs(value), fraction - exponent)));
  return bits < infinity ? sign | bits : kTooLarge;
}

}  // namespace

std::optional<Word> Number::encode(DType dtype) const {
  if (dtype == DType::F32) {
    const float rounded = is_integer ? float(integer) : float(real);
    if (std::isinf(rounded) && !std::isinf(real)) return std::nullopt;
    return std::bit_cast<uint32_t>(rounded);
  }
  if (info(dtype).kind == DTypeInfo::Float) {
    const Word bits = encode_short_float(as_real(), dtype == DType::F16 ? 10 : 7);
    if (bits == kTooLarge) return std::nullopt;
    return bits;
  }
  // From 2^53 on, a real may be the rounding of another integer.
  if (!is_integer && !(std::abs(real) <= 0x1p53 && real == std::trunc(real))) return std::nullopt;
  const Wide whole = is_integer ? integer : Wide(real);
  const auto [low, high] = bounds_of(dtype);
  if (whole < low || whole > high) return std::nullopt;
  // Kernels expect an 8- or 16-bit integer to be sign- or zero-extended to 32 bits.
  return info(dtype).size == 8 ? Word(whole) : Word(uint32_t(whole));
}

std::ostream& operator<<(std::ostream& out, const Number& number) {
  const Wide whole = number.integer;
  if (number.is_integer && whole == int64_t(whole)) return out << int64_t(whole);
  if (number.is_integer && whole == uint64_t(whole)) return out << uint64_t(whole);
  const double real = number.as_real();
  const bool huge_integer = std::abs(real) >= 0x1p63 && std::abs(real) < 1e21;
  return out << std::setprecision(huge_integer ? 21 : 15) << real;
}

std::string describe_range(DType dtype) {
  if (info(dtype).kind == DTypeInfo::Float) {
    const char* largest = dtype == DType::F16 ? "65504" : "3.4e38";
    return concat(info(dtype).name, " (up to ", largest, " in magnitude)");
  }
  const auto [low, high] = bounds_of(dtype);
  return concat(info(dtype).name, " (whole numbers from ", Number::of(low), " to ",
                Number::of(high), ")");
}

}  // namespace ferrule
