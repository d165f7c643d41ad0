#include "cuda/deferred_free.h"

namespace ferrule::cuda {
namespace {

Status free_now(const Memory& memory) {
  return memory.host ? cu.MemFreeHost(memory.host) : cu.MemFree(memory.address);
}

}  // namespace

DeferredFree::~DeferredFree() {
  drain();
  // A graph capture held up whatever is still pending. There will be no later retry, and the other
  // library has released this memory, so free it without waiting for the default streams.
  for (const PendingFree& pending : pending_) {
    print_failure(free_now(pending.memory), "freeing memory");
  }
}

void DeferredFree::note_export(const Memory& memory) {
  std::lock_guard lock(mutex_);
  exported_.insert(memory.address);
}

void DeferredFree::free(const Memory& memory) {
  std::lock_guard lock(mutex_);
  worker_.post([this, pending = PendingFree{memory, exported_.erase(memory.address) > 0}] {
    pending_.push_back(pending);
    free_pending();
  });
}

void DeferredFree::drain() {
  worker_.post([this] { free_pending(); });
  worker_.drain();
}

Status DeferredFree::wait_for_default_streams() {
  if (is_capturing(kLegacyStream)) return Status::CaptureImplicit;
  const Status status = cu.EventRecord(event_.get(), kLegacyStream);
  return status == Status::Success ? cu.EventSynchronize(event_.get()) : status;
}

void DeferredFree::free_pending() {
  if (pending_.empty()) return;
  const ContextScope scope(context_);
  std::erase_if(pending_, [&](const PendingFree& pending) {
    if (pending.exported) {
      const Status waited = wait_for_default_streams();
      if (is_capture_error(waited)) return false;
      print_failure(waited, "waiting for a consumer of exported memory");
    }
    const Status freed = free_now(pending.memory);
    if (is_capture_error(freed)) return false;
    print_failure(freed, "freeing memory");
    return true;
  });
}

}  // namespace ferrule::cuda
