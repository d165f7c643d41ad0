// What a tape or a range of an ICB builds once, so that running it writes no constant again.
//
// The argument blocks outlive any one submission, so their kernels report to a fault record that
// belongs to the device. Each submission ends by moving what is there into its own.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "metal/arguments.h"
#include "metal/memory_manager.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

class Replay final : public Prepared {
 public:
  using Icb = Resident<id<MTLIndirectCommandBuffer>>;

  // Copies the argument blocks, with `fault` in each. Call one of the next two on the result.
  Replay(MemoryManager& manager, const Batch& batch, uint64_t fault);
  ~Replay() override;

  static Replay* of(const Submission& submission) {
    return static_cast<Replay*>(submission.prepared.get());
  }

  // An argument table for each dispatch that does not vary.
  void build_tables(id<MTLDevice> device, const Batch& batch);
  // False, with nothing built, if some command cannot be in an MTLIndirectCommandBuffer.
  bool build_icbs(id<MTLDevice> device, MemoryManager& manager, const Batch& batch);

  // The table of `batch.commands[index]`, or nil if its arguments are bound for each run.
  id<MTL4ArgumentTable> table(size_t index) const {
    return index < tables_.size() ? tables_[index] : nil;
  }
  // The whole batch in order, with a barrier wanted between each two; or none.
  const std::deque<Icb>& icbs() const { return icbs_; }
  // Whether any kernel of the batch checks its indices.
  bool may_fault() const { return may_fault_; }

  // Optimizing is GPU work, so the first submission that executes the ICBs does it.
  bool wants_optimizing = false;

 private:
  void encode(id<MTLIndirectComputeCommand> target, MemoryManager& manager, const Batch& batch,
              uint32_t index);

  std::optional<InternalBuffer> blocks_;
  std::vector<uint64_t> block_addresses_;  // by command: its block's address, or 0 if it varies
  std::vector<id<MTL4ArgumentTable>> tables_;
  std::deque<Icb> icbs_;
  bool may_fault_ = false;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
