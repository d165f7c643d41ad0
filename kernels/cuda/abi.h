// The device side of csrc/core/base/abi.h, for CUDA.
//
// A generated kernel takes its argument block by value. A native kernel takes its parameters one by
// one instead: a pointer for each array, and each scalar by value.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;

#define FR_INLINE static __device__ __forceinline__

struct FrPrintLog {
  static constexpr u32 kCapacity = 1 << 17, kMaxValues = 64;

  u32 used, reserved;
  u64 dropped;
  u64 words[kCapacity + kMaxValues];
};

// Kernels are not told which submission they belong to, so that a graph's nodes need no patching. A
// kernel that faults takes `*ended + 1` as its submission's serial: submissions run one at a time,
// and each stores its serial in `*ended` when it finishes.
struct FrFaultLog {
  struct Record {
    u32 site, pipeline;
    u64 index, limit;
    u64 thread[3], axes;
  };
  static constexpr u64 kCapacity = 1024;  // kMaxInFlight

  u64 claimed;                // the last serial that reported a fault
  const volatile u64* ended;  // in host memory, as are the records
  volatile Record* records;
  FrPrintLog prints;  // the running submission's: the stream empties it after each that prints
};

struct FrLaunch {
  FrFaultLog* faults;
  u64 threads[3];
  u32 groups[3], group[3];
  u32 pipeline, cost;
};

template <int Words>
union FrBlock {
  FrLaunch launch;
  u64 words[Words];
};

// Programmatic dependent launch (sm_90 and later): a generated kernel, or a native kernel that
// promises `cuda_awaits`, may start while its predecessors still run.

// Allows this kernel's successors to start, once each of its workgroups has called this or ended.
FR_INLINE void fr_launch_successors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Each thread must call this before it touches global memory, and at least one thread of the grid
// must call it. So waiting is transitive: a kernel that has finished has waited for its own
// predecessors. A prefetch may come earlier, and so may a read of an array that is
// `Parameter::read_early`. The successors are allowed to start first, which takes their launch off
// the critical path.
FR_INLINE void fr_await_predecessors() {
  fr_launch_successors();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FR_INLINE bool fr_outside_grid(const FrLaunch& launch) {
  return u64(blockIdx.x) * blockDim.x + threadIdx.x >= launch.threads[0] ||
         u64(blockIdx.y) * blockDim.y + threadIdx.y >= launch.threads[1] ||
         u64(blockIdx.z) * blockDim.z + threadIdx.z >= launch.threads[2];
}

// A thread keeps its first fault in registers and reports it on exit. A check then has no branch,
// and loads stay in flight together.
template <class T>
struct FrFault {
  u32 site;
  T index, limit;
};

template <class T, class Index>
FR_INLINE bool fr_check(FrFault<T>& fault, u32 site, Index index, Index limit) {
  const bool ok = index < limit;
  if (!ok && fault.site == 0) fault = {site, index, limit};
  return ok;
}

// Whether `first + k * (second - first) < limit` for each k below `count`. The stride may be
// negative.
template <class Index, class Count>
FR_INLINE bool fr_stays_below(Index first, Index second, Count count, Index limit) {
  const Index up = second - first, down = first - second;
  if (first >= limit || up == 0) return first < limit;
  return count - 1 <= (up <= down ? (limit - 1 - first) / up : first / down);
}

// The thread's global id along an axis. The asm reads the special registers anew, so that no id has
// to stay in a register for the sake of a report.
#define FR_GLOBAL_ID_AGAIN(id, axis)                              \
  {                                                               \
    u32 group, size, local;                                       \
    asm volatile("mov.u32 %0, %%ctaid." #axis ";" : "=r"(group)); \
    asm volatile("mov.u32 %0, %%ntid." #axis ";" : "=r"(size));   \
    asm volatile("mov.u32 %0, %%tid." #axis ";" : "=r"(local));   \
    id = u64(group) * size + local;                               \
  }

// A kernel with assertions reports `WithThread`.
template <bool WithThread = false, class T>
FR_INLINE void fr_report(const FrLaunch& launch, const FrFault<T>& fault) {
  if (fault.site == 0) return;
  FrFaultLog& log = *launch.faults;
  const u64 serial = *log.ended + 1;
  if (atomicExch(&log.claimed, serial) == serial) return;
  volatile FrFaultLog::Record& record = log.records[serial % FrFaultLog::kCapacity];
  record.pipeline = launch.pipeline;
  record.index = fault.index;
  record.limit = fault.limit;
  if (WithThread) {
    // As a loop, this needs the registers of one axis and not of three.
#pragma unroll 1
    for (int axis = 0; axis < 3; ++axis) {
      u64 id = 0;
      if (axis == 0) FR_GLOBAL_ID_AGAIN(id, x)
      if (axis == 1) FR_GLOBAL_ID_AGAIN(id, y)
      if (axis == 2) FR_GLOBAL_ID_AGAIN(id, z)
      record.thread[axis] = id;
    }
    record.axes = launch.threads[2] > 1 ? 3 : launch.threads[1] > 1 ? 2 : 1;
  }
  record.site = fault.site;
  __threadfence_system();
}

// Claims a record of `count` values for the kernel's format number `format`. Returns where the
// values go, or null if the log is full. Call it after `fr_await_predecessors`.
FR_INLINE u64* fr_print(const FrLaunch& launch, u32 format, u32 count) {
  FrPrintLog& log = launch.faults->prints;
  u32 at = *static_cast<volatile u32*>(&log.used);
  if (at < FrPrintLog::kCapacity) at = atomicAdd(&log.used, 1 + count);
  if (at >= FrPrintLog::kCapacity) {
    atomicAdd(&log.dropped, u64(1));
    return nullptr;
  }
  log.words[at] = u64(launch.pipeline) << 32 | format;
  return log.words + at + 1;
}
