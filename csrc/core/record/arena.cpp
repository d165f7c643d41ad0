#include "core/record/arena.h"

#include <cstring>

#include "core/base/error.h"

namespace ferrule {
namespace {

constexpr size_t kChunkBytes = 256 << 10;

}  // namespace

void check_constant(size_t nbytes, size_t limit) {
  if (nbytes != 0 && nbytes <= limit) return;
  fail(Errc::Bind, "constant data has ", nbytes, " bytes, and must have 1 to ", limit,
       "; put it in a tensor instead");
}

Span Arena::reserve(size_t nbytes) {
  if (nbytes > kChunkBytes / 4) {
    return {pool_->allocate(padded_constant(nbytes), Placement::HostVisible), 0, nbytes};
  }
  std::lock_guard lock(mutex_);
  if (!chunk_ || cursor_ + nbytes > kChunkBytes) {
    chunk_ = pool_->allocate(kChunkBytes, Placement::HostVisible);
    cursor_ = 0;
  }
  const size_t offset = cursor_;
  cursor_ += (nbytes + kConstantAlignment - 1) & ~(kConstantAlignment - 1);
  return {chunk_, offset, nbytes};
}

Span Arena::write(std::span<const std::byte> bytes, size_t limit) {
  check_constant(bytes.size(), limit);
  Span span = reserve(bytes.size());
  std::byte* const start = span.buffer->memory.host + span.offset;
  std::memcpy(start, bytes.data(), bytes.size());
  std::memset(start + bytes.size(), 0, padded_constant(bytes.size()) - bytes.size());
  return span;
}

void Arena::close() {
  std::lock_guard lock(mutex_);
  chunk_.reset();
}

}  // namespace ferrule
