#include "cuda/janitor.h"

namespace ferrule::cuda {
namespace {

Status free_now(const Memory& memory) {
  return memory.host ? cu.MemFreeHost(memory.host) : cu.MemFree(memory.address);
}

}  // namespace

Janitor::~Janitor() {
  drain();
  // There is no later sweep to leave these to, and their consumers have let go of them.
  for (const Garbage& garbage : garbage_) report(free_now(garbage.memory), "freeing memory");
}

void Janitor::note_export(const Memory& memory) {
  std::lock_guard lock(mutex_);
  exported_.insert(memory.address);
}

void Janitor::free(const Memory& memory) {
  std::lock_guard lock(mutex_);
  worker_.post([this, garbage = Garbage{memory, exported_.erase(memory.address) > 0}] {
    garbage_.push_back(garbage);
    sweep();
  });
}

void Janitor::drain() {
  worker_.post([this] { sweep(); });
  worker_.drain();
}

Status Janitor::wait_for_default_streams() {
  if (is_capturing(kLegacyStream)) return Status::CaptureImplicit;
  const Status status = cu.EventRecord(marker_.get(), kLegacyStream);
  return status == Status::Success ? cu.EventSynchronize(marker_.get()) : status;
}

void Janitor::sweep() {
  if (garbage_.empty()) return;
  const Current current(context_);
  std::erase_if(garbage_, [&](const Garbage& garbage) {
    if (garbage.exported) {
      const Status waited = wait_for_default_streams();
      if (is_capture_error(waited)) return false;
      report(waited, "waiting for a consumer of exported memory");
    }
    const Status freed = free_now(garbage.memory);
    if (is_capture_error(freed)) return false;
    report(freed, "freeing memory");
    return true;
  });
}

}  // namespace ferrule::cuda
