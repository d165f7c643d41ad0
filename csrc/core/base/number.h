// A scalar as the caller gave it, before it is converted to a parameter's type.
#pragma once

#include <iosfwd>
#include <optional>

#include "core/base/abi.h"
#include "core/base/dtype.h"

namespace ferrule {

__extension__ typedef __int128 Wide;  // holds every i64 and every u64

struct Number {
  bool is_integer = true;
  // The caller gave an integer beyond 64 bits, which was rounded into `real`. Only a float
  // parameter can take it.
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

// For messages, as in "u8 (whole numbers from 0 to 255)".
std::string describe_range(DType dtype);

}  // namespace ferrule
