// The interface between the stand-in and the MSL kernels that it has compiled for the host. It
// includes no header, since the kernels are compiled without the C++ standard library.
#pragma once

namespace sim {

inline constexpr unsigned kSlots = 31;
inline constexpr unsigned kSimdWidth = 32;

// A thread's built-in inputs. Each field has the name of its MSL attribute.
struct Thread {
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threads_per_threadgroup[3];  // smaller in an edge group
  unsigned dispatch_threads_per_threadgroup[3];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned thread_index_in_threadgroup[1];
  unsigned thread_index_in_simdgroup[1];
  unsigned simdgroup_index_in_threadgroup[1];
  unsigned simdgroups_per_threadgroup[1];
  unsigned threads_per_simdgroup[1];
};

// What a kernel is given for an MTLTensor. Axes are innermost first, and strides count elements.
struct TensorView {
  void* data;
  int type;  // an MTLTensorDataType
  int rank;
  long extents[16], strides[16];
};

struct Bindings {
  void* buffer[kSlots];  // for a tensor, this points to a TensorView
  void* shared[kSlots];
};

// What a kernel declares at [[buffer(n)]].
struct Slot {
  unsigned alignment;            // 0 if the kernel does not use the slot
  int tensor_type, tensor_rank;  // 0 unless it is a tensor
  unsigned size;                 // of what it points to
};

struct Kernel {
  const char* name;
  void (*run)(const Bindings&, const Thread&);
  Slot slots[kSlots];
  unsigned threadgroup_slots;       // bit n is set if it declares [[threadgroup(n)]]
  unsigned max_threads;             // its max_total_threads_per_threadgroup, or 0
  char *static_begin, *static_end;  // the threadgroup memory declared in its body
};

// The values that the lanes of a SIMD group passed to one SIMD operation.
struct Lanes {
  unsigned long bits[kSimdWidth];
  unsigned active;  // a bit for each lane that took part
  unsigned self;    // the lane that is running
  bool reduced;     // the first lane to resume has left the reduction's result in bits[0]
};

// A kernel's calls into the stand-in. `barrier` and `exchange` suspend the thread, and `site` is
// the call's source line.
struct Scheduler {
  void (*barrier)(int site);
  Lanes& (*exchange)(unsigned long bits, int site);
  const Thread& (*current)();
  void* (*reach)(unsigned long address, bool writes);  // the pointer for a GPU address
  long* products;                                      // counts matrix instructions' multiply-adds
};

// A library exports this as `metal_sim_library`.
struct Library {
  const Kernel *const *begin, *const *end;
  Scheduler scheduler;  // filled in by the stand-in
};

}  // namespace sim
