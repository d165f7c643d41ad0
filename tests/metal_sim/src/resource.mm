// Buffers and residency.
#include "resource.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "tensor.h"

namespace sim {
namespace {

const size_t kPage = static_cast<size_t>(getpagesize());

size_t whole_pages(size_t nbytes) { return (nbytes + kPage - 1) / kPage * kPage; }

struct AddressSpace {
  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<Storage>> buffers;
  uint64_t allocated = 0;
  uint64_t next_borrowed = uint64_t{1} << 60;  // no host pointer looks like this
};

AddressSpace& space = *new AddressSpace;  // buffers may outlive static destructors

// Maps the same memory for the host and for the GPU. The GPU's mapping is PROT_NONE until the
// buffer is resident. Each mapping is followed by a guard page.
bool map_twice(Storage& storage) {
  const size_t nbytes = whole_pages(storage.length);
  const int file = memfd_create("MTLBuffer", MFD_CLOEXEC);
  void *host = MAP_FAILED, *gpu = MAP_FAILED;
  if (file >= 0 && ftruncate(file, static_cast<off_t>(nbytes)) == 0) {
    host = mmap(nullptr, nbytes + kPage, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    gpu = mmap(nullptr, nbytes + kPage, PROT_NONE, MAP_SHARED, file, 0);
  }
  close(file);
  if (host == MAP_FAILED || gpu == MAP_FAILED) {
    munmap(host, nbytes + kPage);
    munmap(gpu, nbytes + kPage);
    return false;
  }
  storage.host = static_cast<std::byte*>(host);
  storage.gpu = static_cast<std::byte*>(gpu);
  storage.address = reinterpret_cast<uint64_t>(gpu);
  return true;
}

// Whether a no-copy buffer may wrap these pages. Programs map their weights read-only, and one
// report has Metal refusing such pages, so the setting read_only_pages chooses.
bool may_wrap(uintptr_t begin, uintptr_t end) {
  const char* const needed = controls.read_only_pages ? " r" : " rw";
  std::ifstream maps("/proc/self/maps");
  uintptr_t low, high;
  char dash;
  for (std::string rest; maps >> std::hex >> low >> dash >> high && std::getline(maps, rest);) {
    if (low <= begin && begin < high && rest.starts_with(needed)) begin = high;
  }
  return begin >= end;
}

SimBuffer* new_buffer(const std::shared_ptr<Storage>& storage) {
  SimBuffer* buffer = [SimBuffer new];
  buffer->resource = storage;
  const std::lock_guard lock(space.mutex);
  if (storage->borrowed) {
    storage->address = space.next_borrowed;
    space.next_borrowed += storage->length + kPage;
  }
  space.buffers[storage->address] = storage;
  space.allocated += storage->length;
  return buffer;
}

}  // namespace

std::shared_ptr<Storage> Storage::at(uint64_t address) {
  const std::lock_guard lock(space.mutex);
  const auto after = space.buffers.upper_bound(address);
  if (after == space.buffers.begin()) return nullptr;
  const std::shared_ptr<Storage>& storage = std::prev(after)->second;
  return address - storage->address < storage->length ? storage : nullptr;
}

uint64_t Storage::allocated_bytes() {
  const std::lock_guard lock(space.mutex);
  return space.allocated;
}

void Storage::release() {
  Resource::release();
  const std::lock_guard lock(space.mutex);
  space.buffers.erase(address);
  space.allocated -= length;
  if (borrowed) return;
  munmap(host, whole_pages(length) + kPage);
  munmap(gpu, whole_pages(length) + kPage);
}

void Storage::change_residency(int change) {
  const bool resident = (residency += change) > 0;
  if (!resident) require_idle("evicted");
  if (!borrowed) mprotect(gpu, whole_pages(length), resident ? PROT_READ | PROT_WRITE : PROT_NONE);
}

}  // namespace sim

@implementation SimResource

- (void)dealloc {
  resource->release();
  [super dealloc];
}

@end

@implementation SimStored

- (MTLResourceOptions)resourceOptions {
  return options;
}

- (MTLStorageMode)storageMode {
  return static_cast<MTLStorageMode>(options >> 4 & 0xf);
}

@end

@implementation SimBuffer

+ (SimBuffer*)newWithLength:(NSUInteger)length {
  const auto storage = std::make_shared<sim::Storage>();
  storage->length = length;
  return sim::map_twice(*storage) ? sim::new_buffer(storage) : nil;
}

+ (SimBuffer*)newWithBytes:(void*)pointer length:(NSUInteger)length {
  const auto begin = reinterpret_cast<uintptr_t>(pointer);
  sim::require((begin | length) % sim::kPage == 0, "a no-copy buffer must be whole pages");
  if (!sim::may_wrap(begin, begin + length)) return nil;
  const auto storage = std::make_shared<sim::Storage>();
  storage->length = length;
  storage->host = storage->gpu = static_cast<std::byte*>(pointer);
  storage->borrowed = true;
  return sim::new_buffer(storage);
}

- (NSUInteger)length {
  return record_of<sim::Storage>(self)->length;
}

- (id<MTLTensor>)newTensorWithDescriptor:(MTLTensorDescriptor*)descriptor
                                  offset:(NSUInteger)offset
                                   error:(NSError**)error {
  return sim::new_tensor(self, descriptor, offset, error);
}

- (MTLGPUAddress)gpuAddress {
  return record_of<sim::Storage>(self)->address;
}

- (void*)contents {
  return self.storageMode == MTLStorageModeShared ? record_of<sim::Storage>(self)->host : nullptr;
}

@end

@implementation MTLResidencySetDescriptor
@end

// A set retains its members, and changes only when it is committed.
@implementation SimResidencySet

- (void)addAllocation:(id<MTLAllocation>)allocation {
  const sim::Exclusive exclusive(busy, "a residency set");
  auto* object = static_cast<SimResource*>(allocation);
  changes[object] = {sim::Strong(object), true};
}

- (void)removeAllocation:(id<MTLAllocation>)allocation {
  const sim::Exclusive exclusive(busy, "a residency set");
  auto* object = static_cast<SimResource*>(allocation);
  changes[object] = {sim::Strong(object), false};
}

- (void)commit {
  const sim::Exclusive exclusive(busy, "a residency set");
  const std::lock_guard lock(mutex);
  for (const auto& [object, change] : changes) {
    sim::Resource* record = object->resource.get();
    if (change.second ? members.emplace(record, change.first).second : members.erase(record)) {
      record->change_residency(change.second ? +1 : -1);
      if (change.second) cold = true;
    }
  }
  changes.clear();
  ++sim::controls.residency_commits;
}

- (void)requestResidency {
  const sim::Exclusive exclusive(busy, "a residency set");
  cold = false;
}

- (void)endResidency {
}

- (bool)isCold {
  return cold;
}

- (bool)holds:(const sim::Resource*)resource {
  const std::lock_guard lock(mutex);
  return members.contains(resource);
}

- (void)dealloc {
  // An allocation that is still in the set was never removed. It leaked for the device's whole
  // life, and releasing the set would hide that.
  sim::require(members.empty(), "a residency set still holds ", members.size(), " allocations");
  [super dealloc];
}

@end
