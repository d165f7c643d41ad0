// What Metal 4 builds once for a batch that runs many times: a tape, or a range of an indirect
// command buffer (ICB).
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "metal/encoder.h"
#include "metal/metal4/residency.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// An argument table for each dispatch of a native kernel that no Param reaches. Such a kernel has a
// slot for each parameter. A generated kernel has only one, which is as quick to bind as a table.
// Immutable. The constructor throws OutOfMemory.
class TableReplay final : public Replay {
 public:
  TableReplay(id<MTLDevice> device, MemoryManager& manager, const Batch& batch);
  ~TableReplay() override;

  // The table of `batch.commands[index]`, or nil if its arguments are bound for each run.
  id<MTL4ArgumentTable> table(size_t index) const {
    return index < tables_.size() ? tables_[index] : nil;
  }

 private:
  std::optional<InternalBuffer> blocks_;
  std::vector<id<MTL4ArgumentTable>> tables_;
};

// The whole batch, as MTLIndirectCommandBuffers. Its argument blocks outlive any one submission, so
// they name the device's fault record: see shared_report.h. Immutable, except for
// `wants_optimizing`, which only the submitting thread touches.
class IcbReplay final : public Replay {
 public:
  using Icb = Resident<id<MTLIndirectCommandBuffer>>;

  // Null if some command cannot be in an ICB, or if the batch is too long for one command buffer.
  // `fault` is the GPU address of the shared fault record. Throws OutOfMemory.
  static std::shared_ptr<IcbReplay> build(id<MTLDevice> device, MemoryManager& manager,
                                          const WorkLimit& limit, const Batch& batch,
                                          uint64_t fault);
  IcbReplay(MemoryManager& manager, size_t block_bytes) : blocks_(manager, block_bytes) {}

  // Execute these in order, with a barrier between one and the next.
  const std::deque<Icb>& icbs() const { return icbs_; }

  // optimizeIndirectCommandBuffer is itself a GPU command, so the first submission that executes
  // the ICBs encodes it, and clears this flag.
  bool wants_optimizing = false;

 private:
  const InternalBuffer blocks_;
  std::deque<Icb> icbs_;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
