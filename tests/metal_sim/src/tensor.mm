#include "tensor.h"

#include <algorithm>

@implementation MTLTensorExtents
@synthesize rank;

- (instancetype)initWithRank:(NSUInteger)count values:(const NSInteger*)values {
  sim::require(count <= std::size(values_), "a tensor's rank is at most 16");
  rank = count;
  std::copy_n(values, count, values_);
  return self;
}

- (NSInteger)extentAtDimensionIndex:(NSUInteger)index {
  return index < rank ? values_[index] : -1;
}

@end

@implementation MTLTensorDescriptor
@synthesize dimensions, strides, dataType, usage, resourceOptions;

- (void)dealloc {
  [dimensions release];
  [strides release];
  [super dealloc];
}

@end

@interface SimTensor : SimStored <MTLTensor>
@end

@implementation SimTensor

- (MTLResourceID)gpuResourceID {
  return {record_of<sim::Tensor>(self)->id};
}

@end

namespace sim {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<uint64_t, std::shared_ptr<Tensor>> tensors;
};

Registry& registry = *new Registry;

bool is_packed(MTLTensorDataType type) {
  return type == MTLTensorDataTypeInt4 || type == MTLTensorDataTypeMetalFloat8E4M3;
}

long bits_of(MTLTensorDataType type) {
  const long since = type == MTLTensorDataTypeInt4 ? 2604 : is_packed(type) ? 2700 : 2600;
  require(controls.macos >= since, "tensor type ", +type, " is newer than this macOS");
  switch (type) {
    case MTLTensorDataTypeInt4: return 4;
    case MTLTensorDataTypeInt8:
    case MTLTensorDataTypeUInt8:
    case MTLTensorDataTypeMetalFloat8E4M3: return 8;
    case MTLTensorDataTypeFloat16:
    case MTLTensorDataTypeBFloat16:
    case MTLTensorDataTypeInt16:
    case MTLTensorDataTypeUInt16: return 16;
    case MTLTensorDataTypeFloat32:
    case MTLTensorDataTypeInt32:
    case MTLTensorDataTypeUInt32: return 32;
  }
  violation("a tensor has no data type");
}

TensorView view_of(MTLTensorDescriptor* descriptor) {
  require(descriptor.strides,
          "a tensor's size cannot be asked, nor a buffer viewed, with no strides");
  require(descriptor.strides.rank == descriptor.dimensions.rank, "a tensor has a stride too few");
  require(descriptor.usage == MTLTensorUsageCompute, "the stand-in's tensors are for compute");
  TensorView view{};
  view.type = static_cast<int>(descriptor.dataType);
  view.rank = static_cast<int>(descriptor.dimensions.rank);
  long least = 1;
  for (unsigned axis = 0; axis < descriptor.dimensions.rank; ++axis) {
    const long extent = view.extents[axis] = [descriptor.dimensions extentAtDimensionIndex:axis];
    const long stride = view.strides[axis] = [descriptor.strides extentAtDimensionIndex:axis];
    require(extent > 0 && (axis ? stride >= least : stride == 1), "axis ", axis,
            " of a tensor is empty or has a bad stride; the innermost comes first");
    require(!is_packed(descriptor.dataType) ||
                (axis ? stride * bits_of(descriptor.dataType) % 1024 : extent % 32) == 0,
            "a 4-bit or FP8 tensor needs rows of 32 elements, 128 bytes apart");
    least = extent * stride;
  }
  return view;
}

}  // namespace

std::shared_ptr<Tensor> Tensor::with_id(uint64_t id) {
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.tensors.find(id);
  return found == registry.tensors.end() ? nullptr : found->second;
}

void Tensor::release() {
  Resource::release();
  const std::lock_guard lock(registry.mutex);
  registry.tensors.erase(id);
}

MTLSizeAndAlign size_and_align(MTLTensorDescriptor* descriptor) {
  const TensorView view = view_of(descriptor);
  const auto bits = static_cast<NSUInteger>(bits_of(descriptor.dataType));
  const auto elements = view.extents[view.rank - 1] * view.strides[view.rank - 1];
  return {static_cast<NSUInteger>(elements) * bits / 8,
          is_packed(descriptor.dataType) ? 128 : bits / 8};
}

id<MTLTensor> new_tensor(SimBuffer* buffer, MTLTensorDescriptor* descriptor, size_t offset,
                         NSError** error) {
  require(descriptor.resourceOptions == buffer.resourceOptions,
          "a tensor's resource options differ from its buffer's");
  const auto [size, align] = size_and_align(descriptor);
  if (offset % align || offset + size > buffer.length) {
    return refuse(error, 2, "the offset is misaligned, or the tensor is outside its buffer");
  }
  if (refused(error)) return nil;
  const auto record = std::make_shared<Tensor>();
  record->storage = record_of<Storage>(buffer);
  record->view = view_of(descriptor);
  record->view.data = record->storage->gpu + offset;
  SimTensor* tensor = [SimTensor new];
  tensor->resource = record;
  // Take the lowest free id. Ids are thus soon reused, and a stale id names the wrong tensor.
  const std::lock_guard lock(registry.mutex);
  while (!registry.tensors.emplace(++record->id, record).second) continue;
  return tensor;
}

}  // namespace sim
