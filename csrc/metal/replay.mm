#include "metal/replay.h"

#include <algorithm>

#include "metal/kernel.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

// Limits the argument tables of one tape. Commands beyond this many are bound at each replay.
constexpr size_t kMaxTables = 16384;
// The lowest limit on an ICB's length for any GPU family in Apple's Feature Set Tables.
constexpr size_t kMaxIcbCommands = 16384;

bool is_fixed(const Command& command) { return command.pipeline && !command.varies; }

const Word* block_of(const Batch& batch, const Command& command) {
  return batch.words.data() + command.first_word;
}

bool fits_icb(MemoryManager& manager, const Batch& batch, const Command& command) {
  for (const Parameter& parameter : command.pipeline->signature.parameters) {
    if (parameter.kind == Parameter::Kind::Tensor) return false;  // an ICB binds only buffers
  }
  const Word* block = block_of(batch, command);
  const MTLSize group = Geometry(command.pipeline->signature, block).group;
  id<MTLComputePipelineState> state = Kernel::of(*command.pipeline).indirect_state(manager);
  bool fits =
      state && group.width * group.height * group.depth <= state.maxTotalThreadsPerThreadgroup;
  for_each_slot(batch, command, block, 0, [&](size_t, uint64_t address, const Range* array) {
    // On Metal 3, others report that setKernelBuffer truncates its offset to 32 bits.
    if (array) fits &= MemoryManager::offset_of(array->buffer->memory, address) <= UINT32_MAX;
  });
  return fits;
}

id<MTLIndirectCommandBuffer> new_icb(id<MTLDevice> device, const Batch& batch, size_t first,
                                     size_t count) {
  size_t slots = 0, threadgroup_slots = 0;
  for (const uint32_t index : std::span(batch.order).subspan(first, count)) {
    const Signature& signature = batch.commands[index].pipeline->signature;
    slots = std::max(slots, signature.native ? signature.parameters.size() : kMaxSlots);
    threadgroup_slots = std::max<size_t>(threadgroup_slots, signature.dynamic_shared);
  }
  MTLIndirectCommandBufferDescriptor* descriptor = [MTLIndirectCommandBufferDescriptor new];
  descriptor.commandTypes =
      MTLIndirectCommandTypeConcurrentDispatch | MTLIndirectCommandTypeConcurrentDispatchThreads;
  descriptor.inheritPipelineState = NO;
  descriptor.inheritBuffers = NO;
  descriptor.maxKernelBufferBindCount = slots;
  descriptor.maxKernelThreadgroupMemoryBindCount = threadgroup_slots;
  return require([device newIndirectCommandBufferWithDescriptor:descriptor
                                                maxCommandCount:count
                                                        options:MTLResourceStorageModeShared],
                 Errc::OutOfMemory, "an indirect command buffer");
}

}  // namespace

Replay::Replay(MemoryManager& manager, const Batch& batch, uint64_t fault)
    : block_addresses_(batch.commands.size()) {
  size_t nbytes = 0;
  for (const Command& command : batch.commands) {
    may_fault_ |= command.pipeline && !command.pipeline->sites.empty();
    if (is_fixed(command)) nbytes += ConstantWriter::footprint(command.pipeline->signature);
  }
  if (nbytes == 0) return;

  ConstantWriter writer(*blocks_.emplace(manager, nbytes));
  for (size_t index = 0; index < block_addresses_.size(); ++index) {
    const Command& command = batch.commands[index];
    if (!is_fixed(command)) continue;
    block_addresses_[index] =
        writer.push_block(command.pipeline->signature, block_of(batch, command), fault);
  }
}

Replay::~Replay() {
  @autoreleasepool {
    tables_.clear();
  }
}

void Replay::build_tables(id<MTLDevice> device, const Batch& batch) {
  tables_.resize(std::min(block_addresses_.size(), kMaxTables));
  for (size_t index = 0; index < tables_.size(); ++index) {
    if (!block_addresses_[index]) continue;
    const Command& command = batch.commands[index];
    ArgumentTable table(device);
    table.bind(batch, command, block_of(batch, command), block_addresses_[index]);
    tables_[index] = table.native();
  }
}

bool Replay::build_icbs(id<MTLDevice> device, MemoryManager& manager, const Batch& batch) {
  const auto fits = [&](const Command& command) { return fits_icb(manager, batch, command); };
  if (!blocks_ || (*blocks_)->size > UINT32_MAX || !std::ranges::all_of(batch.commands, fits)) {
    return false;
  }
  for (size_t first = 0; first < batch.order.size(); first += kMaxIcbCommands) {
    const size_t count = std::min(batch.order.size() - first, kMaxIcbCommands);
    id<MTLIndirectCommandBuffer> icb =
        icbs_.emplace_back(manager, new_icb(device, batch, first, count)).get();
    const uint32_t lowest = batch.commands[batch.order[first]].level;
    for (size_t n = 0; n < count; ++n) {
      const uint32_t index = batch.order[first + n];
      id<MTLIndirectComputeCommand> target = [icb indirectComputeCommandAtIndex:n];
      // setBarrier makes only its own command wait for the earlier commands. So every command above
      // this ICB's lowest level needs one, not just the first command of each level.
      if (batch.commands[index].level > lowest) [target setBarrier];
      encode(target, manager, batch, index);
    }
  }
  return true;
}

void Replay::encode(id<MTLIndirectComputeCommand> target, MemoryManager& manager,
                    const Batch& batch, uint32_t index) {
  const Command& command = batch.commands[index];
  const Word* block = block_of(batch, command);
  [target setComputePipelineState:Kernel::of(*command.pipeline).indirect_state(manager)];
  for_each_slot(batch, command, block, block_addresses_[index],
                [&](size_t slot, uint64_t address, const Range* array) {
                  id<MTLBuffer> buffer =
                      MemoryManager::buffer_of(array ? array->buffer->memory : **blocks_);
                  [target setKernelBuffer:buffer offset:address - buffer.gpuAddress atIndex:slot];
                });

  const Geometry shape(command.pipeline->signature, block);
  for (size_t n = 0; n < shape.threadgroup_bytes.size(); ++n) {
    [target setThreadgroupMemoryLength:Geometry::threadgroup_length(shape.threadgroup_bytes[n])
                               atIndex:n];
  }
  if (shape.counts_threads) {
    [target concurrentDispatchThreads:shape.grid threadsPerThreadgroup:shape.group];
  } else {
    [target concurrentDispatchThreadgroups:shape.grid threadsPerThreadgroup:shape.group];
  }
}

API_AVAILABLE_END
}  // namespace ferrule::metal
