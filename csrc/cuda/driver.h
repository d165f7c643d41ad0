// The part of the CUDA driver API that we use, found at run time so that one build works with or
// without a GPU. tests/unit/test_cuda_header.py checks it against NVIDIA's cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/error.h"

namespace ferrule::cuda {

// CUDA 12.4, as cuDriverGetVersion counts: the first to have all the functions below.
inline constexpr int kOldestDriver = 12040;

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
  CaptureWrongThread = 908,  // the last
};

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using CudaEvent = struct OpaqueEvent*;  // a CUevent; Event is the core's timeline
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using GraphHandle = struct OpaqueGraph*;
using GraphExec = struct OpaqueGraphExec*;
using Node = struct OpaqueNode*;

struct Geometry {
  unsigned groups[3], group[3], shared_bytes;
};

struct NodeParams {
  Function function;
  Geometry geometry;
  void** arguments;
  void* unused[3] = {};
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  Geometry geometry;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct EdgeData {
  uint8_t from_port, to_port, type, reserved[5];
};

// Both let a kernel start before those ahead of it have ended.
inline constexpr LaunchAttribute kProgrammaticLaunch{6, {1}};
inline constexpr EdgeData kProgrammaticEdge{1, 0, 1, {}};

enum DeviceAttribute {
  kMultiprocessors = 16,
  kMajor = 75,
  kMinor = 76,
  kMaxSharedOptIn = 97,
  kCanWriteValue64 = 122,
};
enum FunctionAttribute { kMaxThreads = 0, kStaticShared = 1, kMaxDynamicShared = 8 };
enum CaptureMode : int { kRelaxedCapture = 2 };
enum CaptureStatus : int { kNotCapturing = 0 };
inline constexpr unsigned kNonBlocking = 1, kBlockingSync = 1, kNoTiming = 2,
                          kPortableAndMapped = 3;
inline const Stream kLegacyStream = reinterpret_cast<Stream>(1);

// name, the suffix of its symbol, parameters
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
  X(MemsetD8Async, "", uint64_t, uint8_t, size_t, Stream)                                        \
  X(StreamCreate, "", Stream*, unsigned)                                                         \
  X(StreamDestroy, "_v2", Stream)                                                                \
  X(StreamIsCapturing, "", Stream, CaptureStatus*)                                               \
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
  X(LaunchKernelEx, "", const LaunchConfig*, Function, void**, void**)                           \
  X(GraphCreate, "", GraphHandle*, unsigned)                                                     \
  X(GraphDestroy, "", GraphHandle)                                                               \
  X(GraphAddKernelNode, "_v2", Node*, GraphHandle, const Node*, size_t, const NodeParams*)       \
  X(GraphAddEventRecordNode, "", Node*, GraphHandle, const Node*, size_t, CudaEvent)             \
  X(GraphAddDependencies, "_v2", GraphHandle, const Node*, const Node*, const EdgeData*, size_t) \
  X(GraphInstantiateWithFlags, "", GraphExec*, GraphHandle, unsigned long long)                  \
  X(GraphExecKernelNodeSetParams, "_v2", GraphExec, Node, const NodeParams*)                     \
  X(GraphExecDestroy, "", GraphExec)                                                             \
  X(GraphLaunch, "", GraphExec, Stream)

struct Driver {
#define FERRULE_DECLARE(name, suffix, ...) Status (*name)(__VA_ARGS__);
  FERRULE_CUDA_FUNCTIONS(FERRULE_DECLARE)
#undef FERRULE_DECLARE
};

// Filled in by `load_driver`, which gives the driver's version, or throws Unavailable with the
// reason.
inline Driver cu;
int load_driver();

std::string describe(Status status);
[[noreturn]] void throw_error(Status status, const char* doing, Errc otherwise);

// Throws OutOfMemory if that is the cause, or else `otherwise`.
inline void check(Status status, const char* doing, Errc otherwise = Errc::DeviceLost) {
  if (status != Status::Success) throw_error(status, doing, otherwise);
}

// For a call whose failure has no caller to throw to: prints the failure, unless it is sticky,
// which every later call reports anyway.
void print_failure(Status status, const char* doing) noexcept;

inline bool is_capture_error(Status status) {
  return status >= Status::CaptureUnsupported && status <= Status::CaptureWrongThread;
}

// Whether the context is beyond use. An unknown error counts as sticky, so that no wait hangs on
// it.
bool is_sticky(Status status);

// Whether work on `stream` would join or invalidate a graph capture. Asking harms no capture.
bool is_capturing(Stream stream);

// While any thread captures a graph in the global mode, as PyTorch does by default, calls such as
// cuMemAlloc and cuStreamQuery fail and invalidate the capture, unless their thread is relaxed.
// Ours are safe to allow, since we never put work on a stream that is being captured.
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

// Makes a context current and relaxes the thread, and then gives the thread back as another library
// left it. Every driver call on a context is made inside one.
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

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

using OwnedEvent = Owned<CudaEvent, &Driver::EventDestroy>;

inline OwnedEvent make_event(unsigned flags) {
  CudaEvent event;
  check(cu.EventCreate(&event, flags), "creating an event");
  return OwnedEvent(event);
}

}  // namespace ferrule::cuda
