#include "core/memory.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "core/backend.h"
#include "core/process.h"

namespace ferrule {
namespace {

// Eight sizes to each doubling: close enough to waste little, coarse enough to be reused.
size_t size_class(size_t nbytes) {
  const size_t step = std::clamp<size_t>(std::bit_floor(nbytes) / 8, 256, 2 << 20);
  return std::max<size_t>((nbytes + step - 1) / step, 1) * step;
}

}  // namespace

struct Pool::Owned : Buffer {
  std::shared_ptr<void> owner;  // of imported memory
  std::shared_ptr<Pool> pool;
  Placement placement = Placement::Device;
  std::optional<decltype(live_)::iterator> entry;

  bool counted() const { return !owner && placement == Placement::Device; }
  ~Owned() { pool->recycle(*this); }
};

Pool::Pool(std::shared_ptr<Backend> backend, uint64_t device)
    : backend_(std::move(backend)),
      device_(device),
      max_cached_bytes_(backend_->info().limits.max_buffer_bytes / 16) {}

Pool::~Pool() { trim(0); }

BufferRef Pool::reuse(size_t nbytes, Placement placement) {
  if (nbytes > backend_->info().limits.max_buffer_bytes) return nullptr;
  std::unique_lock lock(mutex_);
  auto found = free_[size_t(placement)].extract(size_class(nbytes));
  if (!found) return nullptr;
  cached_bytes_ -= found.key();
  lock.unlock();
  return publish(found.mapped(), nbytes, placement, nullptr, false);
}

BufferRef Pool::allocate(size_t nbytes, Placement placement) {
  const uint64_t limit = backend_->info().limits.max_buffer_bytes;
  if (nbytes > limit) {
    fail(Errc::OutOfMemory, "a buffer of ", nbytes, " bytes is above this device's limit of ",
         limit, "; use a smaller one");
  }
  if (BufferRef cached = reuse(nbytes, placement)) return cached;
  const size_t size = std::min<size_t>(size_class(nbytes), limit);
  Memory memory;
  try {
    memory = backend_->allocate(size, placement);
  } catch (const Error& error) {
    if (error.code() != Errc::OutOfMemory) throw;
    trim(0);
    memory = backend_->allocate(size, placement);
  }
  return publish(memory, nbytes, placement, nullptr, false);
}

BufferRef Pool::wrap(const Memory& memory, bool read_only, std::shared_ptr<void> owner) {
  return publish(memory, memory.size, Placement::Device, std::move(owner), read_only);
}

BufferRef Pool::publish(const Memory& memory, size_t nbytes, Placement placement,
                        std::shared_ptr<void> owner, bool read_only) {
  const auto buffer = owned_by_this_process(new Owned);
  buffer->pool = shared_from_this();
  buffer->memory = memory;
  buffer->nbytes = nbytes;
  buffer->device = device_;
  buffer->read_only = read_only;
  buffer->constants = placement == Placement::HostVisible;
  buffer->placement = placement;
  buffer->owner = std::move(owner);

  std::lock_guard lock(mutex_);
  if (buffer->counted()) bytes_in_use_ += nbytes;
  if (buffer->owner) ++imports_;
  if (!buffer->constants) buffer->entry = live_.emplace(memory.address, Live{nbytes, buffer});
  return buffer;
}

Span Pool::resolve(uint64_t address) const {
  std::vector<Span> holders;  // dropped after the lock, which the last reference would need
  std::lock_guard lock(mutex_);
  for (auto at = live_.upper_bound(address); at != live_.begin();) {
    const auto& [start, live] = *--at;
    const size_t offset = address - start;
    if (offset != 0 && offset >= live.nbytes) continue;
    if (BufferRef buffer = live.buffer.lock()) {
      holders.push_back({std::move(buffer), offset, live.nbytes - offset});
      if (imports_ == 0) break;
    }
  }
  const auto merit = [](const Span& span) {
    return std::pair(span.nbytes, !span.buffer->read_only);
  };
  return holders.empty() ? Span{} : std::ranges::max(holders, {}, merit);
}

void Pool::recycle(Owned& buffer) noexcept {
  std::unique_lock lock(mutex_);
  if (buffer.counted()) bytes_in_use_ -= buffer.nbytes;
  if (buffer.owner) --imports_;
  if (buffer.entry) live_.erase(*buffer.entry);
  const size_t size = size_class(buffer.nbytes), room = max_cached_bytes_;
  if (buffer.owner || buffer.shared || size > room) {
    lock.unlock();
    return backend_->release(buffer.memory);
  }
  buffer.memory.zeroed = false;
  free_[size_t(buffer.placement)].emplace(size, buffer.memory);
  cached_bytes_ += size;
  const bool overfull = cached_bytes_ > room;
  lock.unlock();
  if (overfull) trim(room);
}

void Pool::trim(size_t keep_bytes) noexcept {
  std::unique_lock lock(mutex_);
  while (cached_bytes_ > keep_bytes) {
    const auto largest = [](const auto& list) { return list.empty() ? 0 : list.rbegin()->first; };
    auto& list = free_[largest(free_[1]) > largest(free_[0])];
    const auto victim = list.extract(std::prev(list.end()));
    cached_bytes_ -= victim.key();
    lock.unlock();
    backend_->release(victim.mapped());
    lock.lock();
  }
}

void Pool::close() {
  {
    std::lock_guard lock(mutex_);
    max_cached_bytes_ = 0;
  }
  trim(0);
}

size_t Pool::bytes_in_use() const {
  std::lock_guard lock(mutex_);
  return bytes_in_use_;
}

}  // namespace ferrule
