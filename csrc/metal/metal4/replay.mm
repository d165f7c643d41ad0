#include "metal/metal4/replay.h"

#include <algorithm>

#include "metal/metal4/argument_table.h"
#include "metal/metal4/compiler.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

// Limits the argument tables of one tape. Commands beyond this many are bound at each replay.
constexpr size_t kMaxTables = 16384;
// The lowest limit on an ICB's length for any GPU family in Apple's Feature Set Tables.
constexpr size_t kMaxIcbCommands = 16384;

bool wants_table(const Command& command) {
  return command.pipeline && command.pipeline->signature.native && !command.varies;
}

const Word* block_of(const Batch& batch, const Command& command) {
  return batch.words.data() + command.first_word;
}

Slice whole_grid(const Word* block) {
  return Slice::whole(*reinterpret_cast<const Launch*>(block));
}

bool fits_icb(MemoryManager& manager, const Batch& batch, const Command& command) {
  const Signature& signature = command.pipeline->signature;
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.kind == Parameter::Kind::Tensor) return false;  // an ICB binds only buffers
  }
  for (const Binding binding : batch.bindings_of(command)) {
    // On Metal 3, others report that setKernelBuffer truncates its offset to 32 bits.
    const Range& array = batch.ranges[binding.range];
    if (!signature.native || !array.nbytes) continue;
    if (Location{&array.buffer->memory, array.address()}.offset() > UINT32_MAX) return false;
  }
  const Word* block = block_of(batch, command);
  const MTLSize group = Geometry::of(signature, block, whole_grid(block)).group;
  id<MTLComputePipelineState> state = Metal4Kernel::of(*command.pipeline).indirect_state(manager);
  return state && group.width * group.height * group.depth <= state.maxTotalThreadsPerThreadgroup;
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

void encode_in_icb(id<MTLIndirectComputeCommand> target, MemoryManager& manager, const Batch& batch,
                   const Command& command, ConstantWriter& constants, uint64_t fault) {
  const Signature& signature = command.pipeline->signature;
  const Word* block = block_of(batch, command);
  const Location copy = constants.push_block(signature, block, whole_grid(block), fault);
  [target setComputePipelineState:Metal4Kernel::of(*command.pipeline).indirect_state(manager)];
  for_each_slot(batch, command, block, copy, [&](size_t slot, const Location& location) {
    [target setKernelBuffer:location.buffer() offset:location.offset() atIndex:slot];
  });

  const Geometry shape = Geometry::of(signature, block, whole_grid(block));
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

}  // namespace

TableReplay::TableReplay(id<MTLDevice> device, MemoryManager& manager, const Batch& batch) {
  const auto commands =
      std::span(batch.commands).first(std::min(batch.commands.size(), kMaxTables));
  size_t nbytes = 0;
  for (const Command& command : commands) {
    if (wants_table(command)) nbytes += ConstantWriter::footprint(command.pipeline->signature);
  }
  if (nbytes == 0) return;

  ConstantWriter constants(*blocks_.emplace(manager, nbytes));
  tables_.resize(commands.size());
  for (size_t index = 0; index < commands.size(); ++index) {
    const Command& command = commands[index];
    if (!wants_table(command)) continue;
    const Word* block = block_of(batch, command);
    // A native kernel reads only its scalars from the block, so the block names no fault record.
    const Location copy = constants.push_block(command.pipeline->signature, block, {}, 0);
    ArgumentTable table(device);
    for_each_slot(batch, command, block, copy,
                  [&](size_t slot, const Location& location) { table.bind(slot, location); });
    tables_[index] = table.native();
  }
}

TableReplay::~TableReplay() {
  @autoreleasepool {
    tables_.clear();
  }
}

std::shared_ptr<IcbReplay> IcbReplay::build(id<MTLDevice> device, MemoryManager& manager,
                                            const WorkLimit& limit, const Batch& batch,
                                            uint64_t fault) {
  size_t nbytes = 0;
  double work = 0;
  bool may_fault = false;
  for (const Command& command : batch.commands) {
    nbytes += ConstantWriter::footprint(command.pipeline->signature);
    work += limit.of(batch, command, block_of(batch, command));
    may_fault |= !command.pipeline->sites.empty();
  }
  const auto fits = [&](const Command& command) { return fits_icb(manager, batch, command); };
  if (nbytes == 0 || work > limit.most() || !std::ranges::all_of(batch.commands, fits)) {
    return nullptr;
  }

  const auto replay = std::make_shared<IcbReplay>(manager, nbytes);
  replay->is_indirect = true;
  replay->may_fault = may_fault;
  replay->work = work;
  ConstantWriter constants(*replay->blocks_);
  for (size_t first = 0; first < batch.order.size(); first += kMaxIcbCommands) {
    const size_t count = std::min(batch.order.size() - first, kMaxIcbCommands);
    id<MTLIndirectCommandBuffer> icb =
        replay->icbs_.emplace_back(manager, new_icb(device, batch, first, count)).get();
    const uint32_t lowest = batch.commands[batch.order[first]].level;
    for (size_t n = 0; n < count; ++n) {
      const Command& command = batch.commands[batch.order[first + n]];
      id<MTLIndirectComputeCommand> target = [icb indirectComputeCommandAtIndex:n];
      // setBarrier makes only its own command wait for the earlier commands. So every command above
      // this ICB's lowest level needs one, not just the first command of each level.
      if (command.level > lowest) [target setBarrier];
      encode_in_icb(target, manager, batch, command, constants, fault);
    }
  }
  return replay;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
