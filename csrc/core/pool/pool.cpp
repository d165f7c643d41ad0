#include "core/pool/pool.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "core/base/process.h"
#include "core/pool/host_memory.h"
#include "core/seam/backend.h"

namespace ferrule {
namespace {

constexpr size_t kDeviceShare = 16, kHostShare = 4;  // the pool keeps at most 1/16 and 1/4
constexpr uint64_t kSweepsUnused = 2;

// Eight size classes per power of two: fine enough to waste little, coarse enough to be reused.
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
  Imports::Key import_key = {};

  ~Owned() { pool->recycle(*this); }
};

Pool::Pool(std::shared_ptr<Backend> backend, uint64_t device, uint64_t max_buffer_bytes,
           std::shared_ptr<SweepTimer> timer)
    : backend_(std::move(backend)),
      device_(device),
      max_buffer_bytes_(max_buffer_bytes),
      uses_host_memory_(backend_->info().uses_host_memory),
      timer_(std::move(timer)),
      max_pooled_bytes_(backend_->info().limits.max_buffer_bytes / kDeviceShare) {}

Pool::~Pool() { trim(0); }

// Handing out

void Pool::refuse_size(size_t nbytes) const {
  const bool is_containers = max_buffer_bytes_ < backend_->info().limits.max_buffer_bytes;
  fail(Errc::OutOfMemory, "a buffer of ", nbytes, " bytes is above this device's limit of ",
       max_buffer_bytes_, is_containers ? ", which is the container's memory limit (cgroup)" : "",
       "; use a smaller one");
}

// Takes the newest block, which is the warmest in the caches. That lets surplus blocks age.
BufferRef Pool::reuse(size_t nbytes, Placement placement) {
  const size_t size = size_class(nbytes);
  Shelf& shelf = shelves_[size_t(placement)];
  std::unique_lock lock(mutex_);
  auto newest = shelf.blocks.upper_bound(size);
  if (newest == shelf.blocks.begin() || (--newest)->first != size) return nullptr;
  const auto found = shelf.blocks.extract(newest);
  shelf.nbytes -= size;
  lock.unlock();
  return publish(found.mapped().memory, nbytes, placement, nullptr, false);
}

BufferRef Pool::allocate(size_t nbytes, Placement placement) {
  check_size(nbytes);
  if (BufferRef pooled = reuse(nbytes, placement)) return pooled;
  const size_t size = std::min<size_t>(size_class(nbytes), max_buffer_bytes_);
  Memory memory;
  try {
    memory = acquire(size, placement);
  } catch (const Error& error) {
    if (error.code() != Errc::OutOfMemory) throw;
    trim(0);
    backend_->trim();
    memory = acquire(size, placement);
  }
  return publish(memory, nbytes, placement, nullptr, false);
}

Memory Pool::acquire(size_t size, Placement placement) {
  const auto allocate = [&] { return backend_->allocate(size, placement); };
  const Memory memory = on_host(placement)
                            ? HostMemory::of_process().take(size, std::cref(allocate))
                            : HostMemory::take_address_space(size, std::cref(allocate));
  std::unique_lock lock(mutex_);
  acquired_since_ += size;
  const bool is_due = acquired_since_ >= HostMemory::kStep;
  lock.unlock();
  if (is_due) leave_room_on_host();
  return memory;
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
  if (buffer->constants) return buffer;

  std::lock_guard lock(mutex_);
  if (buffer->owner) {
    buffer->import_key =
        imports_[read_only].insert(memory.address, memory.address + nbytes, buffer);
  } else {
    buffer->entry = live_.emplace(memory.address, buffer).first;
    bytes_in_use_ += nbytes;
  }
  return buffer;
}

Span Pool::resolve(uint64_t address) {
  // Declared before the lock, since dropping a buffer's last reference takes the same lock.
  BufferRef nearest[3];  // the pool's own, a writable import and a read-only import
  std::unique_lock lock(mutex_);
  if (auto after = live_.upper_bound(address); after != live_.begin()) {
    nearest[0] = std::prev(after)->second.lock();
  }
  for (const bool read_only : {false, true}) {
    while (const auto* furthest = imports_[read_only].furthest_from(address)) {
      nearest[1 + read_only] = furthest->value.lock();
      if (nearest[1 + read_only]) break;
      imports_[read_only].erase(furthest->key);  // another thread is destroying that buffer
    }
  }
  lock.unlock();
  Span best;
  for (BufferRef& buffer : nearest) {
    if (!buffer) continue;
    const size_t offset = address - buffer->memory.address;
    if (offset != 0 && offset >= buffer->nbytes) continue;
    const size_t nbytes = buffer->nbytes - offset;
    if (!best.buffer || nbytes > best.nbytes) best = {std::move(buffer), offset, nbytes};
  }
  return best;
}

// Taking back

void Pool::recycle(Owned& buffer) noexcept {
  std::unique_lock lock(mutex_);
  if (buffer.owner) {
    imports_[buffer.read_only].erase(buffer.import_key);
    lock.unlock();
    return backend_->release(buffer.memory);
  }
  if (buffer.entry) {
    live_.erase(*buffer.entry);
    bytes_in_use_ -= buffer.nbytes;
  }
  const bool shelved = shelve(buffer);
  const size_t most = max_pooled_bytes_;
  const bool overfull = pooled_bytes(false) > most;
  // Measuring is slow, so it waits until the pool is larger than when it was last measured. A loop
  // that frees and reuses the same memory measures only in its first iteration.
  const bool grew = pooled_bytes(false) >= pooled_when_measured_ + HostMemory::kStep;
  lock.unlock();
  if (shelved) {
    timer_->request();
  } else {
    release(buffer.memory, buffer.placement);
  }
  if (overfull) trim(most);
  if (grew) leave_room_on_host();
}

bool Pool::shelve(const Owned& buffer) noexcept {
  const size_t size = size_class(buffer.nbytes);
  if (buffer.shared || size > max_pooled_bytes_) return false;
  Shelf& shelf = shelves_[size_t(buffer.placement)];
  try {
    shelf.blocks.emplace(size, Freed{buffer.memory, sweeps_})->second.memory.zeroed = false;
  } catch (const std::bad_alloc&) {
    return false;
  }
  shelf.nbytes += size;
  return true;
}

void Pool::release(const Memory& memory, Placement placement) noexcept {
  if (on_host(placement)) HostMemory::of_process().give_back(memory);
  backend_->release(memory);
}

// Giving back to the system

size_t Pool::pooled_bytes(bool host_only) const {
  return shelves_[size_t(Placement::HostVisible)].nbytes +
         (host_only && !uses_host_memory_ ? 0 : shelves_[size_t(Placement::Device)].nbytes);
}

void Pool::trim(size_t keep_bytes, bool host_only) noexcept {
  const auto largest = [&](Placement placement) {
    const auto& blocks = shelves_[size_t(placement)].blocks;
    return blocks.empty() || (host_only && !on_host(placement)) ? 0 : blocks.rbegin()->first;
  };
  std::unique_lock lock(mutex_);
  while (pooled_bytes(host_only) > keep_bytes) {
    const Placement placement =
        std::ranges::max({Placement::Device, Placement::HostVisible}, {}, largest);
    Shelf& shelf = shelves_[size_t(placement)];
    const auto victim = shelf.blocks.extract(shelf.blocks.lower_bound(largest(placement)));
    shelf.nbytes -= victim.key();
    lock.unlock();
    release(victim.mapped().memory, placement);
    lock.lock();
  }
  pooled_when_measured_ = std::min(pooled_when_measured_, pooled_bytes(false));
}

void Pool::leave_room_on_host() noexcept {
  std::unique_lock lock(mutex_);
  const size_t pooled = pooled_bytes(false);
  pooled_when_measured_ = pooled;
  const size_t pooled_on_host = pooled_bytes(true);
  acquired_since_ = 0;
  lock.unlock();
  const auto keep_to_share = [&](size_t kept, uint64_t room, bool host_only) {
    if (room >= (kHostShare - 1) * kept) return;
    trim((room + kept) / kHostShare, host_only);
    backend_->trim();
    // The backend may release lazily, and the next allocation may need that address space.
    if (!host_only) backend_->await_releases();
  };
  if (pooled - pooled_on_host >= HostMemory::kStep) {
    keep_to_share(pooled, HostMemory::address_space_room(), false);
  }
  if (pooled_on_host >= HostMemory::kStep) {
    const uint64_t room = HostMemory::of_process().room((kHostShare - 1) * pooled_on_host);
    keep_to_share(pooled_on_host, room, true);
  }
}

bool Pool::sweep(bool idle) {
  leave_room_on_host();
  std::multimap<size_t, Freed> stale[2];
  std::unique_lock lock(mutex_);
  sweeps_ += idle;
  for (size_t placement = 0; placement < 2 && idle; ++placement) {
    Shelf& shelf = shelves_[placement];
    for (auto next = shelf.blocks.begin(); next != shelf.blocks.end();) {
      const auto block = next++;
      if (sweeps_ - block->second.sweeps < kSweepsUnused) continue;
      shelf.nbytes -= block->first;
      stale[placement].insert(stale[placement].end(), shelf.blocks.extract(block));
    }
  }
  pooled_when_measured_ = std::min(pooled_when_measured_, pooled_bytes(false));
  if (pooled_bytes(false)) timer_->request();
  lock.unlock();
  for (size_t placement = 0; placement < 2; ++placement) {
    for (const auto& [_, freed] : stale[placement]) release(freed.memory, Placement(placement));
  }
  return !stale[0].empty() || !stale[1].empty();
}

void Pool::empty() {
  trim(0);
  backend_->trim();
  backend_->await_releases();
}

void Pool::close() {
  {
    std::lock_guard lock(mutex_);
    max_pooled_bytes_ = 0;
  }
  trim(0);
}

Pool::Usage Pool::usage() const {
  std::lock_guard lock(mutex_);
  return {bytes_in_use_, pooled_bytes(false)};
}

}  // namespace ferrule
