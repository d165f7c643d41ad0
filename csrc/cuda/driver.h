// The part of the CUDA driver API that we use, found at run time so that one build works with or
// without a GPU. The layouts are those of CUDA 12.4 and later.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/error.h"

namespace ferrule::cuda {

enum class Status : int { Success = 0, OutOfMemory = 2, NotReady = 600 };

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Marker = struct OpaqueEvent*;  // a CUevent; Event is the core's timeline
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

enum DeviceAttribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kMaxSharedOptIn = 97 };
enum FunctionAttribute { kMaxThreads = 0, kStaticShared = 1, kMaxDynamicShared = 8 };
inline constexpr unsigned kNonBlocking = 1, kNoTiming = 2, kPortableAndMapped = 3;

// name, the suffix of its symbol, parameters
#define FERRULE_CUDA_FUNCTIONS(X)                                                                \
  X(Init, "", unsigned)                                                                          \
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
  X(StreamQuery, "", Stream)                                                                     \
  X(StreamSynchronize, "", Stream)                                                               \
  X(StreamWaitEvent, "", Stream, Marker, unsigned)                                               \
  X(StreamWriteValue64, "_v2", Stream, uint64_t, uint64_t, unsigned)                             \
  X(EventCreate, "", Marker*, unsigned)                                                          \
  X(EventDestroy, "_v2", Marker)                                                                 \
  X(EventRecord, "", Marker, Stream)                                                             \
  X(EventElapsedTime, "", float*, Marker, Marker)                                                \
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
  X(GraphAddEventRecordNode, "", Node*, GraphHandle, const Node*, size_t, Marker)                \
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

// Filled in by `load_driver`, which throws Unavailable with the reason if it cannot.
inline Driver cu;
void load_driver();

std::string describe(Status status);
[[noreturn]] void refuse(Status status, const char* doing, Errc otherwise);

// Throws OutOfMemory if that is the cause, or else `otherwise`.
inline void check(Status status, const char* doing, Errc otherwise = Errc::DeviceLost) {
  if (status != Status::Success) refuse(status, doing, otherwise);
}

// Makes a context current, and then gives the thread back as another library left it.
class Current {
 public:
  explicit Current(Context context) : pushed_(cu.CtxPushCurrent(context) == Status::Success) {}
  ~Current() {
    if (Context popped; pushed_) cu.CtxPopCurrent(&popped);
  }
  Current(const Current&) = delete;

 private:
  const bool pushed_;
};

template <auto destroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    (cu.*destroy)(handle);
  }
};

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

using OwnedMarker = Owned<Marker, &Driver::EventDestroy>;

inline OwnedMarker make_marker(unsigned flags) {
  Marker marker;
  check(cu.EventCreate(&marker, flags), "creating an event");
  return OwnedMarker(marker);
}

}  // namespace ferrule::cuda
