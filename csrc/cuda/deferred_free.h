// Frees memory on a background thread, because cuMemFree may block until the whole GPU is idle.
#pragma once

#include <unordered_set>
#include <vector>

#include "core/seam/memory.h"
#include "cuda/driver.h"
#include "cuda/worker.h"

namespace ferrule::cuda {

// Thread-safe. Construct and destroy it with the context current. A failed free is printed, not
// thrown.
//
// Memory that was exported to another library needs care. That library may release it while its own
// work on the memory is still queued, and cuMemFree is not guaranteed to wait for that work. So
// before such a free we wait for the legacy default stream, which itself waits for every blocking
// stream. We cannot wait for a non-blocking stream: it may have been destroyed, and synchronizing
// the whole context would invalidate any graph capture in progress. On such a stream, the user must
// keep the array alive until its work ends.
class DeferredFree {
 public:
  explicit DeferredFree(Context context) : context_(context) {}
  ~DeferredFree();

  // Records that another library has been given `memory`.
  void note_export(const Memory& memory);
  // Returns without waiting for the free.
  void free(const Memory& memory);
  // Blocks until all pending memory is freed, except what a graph capture holds up.
  void drain();

 private:
  struct PendingFree {
    Memory memory;
    bool exported;
  };

  // Runs on the worker thread. Memory that cannot be freed during a graph capture stays pending
  // until the next call.
  void free_pending();
  Status wait_for_default_streams();

  const Context context_;
  const OwnedEvent event_ = make_event(kNoTiming | kBlockingSync);
  std::mutex mutex_;
  std::unordered_set<uint64_t> exported_;  // addresses; guarded by `mutex_`
  std::vector<PendingFree> pending_;       // worker thread only, until the destructor
  Worker worker_{"ferrule-free"};
};

}  // namespace ferrule::cuda
