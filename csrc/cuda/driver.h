// The part of the CUDA driver API that we use, loaded with dlopen so that one build works with or
// without a GPU. tests/unit/test_cuda_header.py checks it against NVIDIA's cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/error.h"

namespace ferrule::cuda {

// CUDA 12.4, as cuDriverGetVersion counts: the first to have all the functions below.
inline constexpr int kOldestDriver = 12040;

// CUresult.
enum class Status : int {
  Success = 0,
  InvalidValue = 1,
  OutOfMemory = 2,
  InvalidHandle = 400,
  NotReady = 600,
  NotPermitted = 800,
  NotSupported = 801,
  CaptureUnsupported = 900,  // the first of the errors about stream capture
  CaptureImplicit = 906,
  CaptureWrongThread = 908,  // the last of the errors about stream capture
};

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using CudaEvent = struct OpaqueEvent*;  // a CUevent, not the core's Event
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using GraphHandle = struct OpaqueGraph*;
using GraphExec = struct OpaqueGraphExec*;
using Node = struct OpaqueNode*;
using UserObject = struct OpaqueUserObject*;

struct Geometry {
  unsigned groups[3], group[3], shared_bytes;
};

// CUDA_KERNEL_NODE_PARAMS.
struct NodeParams {
  Function function;
  Geometry geometry;
  void** arguments;
  void* unused[3] = {};
};

// CUlaunchAttribute.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

// CUlaunchConfig.
struct LaunchConfig {
  Geometry geometry;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// CUgraphEdgeData.
struct EdgeData {
  uint8_t from_port, to_port, type, reserved[5];
};

// Programmatic dependent launch (PDL, sm_90 and later), on a stream and as a graph edge. The kernel
// may start before its predecessor has ended, and must itself wait with griddepcontrol.wait.
inline constexpr LaunchAttribute kProgrammaticLaunch{6, {1}};
inline constexpr EdgeData kProgrammaticEdge{1, 0, 1, {}};

// CUDA_MEMCPY2D, and the fields that it has for each side of the copy.
enum MemoryType : int { kHostMemory = 1, kDeviceMemory = 2 };
struct CopySide {
  size_t x, y;
  MemoryType type;
  void* host;
  uint64_t device;
  void* array;
  size_t pitch;
};
struct Copy2D {
  CopySide from, to;
  size_t width, height;  // in bytes, and in rows
};

enum DeviceAttribute {
  kMultiprocessors = 16,
  kMajor = 75,
  kMinor = 76,
  kMaxSharedOptIn = 97,
  kCanWriteValue64 = 122,
};
enum FunctionAttribute {
  kMaxThreads = 0,
  kStaticShared = 1,
  kMaxDynamicShared = 8,
  kClusterWidth = 11
};
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};
enum MapElement { kMapOf16Bits = 1 };
enum MapInterleave { kNotInterleaved = 0 };
enum MapSwizzle { kSwizzle128 = 3 };
enum MapPromotion { kPromote256 = 3 };  // how many bytes L2 fetches at a miss
enum MapFill { kFillWithZeros = 0 };
enum CaptureMode : int { kRelaxedCapture = 2 };
enum CaptureStatus : int { kNotCapturing = 0 };
inline constexpr unsigned kNonBlocking = 1, kBlockingSync = 1, kNoTiming = 2,
                          kPortableAndMapped = 3, kNoDestructorSync = 1;
inline const Stream kLegacyStream = reinterpret_cast<Stream>(1);

// Each row has a function's name without "cu", the version suffix of its symbol, and its
// parameters.
#define FERRULE_CUDA_FUNCTIONS(X)                                                                \
  X(Init, "", unsigned)                                                                          \
  X(DriverGetVersion, "", int*)                                                                  \
  X(ThreadExchangeStreamCaptureMode, "", CaptureMode*)                                           \
  X(GetErrorName, "", Status, const char**)                                                      \
  X(GetErrorString, "", Status, const char**)                                                    \
  X(DeviceGetCount, "", int*)                                                                    \
  X(DeviceGet, "", int*, int)                                                                    \
  X(DeviceGetName, "", char*, int, int)                                                          \
  X(DeviceGetAttribute, "", int*, DeviceAttribute, int)                                          \
  X(DeviceTotalMem, "_v2", size_t*, int)                                                         \
  X(DevicePrimaryCtxRetain, "", Context*, int)                                                   \
  X(CtxPushCurrent, "_v2", Context)                                                              \
  X(CtxPopCurrent, "_v2", Context*)                                                              \
  X(MemAlloc, "_v2", uint64_t*, size_t)                                                          \
  X(MemFree, "_v2", uint64_t)                                                                    \
  X(MemHostAlloc, "", void**, size_t, unsigned)                                                  \
  X(MemFreeHost, "", void*)                                                                      \
  X(MemcpyHtoDAsync, "_v2", uint64_t, const void*, size_t, Stream)                               \
  X(MemcpyDtoHAsync, "_v2", void*, uint64_t, size_t, Stream)                                     \
  X(Memcpy2DAsync, "_v2", const Copy2D*, Stream)                                                 \
  X(MemsetD2D8Async, "", uint64_t, size_t, uint8_t, size_t, size_t, Stream)                      \
  X(MemsetD8Async, "", uint64_t, uint8_t, size_t, Stream)                                        \
  X(StreamCreate, "", Stream*, unsigned)                                                         \
  X(StreamDestroy, "_v2", Stream)                                                                \
  X(StreamIsCapturing, "", Stream, CaptureStatus*)                                               \
  X(StreamGetCaptureInfo, "_v3", Stream, CaptureStatus*, uint64_t*, GraphHandle*, const Node**,  \
    const EdgeData**, size_t*)                                                                   \
  X(StreamQuery, "", Stream)                                                                     \
  X(StreamSynchronize, "", Stream)                                                               \
  X(StreamWaitEvent, "", Stream, CudaEvent, unsigned)                                            \
  X(StreamWriteValue64, "_v2", Stream, uint64_t, uint64_t, unsigned)                             \
  X(EventCreate, "", CudaEvent*, unsigned)                                                       \
  X(EventDestroy, "_v2", CudaEvent)                                                              \
  X(EventRecord, "", CudaEvent, Stream)                                                          \
  X(EventSynchronize, "", CudaEvent)                                                             \
  X(EventElapsedTime, "", float*, CudaEvent, CudaEvent)                                          \
  X(ModuleLoadData, "", Module*, const void*)                                                    \
  X(ModuleUnload, "", Module)                                                                    \
  X(ModuleGetFunction, "", Function*, Module, const char*)                                       \
  X(FuncGetAttribute, "", int*, FunctionAttribute, Function)                                     \
  X(FuncSetAttribute, "", Function, FunctionAttribute, int)                                      \
  X(FuncGetParamInfo, "", Function, size_t, size_t*, size_t*)                                    \
  X(TensorMapEncodeTiled, "", TensorMap*, MapElement, uint32_t, void*, const uint64_t*,          \
    const uint64_t*, const uint32_t*, const uint32_t*, MapInterleave, MapSwizzle, MapPromotion,  \
    MapFill)                                                                                     \
  X(LaunchKernelEx, "", const LaunchConfig*, Function, void**, void**)                           \
  X(GraphCreate, "", GraphHandle*, unsigned)                                                     \
  X(GraphDestroy, "", GraphHandle)                                                               \
  X(GraphAddKernelNode, "_v2", Node*, GraphHandle, const Node*, size_t, const NodeParams*)       \
  X(GraphAddEventRecordNode, "", Node*, GraphHandle, const Node*, size_t, CudaEvent)             \
  X(GraphAddDependencies, "_v2", GraphHandle, const Node*, const Node*, const EdgeData*, size_t) \
  X(GraphInstantiateWithFlags, "", GraphExec*, GraphHandle, unsigned long long)                  \
  X(GraphExecKernelNodeSetParams, "_v2", GraphExec, Node, const NodeParams*)                     \
  X(UserObjectCreate, "", UserObject*, void*, void (*)(void*), unsigned, unsigned)               \
  X(UserObjectRelease, "", UserObject, unsigned)                                                 \
  X(GraphRetainUserObject, "", GraphHandle, UserObject, unsigned, unsigned)                      \
  X(GraphExecDestroy, "", GraphExec)                                                             \
  X(GraphLaunch, "", GraphExec, Stream)

struct Driver {
#define FERRULE_DECLARE(name, suffix, ...) Status (*name)(__VA_ARGS__);
  FERRULE_CUDA_FUNCTIONS(FERRULE_DECLARE)
#undef FERRULE_DECLARE
};

// `load_driver` fills in `cu` and returns the driver's version, or throws Unavailable with the
// reason. It is thread-safe.
inline Driver cu;
int load_driver();

std::string describe(Status status);
[[noreturn]] void throw_error(Status status, const char* doing, Errc otherwise);

// Throws unless `status` is Success. The error is `otherwise`, except that a lack of memory is
// OutOfMemory where `otherwise` is not Unavailable.
inline void check(Status status, const char* doing, Errc otherwise = Errc::DeviceLost) {
  if (status != Status::Success) throw_error(status, doing, otherwise);
}

// For destructors and background threads, which cannot throw: prints the failure to stderr. A
// sticky error is not printed, since every later call reports it.
void print_failure(Status status, const char* doing) noexcept;

inline bool is_capture_error(Status status) {
  return status >= Status::CaptureUnsupported && status <= Status::CaptureWrongThread;
}

// Whether the error is sticky: the context is unusable, and every later call fails. An unknown
// error counts as sticky, so that no wait hangs on it.
bool is_sticky(Status status);

// Whether work on `stream` would join or invalidate a graph capture. The query itself invalidates
// no capture.
bool is_capturing(Stream stream);

// Puts this thread in the relaxed stream capture mode, and restores its mode on exit.
//
// While any thread captures a graph in the global mode, as PyTorch does by default, calls such as
// cuMemAlloc and cuStreamQuery fail and invalidate the capture, unless the calling thread is in the
// relaxed mode. That mode is safe for us, since captured work never depends on those calls.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope()
      : exchanged_(cu.ThreadExchangeStreamCaptureMode(&mode_) == Status::Success) {}
  ~RelaxedCaptureScope() {
    if (exchanged_) cu.ThreadExchangeStreamCaptureMode(&mode_);
  }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;

 private:
  CaptureMode mode_ = kRelaxedCapture;
  const bool exchanged_;
};

// Makes a context current, in the relaxed capture mode. On exit it restores the thread's previous
// context and mode, which may be another library's. Every driver call that needs a context is made
// inside a ContextScope.
class ContextScope {
 public:
  explicit ContextScope(Context context) : pushed_(cu.CtxPushCurrent(context) == Status::Success) {}
  ~ContextScope() {
    Context popped;
    if (pushed_) cu.CtxPopCurrent(&popped);
  }
  ContextScope(const ContextScope&) = delete;

 private:
  const bool pushed_;
  const RelaxedCaptureScope relaxed_;
};

template <auto destroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    print_failure((cu.*destroy)(handle), "releasing a resource");
  }
};

// Owns a driver handle. The context must be current when it is destroyed.
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

using OwnedEvent = Owned<CudaEvent, &Driver::EventDestroy>;

inline OwnedEvent make_event(unsigned flags) {
  CudaEvent event;
  check(cu.EventCreate(&event, flags), "creating an event");
  return OwnedEvent(event);
}

}  // namespace ferrule::cuda
