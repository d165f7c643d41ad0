// Definitions for the products that use TensorOps. A threadgroup accumulates one TILE x TILE square
// of the output in a cooperative tensor, and stores it once. A tensor lists its axes innermost
// first. matmul2d accepts no tensor of const elements, so the kernels' operands are not const.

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

// Loops over this thread's elements of a cooperative tensor. Their layout differs between GPUs, and
// some of a thread's slots may hold no element.
#define FOR_EACH_HELD(sums, i) \
  FR_UNROLL for (u16 i = 0; i < sums.get_capacity(); ++i) if (sums.is_valid_element(i))
