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

// Kernels are not told which submission they belong to, so that a graph's nodes need no patching. A
// kernel that faults takes `*ended + 1` as its submission's serial: submissions run one at a time,
// and each stores its serial in `*ended` when it finishes.
struct FrFaultLog {
  struct Record {
    u32 site, pipeline;
    u64 index, limit;
  };
  static constexpr u64 kCapacity = 1024;  // kMaxInFlight

  u64 claimed;                // the last serial that reported a fault
  const volatile u64* ended;  // in host memory, as are the records
  volatile Record* records;
};

struct FrLaunch {
  FrFaultLog* faults;
  u64 threads[3];
  u32 groups[3], group[3];
  u32 pipeline, reserved;
};

template <int Words>
union FrBlock {
  FrLaunch launch;
  u64 words[Words];
};

// Programmatic dependent launch (sm_90 and later): a generated kernel, or a native kernel that
// promises `cuda_awaits`, may start while its predecessors still run. Each of its threads must call
// this before it reads or writes global memory (a prefetch may come earlier), and before it exits.
// So waiting is transitive: a kernel that has finished has waited for its own predecessors.
// The call also allows this kernel's successors to start.
FR_INLINE void fr_await_predecessors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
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

template <class T>
FR_INLINE void fr_report(const FrLaunch& launch, const FrFault<T>& fault) {
  if (fault.site == 0) return;
  FrFaultLog& log = *launch.faults;
  const u64 serial = *log.ended + 1;
  if (atomicExch(&log.claimed, serial) == serial) return;
  volatile FrFaultLog::Record& record = log.records[serial % FrFaultLog::kCapacity];
  record.pipeline = launch.pipeline;
  record.index = fault.index;
  record.limit = fault.limit;
  record.site = fault.site;
  __threadfence_system();
}
