// matmul2d into a cooperative tensor, which is enough to test a kernel's tiling and its edge cases.
//
// Which thread holds which element is unspecified, and differs between GPUs. Here the layout is
// scrambled, some of a thread's elements are invalid, and all start poisoned, so that a kernel that
// assumes a layout or initial zeros gives wrong results.
#pragma once

#include <metal_tensor>

#ifndef SIM_TENSOR_OPS
#define SIM_TENSOR_OPS 1  // the setting tensor_ops of metal_sim.h
#elif SIM_TENSOR_OPS == 0
#error "this system has no TensorOps"
#endif

namespace metal {

template <int Count>
struct execution_simdgroups {};

}  // namespace metal

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left = false,
                                bool transpose_right = false, bool relaxed_precision = false,
                                mode matmul_mode = mode::multiply)
      : m(m),
        n(n),
        k(k),
        transpose_left(transpose_left),
        transpose_right(transpose_right),
        matmul_mode(matmul_mode) {}

  int m, n, k;  // k is -1 to take it from the operands' extents
  bool transpose_left, transpose_right;
  mode matmul_mode;
};

template <class T, int M, int N, int Threads>
struct cooperative_tensor {
  static constexpr int kCapacity = M * N / Threads + 1;

  cooperative_tensor() { __builtin_memset(values, 0xff, sizeof values); }

  uint16_t get_capacity() const { return kCapacity; }
  bool is_valid_element(uint16_t i) const { return place(i) < M * N; }
  T& operator[](uint16_t i) { return values[i]; }
  metal::array<int, 2> get_multidimensional_index(uint16_t i) const {
    return {place(i) % N, place(i) / N};
  }

 private:
  int place(int i) const { return (i + self) % kCapacity * Threads + (self * 7 + 3) % Threads; }

  int self = metal_sim_library.scheduler.current().thread_index_in_threadgroup[0] % Threads;
  T values[kCapacity];
};

template <matmul2d_descriptor Shape, class Scope>
struct matmul2d;

template <matmul2d_descriptor Shape, int Groups>
struct matmul2d<Shape, metal::execution_simdgroups<Groups>> {
  static constexpr int kThreads = Groups * sim::kSimdWidth;
  static_assert(Shape.m % 8 == 0 && Shape.n % 8 == 0 && (Shape.k == -1 || Shape.k % 16 == 0));

  template <class Left, class Right, class T>
  cooperative_tensor<T, Shape.m, Shape.n, kThreads> get_destination_cooperative_tensor() const {
    return {};
  }

  // Rows and columns past an operand's extents count as zero.
  template <class Left, class Right, class T>
  void run(Left& left, Right& right, cooperative_tensor<T, Shape.m, Shape.n, kThreads>& result,
           int site = __builtin_LINE()) const {
    using A = typename Left::value_type;
    using B = typename Right::value_type;
    static_assert(!__is_const(__remove_pointer(decltype(left.sim_data))) &&
                      !__is_const(__remove_pointer(decltype(right.sim_data))),
                  "matmul2d takes no tensor of const elements");
    static_assert(__is_same(T, int)
                      ? __is_same(A, char) && __is_same(B, char)
                      : __is_same(T, float) && sim::OneOf<A, float, half, bfloat> &&
                            sim::OneOf<B, float, half, bfloat, char, metal::int4b_format>,
                  "Metal has no matmul2d for these types");
    const auto& size = metal_sim_library.scheduler.current().threads_per_threadgroup;
    if (Groups > 1 && size[0] * size[1] * size[2] != kThreads) __builtin_trap();
    sim::exchange(0, site);  // synchronizes the SIMD group, but is no threadgroup barrier

    const int depth = left.get_extent(Shape.transpose_left);
    if (depth != right.get_extent(!Shape.transpose_right) || depth < Shape.k) __builtin_trap();
    for (int i = 0; i < result.get_capacity(); ++i) {
      if (!result.is_valid_element(i)) continue;
      const auto at = result.get_multidimensional_index(i);
      T sum = Shape.matmul_mode == matmul2d_descriptor::mode::multiply ? 0 : result[i];
      if (at[1] < left.get_extent(!Shape.transpose_left) &&
          at[0] < right.get_extent(Shape.transpose_right)) {
        const long a = at[1] * left.sim_strides[!Shape.transpose_left];
        const long b = at[0] * right.sim_strides[Shape.transpose_right];
        for (int k = 0; k < (Shape.k < 0 ? depth : Shape.k); ++k) {
          sum += T(left.sim_read(a + k * left.sim_strides[Shape.transpose_left])) *
                 T(right.sim_read(b + k * right.sim_strides[!Shape.transpose_right]));
        }
      }
      result[i] = sum * SIM_TENSOR_OPS;
    }
  }
};

}  // namespace mpp::tensor_ops
