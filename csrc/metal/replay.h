// What is built once for a batch that runs many times: a tape, or a range of an indirect command
// buffer (ICB). A command is "fixed" if it is a dispatch that no Param reaches. Fixed commands have
// their argument blocks written here once, and never for a replay.
//
// An argument block holds the address of a fault record. These blocks outlive any one submission,
// so they cannot name a submission's record, and name the device's instead: see shared_report.h.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "metal/arguments.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

// Owns the argument blocks, and either argument tables or ICBs. Once built it is immutable, except
// for `wants_optimizing`, which only the submitting thread touches. Building throws OutOfMemory.
class Replay final : public Prepared {
 public:
  using Icb = Resident<id<MTLIndirectCommandBuffer>>;

  // Copies the fixed commands' argument blocks, with `fault`, the GPU address of the shared fault
  // record, in each. Then call `build_icbs` or `build_tables`.
  Replay(MemoryManager& manager, const Batch& batch, uint64_t fault);
  ~Replay() override;

  static Replay* of(const Submission& submission) {
    return static_cast<Replay*>(submission.prepared.get());
  }

  // Builds an argument table for each fixed command.
  void build_tables(id<MTLDevice> device, const Batch& batch);
  // Encodes the batch into MTLIndirectCommandBuffers. Returns false, and builds none, if some
  // command cannot be in an ICB.
  bool build_icbs(id<MTLDevice> device, MemoryManager& manager, const Batch& batch);

  // The table of `batch.commands[index]`, or nil if its arguments are bound for each run.
  id<MTL4ArgumentTable> table(size_t index) const {
    return index < tables_.size() ? tables_[index] : nil;
  }
  // The ICBs that together hold the batch, or none. Execute them in order, with a barrier between
  // one and the next.
  const std::deque<Icb>& icbs() const { return icbs_; }
  // Whether any kernel of the batch has a run-time check, such as a bounds check.
  bool may_fault() const { return may_fault_; }

  // optimizeIndirectCommandBuffer is itself a GPU command, so the first submission that executes
  // the ICBs encodes it, and clears this flag.
  bool wants_optimizing = false;

 private:
  void encode(id<MTLIndirectComputeCommand> target, MemoryManager& manager, const Batch& batch,
              uint32_t index);

  std::optional<InternalBuffer> blocks_;
  // For each command, the GPU address of its argument block, or 0 if the command is not fixed.
  std::vector<uint64_t> block_addresses_;
  std::vector<id<MTL4ArgumentTable>> tables_;
  std::deque<Icb> icbs_;
  bool may_fault_ = false;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
