// A scalar as the caller gave it, before it meets a parameter's type.
#pragma once

#include <iosfwd>
#include <optional>

#include "core/base/abi.h"
#include "core/base/dtype.h"

namespace ferrule {

__extension__ typedef __int128 Wide;  // holds every i64 and every u64

struct Number {
  bool is_integer = true;
  // An integer beyond 64 bits arrives as a real, which only a float parameter can take.
  bool was_rounded = false;
  double real = 0;
  Wide integer = 0;

  static Number of(Wide value) { return {true, false, 0, value}; }
  static Number of(double value) { return {false, false, value, 0}; }
  static Number rounded(double value) { return {false, true, value, 0}; }
  double as_real() const { return is_integer ? double(integer) : real; }

  // Its bits as `dtype`, or nothing if it does not fit. Floats round to nearest.
  std::optional<Word> encode(DType dtype) const;
};

std::ostream& operator<<(std::ostream& out, const Number& number);

// "i32 (-2147483648 to 2147483647)"
std::string describe_range(DType dtype);

}  // namespace ferrule
