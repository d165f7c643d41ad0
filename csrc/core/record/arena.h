// A bump allocator for the constants that kernels read from memory, and for staged writes. A chunk
// returns to the pool when the last batch that uses it has ended, so the arena never has to wait
// for the device, and has no fixed capacity.
#pragma once

#include <span>

#include "core/pool/pool.h"

namespace ferrule {

inline constexpr size_t kMaxConstantBytes = 1 << 20;
inline constexpr size_t kMaxInlineBytes = 4096;
inline constexpr size_t kConstantAlignment = 16;

// A constant is followed by zeros up to this size.
constexpr size_t padded_constant(size_t nbytes) { return (nbytes + 3) & ~size_t{3}; }

// Throws unless `nbytes` is from 1 to `limit`.
void check_constant(size_t nbytes, size_t limit);

// Thread-safe.
class Arena {
 public:
  explicit Arena(std::shared_ptr<Pool> pool) : pool_(std::move(pool)) {}

  // Uninitialised, 16-byte aligned room that the host can write.
  Span reserve(size_t nbytes);
  // A copy of `bytes`.
  Span write(std::span<const std::byte> bytes, size_t limit);
  // Drops the arena's reference to the chunk that it is filling.
  void close();

 private:
  const std::shared_ptr<Pool> pool_;
  std::mutex mutex_;
  BufferRef chunk_;
  size_t cursor_ = 0;
};

}  // namespace ferrule
