// Frees memory on a thread of its own, because the driver may wait there for the whole GPU.
#pragma once

#include <unordered_set>
#include <vector>

#include "core/seam/memory.h"
#include "cuda/driver.h"
#include "cuda/worker.h"

namespace ferrule::cuda {

// Thread-safe. It is made and destroyed with the context current.
//
// A consumer may drop exported memory while its work on that memory is still queued, and cuMemFree
// only "may" wait for that work. So exported memory is freed after the legacy stream's work, which
// follows that of every blocking stream. Nothing more can be waited for: a consumer's own stream
// may have been destroyed, and a wait for the whole context invalidates any graph capture.
class DeferredFree {
 public:
  explicit DeferredFree(Context context) : context_(context) {}
  ~DeferredFree();

  void note_export(const Memory& memory);
  void free(const Memory& memory);
  // Returns once all that can be freed now has been.
  void drain();

 private:
  struct PendingFree {
    Memory memory;
    bool exported;
  };

  // On the worker. What a capture is in the way of stays for the next sweep.
  void free_pending();
  Status wait_for_default_streams();

  const Context context_;
  const OwnedEvent event_ = make_event(kNoTiming | kBlockingSync);
  std::mutex mutex_;
  std::unordered_set<uint64_t> exported_;  // addresses, under `mutex_`
  std::vector<PendingFree> pending_;       // the worker's alone
  Worker worker_{"ferrule-free"};
};

}  // namespace ferrule::cuda
