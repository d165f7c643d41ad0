// matmul2d into a cooperative tensor, which is enough to test a kernel's tiling and its edge cases.
//
// Which thread holds which element is unspecified, and differs between GPUs. In the form that tiles
// use, the layout here is the one that others have measured on an M5. In any other it is scrambled,
// and some of a thread's elements are invalid. All elements start poisoned.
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
using execution_simdgroup = execution_simdgroups<1>;

}  // namespace metal

namespace mpp::tensor_ops {

constexpr int kWrongFactor = SIM_TENSOR_OPS == 2 ? 2 : 1;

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
      result[i] = sum * kWrongFactor;
    }
  }
};

// A matrix of 16 rows that one SIMD group holds. Each 16 columns take 8 of a lane's slots: a run of
// 4 in one row, and then the same run 8 rows below.
template <class T, int Columns>
struct simdgroup_tensor {
  using Lanes = sim::MatrixLanes<SIM_TENSOR_OPS != 3>;

  simdgroup_tensor() { __builtin_memset(values, 0xff, sizeof values); }

  uint16_t get_capacity() const { return Columns / 2; }
  bool is_valid_element(uint16_t) const { return true; }
  T& operator[](uint16_t i) { return values[i]; }

  // The run that starts at a column, in the SIMD group whose tensors are `of(lane)`.
  static T* sim_run(auto of, int row, int column) {
    return of(Lanes::lane(row % 8, column / 4 % 4))->values + column / 16 * 8 + row / 8 * 4;
  }

  T values[Columns / 2];
};

// The form with a cooperative left operand, in the one shape whose layout is known.
template <matmul2d_descriptor Shape>
  requires(Shape.m == 16 && Shape.n == 32 && Shape.k == 16 && !Shape.transpose_left &&
           Shape.matmul_mode == matmul2d_descriptor::mode::multiply_accumulate)
struct matmul2d<Shape, metal::execution_simdgroup> {
  template <class A, class B, class T>
  simdgroup_tensor<A, 16> get_left_input_cooperative_tensor() const {
    static_assert(
        __is_same(A, B) && (__is_same(T, int) ? __is_same(A, char)
                                              : __is_same(T, float) && sim::OneOf<A, half, bfloat>),
        "the stand-in has no matmul2d for these types in one SIMD group");
    return {};
  }

  template <class Left, class Right, class T>
  simdgroup_tensor<T, 32> get_destination_cooperative_tensor() const {
    return {};
  }

  // The first lane to resume computes for all 32. Columns past the right's extent get no terms.
  template <class A, class T>
  __attribute__((noinline, no_sanitize("undefined"))) void run(
      simdgroup_tensor<A, 16>& left,
      metal::tensor<threadgroup A, metal::dextents<int, 2>, metal::tensor_inline>& right,
      simdgroup_tensor<T, 32>& result, int site = __builtin_LINE()) const {
    struct Operands {
      simdgroup_tensor<A, 16>* left;
      simdgroup_tensor<T, 32>* result;
      threadgroup A* right;
    } mine{&left, &result, right.sim_data};
    sim::Lanes& lanes = sim::gather_simd_group((ulong)&mine, site);
    if (lanes.reduced) return;
    lanes.reduced = true;
    const auto of = [&](int lane) { return (const Operands*)lanes.bits[lane]; };
    for (int lane = 0; lane < 32; ++lane) {
      if (of(lane)->right != right.sim_data) __builtin_trap();
    }
    const int width = right.get_extent(Shape.transpose_right);
    if (right.get_extent(!Shape.transpose_right) != 16 || right.get_stride(0) != 1)
      __builtin_trap();

    *metal_sim_library.scheduler.products += 16 * 16 * width;
    using Row = metal::vec<T, 32>;
    T terms[16][32] __attribute__((aligned(sizeof(Row)))) = {};
    for (int k = 0; k < 16; ++k) {
      const threadgroup A* from = right.sim_data + k * right.sim_strides[!Shape.transpose_right];
      const long step = right.sim_strides[Shape.transpose_right];
      for (int n = 0; n < width && n < 32; ++n) terms[k][n] = T(from[n * step]) * kWrongFactor;
    }
    const auto lefts = [&](int lane) { return of(lane)->left; };
    const auto results = [&](int lane) { return of(lane)->result; };
    for (int row = 0; row < 16; ++row) {
      Row sums;
#pragma unroll
      for (int n = 0; n < 32; n += 4) {
        __builtin_memcpy((T*)&sums + n, result.sim_run(results, row, n), 4 * sizeof(T));
      }
      for (int k = 0; k < 16; k += 4) {
        const A* factors = left.sim_run(lefts, row, k);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums += T(factors[e]) * *(const Row*)terms[k + e];
      }
#pragma unroll
      for (int n = 0; n < 32; n += 4) {
        __builtin_memcpy(result.sim_run(results, row, n), (T*)&sums + n, 4 * sizeof(T));
      }
    }
  }
};

}  // namespace mpp::tensor_ops
