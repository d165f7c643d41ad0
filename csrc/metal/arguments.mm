#include "metal/arguments.h"

#include "core/seam/tensor.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

ArgumentTable::ArgumentTable(id<MTLDevice> device) {
  MTL4ArgumentTableDescriptor* descriptor = [MTL4ArgumentTableDescriptor new];
  descriptor.maxBufferBindCount = kMaxSlots;
  descriptor.initializeBindings = YES;
  NSError* error = nil;
  table_ = [device newArgumentTableWithDescriptor:descriptor error:&error];
  require(table_, Errc::OutOfMemory, "an argument table", error);
}

void ArgumentTable::bind(const Batch& batch, const Command& command, const Word* block,
                         uint64_t block_address) {
  const std::vector<Parameter>& parameters = command.pipeline->signature.parameters;
  for_each_slot(batch, command, block, block_address,
                [&](size_t slot, uint64_t address, const Range* array) {
                  if (array && parameters[slot].kind == Parameter::Kind::Tensor) {
                    bind(slot, MTLResourceID{array->buffer->tensor->resource_id});
                  } else {
                    bind(slot, address);
                  }
                });
}

Geometry::Geometry(const Signature& signature, const Word* block)
    : counts_threads(false),
      threadgroup_bytes(block + signature.shared_word, signature.dynamic_shared) {
  const Launch& launch = *reinterpret_cast<const Launch*>(block);
  if (!signature.native) {
    for (int axis = 0; axis < 3; ++axis) {
      counts_threads |= launch.threads[axis] != uint64_t{launch.groups[axis]} * launch.group[axis];
    }
  }
  const auto size = [](const auto& extents) {
    return MTLSizeMake(extents[0], extents[1], extents[2]);
  };
  grid = counts_threads ? size(launch.threads) : size(launch.groups);
  group = size(launch.group);
}

API_AVAILABLE_END
}  // namespace ferrule::metal
