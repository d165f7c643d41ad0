// Between the stand-in and the MSL that it has compiled for the host. It includes nothing, since
// MSL has no standard library.
#pragma once

namespace sim {

inline constexpr unsigned kSlots = 31;
inline constexpr unsigned kSimdWidth = 32;

// What a kernel's parameters can ask for, by the names of their attributes.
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
  void* buffer[kSlots];  // or a TensorView
  void* shared[kSlots];
};

// What a kernel declares at [[buffer(n)]].
struct Slot {
  unsigned alignment;            // 0 if nothing
  int tensor_type, tensor_rank;  // 0 unless it is a tensor
};

struct Kernel {
  const char* name;
  void (*run)(const Bindings&, const Thread&);
  Slot slots[kSlots];
  unsigned threadgroup_slots;       // a bit for each that it declares
  unsigned max_threads;             // from its attribute, or 0
  char *static_begin, *static_end;  // the threadgroup memory declared in its body
};

// What the lanes of a SIMD group brought to one call.
struct Lanes {
  unsigned long bits[kSimdWidth];
  unsigned active;  // a bit for each lane
  unsigned self;
  bool reduced;  // the first lane to go on leaves a reduction in bits[0] for the rest
};

// The calls that suspend a thread. `site` tells one call in the source from another.
struct Scheduler {
  void (*barrier)(int site);
  Lanes& (*exchange)(unsigned long bits, int site);
  const Thread& (*current)();
};

// A library exports this as `metal_sim_library`.
struct Library {
  const Kernel *const *begin, *const *end;
  Scheduler scheduler;  // filled in by the stand-in
};

}  // namespace sim
