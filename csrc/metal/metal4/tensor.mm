#include "metal/metal4/tensor.h"

#include "metal/arguments.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

// MTLTensorDataType values, written as numbers since the macOS 26.0 SDK has no names for them.
constexpr NSInteger kInt4 = 143, kFloat8E4M3 = 142;

[[noreturn]] void refuse_tensor_type(const char* type, const char* version) {
  fail(Errc::Unavailable, "a native ", type, " tensor needs macOS ", version, ", and this is ",
       macos_version(),
       "; ops.matmul takes such weights all the same, and a kernel can bind their bytes");
}

MTLTensorDataType data_type(const TensorLayout& layout) {
  if (layout.packing == Packing::Int4) {
    if (__builtin_available(macOS 26.4, *)) return static_cast<MTLTensorDataType>(kInt4);
    refuse_tensor_type("INT4", "26.4");
  }
  if (layout.packing == Packing::Fp8) {
    if (__builtin_available(macOS 27.0, *)) return static_cast<MTLTensorDataType>(kFloat8E4M3);
    refuse_tensor_type("FP8", "27");
  }
  switch (layout.dtype) {
    case DType::F16: return MTLTensorDataTypeFloat16;
    case DType::BF16: return MTLTensorDataTypeBFloat16;
    case DType::I8: return MTLTensorDataTypeInt8;
    case DType::U8: return MTLTensorDataTypeUInt8;
    case DType::I16: return MTLTensorDataTypeInt16;
    case DType::U16: return MTLTensorDataTypeUInt16;
    case DType::I32: return MTLTensorDataTypeInt32;
    case DType::U32: return MTLTensorDataTypeUInt32;
    default: return MTLTensorDataTypeFloat32;  // the front end refuses bool and 64 bits
  }
}

// Metal lists axes innermost first, the reverse of NumPy. Strides are always set, since
// tensorSizeAndAlignWithDescriptor is reported to crash without them.
MTLTensorDescriptor* describe_tensor(const TensorLayout& layout, MTLResourceOptions options) {
  const std::vector<NSInteger> extents(layout.shape.rbegin(), layout.shape.rend());
  std::vector<NSInteger> strides(extents.size());
  std::exclusive_scan(extents.begin(), extents.end(), strides.begin(), NSInteger{1},
                      std::multiplies());
  MTLTensorDescriptor* descriptor = [MTLTensorDescriptor new];
  descriptor.dataType = data_type(layout);
  descriptor.dimensions = [[MTLTensorExtents alloc] initWithRank:extents.size()
                                                          values:extents.data()];
  descriptor.strides = [[MTLTensorExtents alloc] initWithRank:strides.size() values:strides.data()];
  descriptor.usage = MTLTensorUsageCompute;
  descriptor.resourceOptions = options;
  return descriptor;
}

}  // namespace

TensorSupport support_for(id<MTLDevice> device, const TensorLayout& layout) {
  const MTLSizeAndAlign needs = [device
      tensorSizeAndAlignWithDescriptor:describe_tensor(layout, MTLResourceStorageModeShared)];
  return {needs.size, needs.align};
}

id<MTLTensor> new_tensor(const Memory& memory, size_t offset, const TensorLayout& layout) {
  const Location start = Location::start_of(memory) + offset;
  id<MTLBuffer> buffer = start.buffer();
  NSError* error = nil;
  id<MTLTensor> tensor =
      [buffer newTensorWithDescriptor:describe_tensor(layout, buffer.resourceOptions)
                               offset:start.offset()
                                error:&error];
  return require(tensor, Errc::Unavailable, "a tensor", error);
}

API_AVAILABLE_END
}  // namespace ferrule::metal
