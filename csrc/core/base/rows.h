// Copies rows of bytes between two places in host memory, each with a pitch of its own.
#pragma once

#include <cstddef>
#include <cstring>

namespace ferrule {

// Copies `count` rows of `nbytes` each. A row may overlap its own destination.
inline void copy_rows(std::byte* to, size_t to_pitch, const std::byte* from, size_t from_pitch,
                      size_t nbytes, size_t count) {
  // With a constant size, the compiler makes each row one load and one store.
  const auto copy_all = [=](size_t size) __attribute__((always_inline)) {
    for (size_t row = 0; row < count; ++row) {
      std::memmove(to + row * to_pitch, from + row * from_pitch, size);
    }
  };
  switch (nbytes) {
    case 1: return copy_all(1);
    case 2: return copy_all(2);
    case 4: return copy_all(4);
    case 8: return copy_all(8);
    default: return copy_all(nbytes);
  }
}

}  // namespace ferrule
