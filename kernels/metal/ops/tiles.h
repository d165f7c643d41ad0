// What the products on TensorOps share. A threadgroup keeps one TILE x TILE square of the output in
// a cooperative tensor and stores it once. Tensors list their axes innermost first, and matmul2d
// takes none whose elements are const.

using mpp::tensor_ops::matmul2d;
using mpp::tensor_ops::matmul2d_descriptor;

typedef metal::dextents<i32, 2> Extents;
typedef metal::execution_simdgroups<SIMD_GROUPS> Scope;

template <class Element>
using Matrix = metal::tensor<Element, Extents, metal::tensor_inline>;

enum : int { kWholeDepth = static_cast<int>(metal::dynamic_extent) };

// Both operands have K innermost.
#define TILE_PRODUCT(depth)                                  \
  matmul2d_descriptor(TILE, TILE, depth, false, true, false, \
                      matmul2d_descriptor::mode::multiply_accumulate)

// Which elements a thread holds differs between GPUs, and some of its places may be unused.
#define FOR_EACH_HELD(sums, i) \
  FR_UNROLL for (u16 i = 0; i < sums.get_capacity(); ++i) if (sums.is_valid_element(i))
