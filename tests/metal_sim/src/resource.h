// The objects that committed work uses. Our command buffers do not retain them, and neither does
// the stand-in. Work holds only each object's Resource: a C++ record that outlives the object, and
// aborts if the object is released while work is in flight.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "runtime.h"

namespace sim {

struct Resource {
  explicit Resource(const char* kind) : kind(kind) {}
  virtual ~Resource() = default;

  // Called when the Objective-C object is deallocated.
  virtual void release() {
    require_idle("released");
    released = true;
  }
  void require_idle(const char* event) const {
    require(in_flight == 0, kind, " was ", event, " while committed work uses it");
  }
  // Called when a residency set is committed: with +1 if the set gained this resource, or -1 if it
  // lost it.
  virtual void change_residency(int /*change*/) {}

  const char* const kind;
  bool needs_residency = false;
  std::atomic<bool> released = false;
  std::atomic<int> in_flight = 0;
};

using ResourceRef = std::shared_ptr<Resource>;

// A buffer's bytes. The GPU reaches them at an address that is not the host's.
struct Storage : Resource {
  Storage() : Resource("a buffer") { needs_residency = true; }

  // The live buffer that contains a GPU address, or null.
  static std::shared_ptr<Storage> at(uint64_t address);
  static uint64_t allocated_bytes();

  void release() override;
  void change_residency(int change) override;

  uint64_t address = 0;
  size_t length = 0;
  std::byte* host = nullptr;
  std::byte* gpu = nullptr;  // what Metal 4's kernels dereference; it traps unless resident
  bool borrowed = false;     // a no-copy wrap of host memory, so `gpu` equals `host`
  std::atomic<int> residency = 0;
};

// A scope guard that aborts if two threads are using a non-thread-safe object at once.
class Exclusive {
 public:
  Exclusive(std::atomic_flag& busy, const char* kind) : busy_(busy) {
    require(!busy.test_and_set(), "two threads are using ", kind);
  }
  ~Exclusive() { busy_.clear(); }

 private:
  std::atomic_flag& busy_;
};

}  // namespace sim

// The base of every object that work can depend on.
@interface SimResource : NSObject {
 @public
  sim::ResourceRef resource;
}
@end

template <class Record>
std::shared_ptr<Record> record_of(id object) {
  sim::require(object, "Metal was given nil");
  return std::static_pointer_cast<Record>(static_cast<SimResource*>(object)->resource);
}

// The base of the MTLResources: buffers, tensors and indirect command buffers.
@interface SimStored : SimResource <MTLResource> {
 @public
  MTLResourceOptions options;
}
@end

@interface SimBuffer : SimStored <MTLBuffer>
// Each returns a new buffer, or nil.
+ (SimBuffer*)newWithLength:(NSUInteger)length;
+ (SimBuffer*)newWithBytes:(void*)pointer length:(NSUInteger)length;
@end

@interface SimResidencySet : NSObject <MTLResidencySet> {
  std::atomic_flag busy;
  std::unordered_map<SimResource*, std::pair<sim::Strong<SimResource*>, bool>> changes;
  std::mutex mutex;
  std::unordered_map<const sim::Resource*, sim::Strong<SimResource*>> members;
  std::atomic<bool> cold;
}
// Whether the set has gained members since its last requestResidency.
- (bool)isCold;
- (bool)holds:(const sim::Resource*)resource;
@end
