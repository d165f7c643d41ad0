// The two numberings of a queue's work. Each has its own type, so that they cannot be mixed up.
#pragma once

#include <compare>
#include <cstdint>

namespace ferrule {

// A number in a sequence. It compares only with numbers that have the same `Tag`.
template <class Tag>
class SequenceNumber {
 public:
  constexpr SequenceNumber() = default;
  constexpr explicit SequenceNumber(uint64_t value) : value_(value) {}

  constexpr uint64_t value() const { return value_; }
  auto operator<=>(const SequenceNumber&) const = default;
  SequenceNumber operator+(uint64_t count) const { return SequenceNumber(value_ + count); }
  SequenceNumber operator-(uint64_t count) const { return SequenceNumber(value_ - count); }
  uint64_t operator-(SequenceNumber earlier) const { return value_ - earlier.value_; }
  SequenceNumber& operator++() { return *this = *this + 1; }
  SequenceNumber& operator--() { return *this = *this - 1; }

 private:
  uint64_t value_ = 0;
};

// Numbers every step of a queue, from 0, including signals, waits and empty work.
using Position = SequenceNumber<struct PositionTag>;

// Numbers only the submissions that the backend has accepted, from 1. See Backend::submit.
using Serial = SequenceNumber<struct SerialTag>;
inline constexpr Serial kNoSerial;

}  // namespace ferrule
