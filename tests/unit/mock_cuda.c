// A libcuda.so.1 with no GPU behind it. Memory is the host's and kernels do nothing, but it
// enforces cuda.h's rules on stream capture, and fails where a test asks. For each driver function
// that is not defined here, test_cuda_driver.py adds a stub that succeeds.
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { kRelaxed = 2 };
enum {
  kInvalidValue = 1,
  kNotReady = 600,
  kNotSupported = 801,
  kProhibited = 900,
  kImplicit = 906
};
#define LEGACY_STREAM ((void*)1)

// What a test sets.
int driver_version = 13000, capability = 90, can_write_values = 1, query_error, free_error;
int capturing, captured_stream;  // some thread is capturing `captured_stream`, in the global mode
int capture_is_blocking;         // the legacy default stream synchronizes with `captured_stream`
int stalled;                     // submissions end only at a cuStreamQuery after this is cleared

int print_words, print_format;  // each kernel claims this many words of the print log, and writes
                                // its pipeline and this format number to each
int launch_error, pin_error;

// What a test reads.
_Atomic int invalidated, live_allocations, queries, legacy_waits, legacy_waits_at_last_free;
_Atomic int published, launch_shared_bytes, allowed_shared_bytes, pitched_copies, longest_read;
_Atomic int pinned_allocations, instantiations, patches, launches, launch_stream, stream_waits;

static _Thread_local int mode;
static char ordinary_kernel, write_value_kernel, handle;
static uint64_t* _Atomic stalled_address;
static uint64_t stalled_serial;

int thread_mode(void) { return mode; }

// For calls that cuda.h prohibits during a global capture, unless the thread's mode is relaxed.
static int unsafe_call(void) {
  if (!capturing || mode == kRelaxed) return 0;
  ++invalidated;
  return kProhibited;
}

static int use_stream(void* stream) {
  if (!capturing) return 0;
  if (stream == LEGACY_STREAM && capture_is_blocking) {
    ++invalidated;
    return kImplicit;
  }
  if ((intptr_t)stream != captured_stream) return 0;
  ++invalidated;
  return kProhibited;
}

int cuThreadExchangeStreamCaptureMode(int* other) {
  const int before = mode;
  mode = *other;
  *other = before;
  return 0;
}

int cuStreamIsCapturing(void* stream, int* status) {
  if (capturing && capture_is_blocking && stream == LEGACY_STREAM) return kImplicit;
  *status = capturing && (intptr_t)stream == captured_stream;
  return 0;
}

// NVRTC calls this to find the driver's compile cache.
int cuGetExportTable(void** table, void* id) { return kNotSupported; }

int cuDriverGetVersion(int* version) {
  *version = driver_version;
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

int cuDeviceGetName(char* name, int size, int device) {
  strcpy(name, "Mock GPU");
  return 0;
}

int cuDeviceTotalMem_v2(size_t* nbytes, int device) {
  *nbytes = 16 << 20;
  return 0;
}

int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75    ? capability / 10
           : which == 76  ? capability % 10
           : which == 97  ? 99 << 10
           : which == 122 ? can_write_values
                          : 4;
  return 0;
}

int cuMemAlloc_v2(void** memory, size_t nbytes) {
  if (unsafe_call()) return kProhibited;
  ++live_allocations;
  return posix_memalign(memory, 256, nbytes);
}

int cuMemFree_v2(void* memory) {
  if (unsafe_call()) return kProhibited;
  if (free_error) return free_error;
  legacy_waits_at_last_free = legacy_waits;
  free(memory);
  --live_allocations;
  return 0;
}

int cuMemHostAlloc(void** memory, size_t nbytes, unsigned flags) {
  if (unsafe_call()) return kProhibited;
  if (pin_error) return pin_error;
  ++pinned_allocations;
  return posix_memalign(memory, 256, nbytes);
}

int cuMemFreeHost(void* memory) {
  if (unsafe_call()) return kProhibited;
  free(memory);
  return 0;
}

int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t n, void* s) {
  memcpy(to, from, n);
  return 0;
}

int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t n, void* s) {
  if (n > longest_read) longest_read = n;
  memcpy(to, from, n);
  return 0;
}

typedef struct {
  size_t x, y;
  int type;  // 1 for the host, and 2 for the device
  char *host, *device, *array;
  size_t pitch;
} CopySide;
typedef struct {
  CopySide from, to;
  size_t width, height;
} Copy2D;

static char* row_of(const CopySide* side, size_t row) {
  return (side->type == 1 ? side->host : side->device) + (side->y + row) * side->pitch + side->x;
}

static int is_pitch_for(size_t pitch, size_t width) { return width <= pitch && pitch <= INT32_MAX; }

int cuMemcpy2DAsync_v2(const Copy2D* copy, void* s) {
  if (!is_pitch_for(copy->from.pitch, copy->width) || !is_pitch_for(copy->to.pitch, copy->width)) {
    return kInvalidValue;
  }
  ++pitched_copies;
  for (size_t row = 0; row < copy->height; ++row) {
    memcpy(row_of(&copy->to, row), row_of(&copy->from, row), copy->width);
  }
  return 0;
}

int cuMemsetD8Async(void* to, unsigned char value, size_t n, void* s) {
  memset(to, value, n);
  return 0;
}

int cuMemsetD2D8Async(char* to, size_t pitch, unsigned char value, size_t width, size_t height,
                      void* s) {
  if (!is_pitch_for(pitch, width)) return kInvalidValue;
  ++pitched_copies;
  for (size_t row = 0; row < height; ++row) memset(to + row * pitch, value, width);
  return 0;
}

int cuStreamCreate(void** stream, unsigned flags) {
  *stream = &handle;
  return 0;
}

int cuStreamSynchronize(void* stream) { return unsafe_call(); }

int cuStreamWaitEvent(void* stream, void* event, unsigned flags) {
  ++stream_waits;
  return use_stream(stream);
}

int cuEventCreate(void** event, unsigned flags) {
  *event = &handle;
  return 0;
}

int cuEventRecord(void* event, void* stream) { return use_stream(stream); }

int cuEventSynchronize(void* event) {
  if (unsafe_call()) return kProhibited;
  ++legacy_waits;
  return 0;
}

static int end_submission(uint64_t* address, uint64_t serial) {
  if (stalled) {
    stalled_serial = serial;
    stalled_address = address;
  } else {
    __atomic_store_n(address, serial, __ATOMIC_RELEASE);
  }
  return 0;
}

int cuStreamWriteValue64_v2(void* stream, uint64_t* address, uint64_t value, unsigned flags) {
  return can_write_values ? end_submission(address, value) : kNotSupported;
}

int cuStreamQuery(void* stream) {
  ++queries;
  if (unsafe_call()) return kProhibited;
  if (stalled) return query_error ?: kNotReady;
  uint64_t* const address = atomic_exchange(&stalled_address, NULL);
  return address ? end_submission(address, stalled_serial) : 0;
}

int cuModuleLoadData(void** module, void* image) {
  if (unsafe_call()) return kProhibited;
  *module = &handle;
  return 0;
}

int cuModuleUnload(void* module) { return unsafe_call(); }

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = strcmp(name, "publish") ? &ordinary_kernel : &write_value_kernel;
  return 0;
}

int cuFuncGetAttribute(int* value, int which, void* function) {
  *value = which ? 0 : 1024;
  return 0;
}

int cuFuncSetAttribute(void* function, int which, int n) {
  allowed_shared_bytes = n;
  return 0;
}

// Does what fr_print does. `block` is a generated kernel's argument block.
static void print(const uint64_t* block) {
  uint64_t* const log = (uint64_t*)block[0] + 3;  // FrFaultLog::prints
  for (int n = 0; n < print_words; ++n) log[2 + log[0]++] = block[7] << 32 | print_format;
}

int cuLaunchKernelEx(const unsigned* config, void* function, void** arguments, void** extra) {
  if (function != &write_value_kernel) {
    launch_shared_bytes = config[6];
    launch_stream = config[8];
    ++launches;
    if (print_words) print(arguments[0]);
    return launch_error;
  }
  ++published;
  return end_submission(*(uint64_t**)arguments[0], *(uint64_t*)arguments[1]);
}

// Graphs

int cuGraphInstantiateWithFlags(void** exec, void* graph, uint64_t flags) {
  *exec = &handle;
  ++instantiations;
  return 0;
}

int cuGraphExecKernelNodeSetParams_v2(void* exec, void* node, void* params) {
  ++patches;
  return 0;
}

int cuGraphLaunch(void* exec, void* stream) {
  launch_stream = (intptr_t)stream;
  return use_stream(stream);
}

// The graph that is being captured holds one user object, until `destroy_graph`.
static void (*destroy_user_object)(void*);
static void* user_object;

int cuUserObjectCreate(void** object, void* data, void (*destroy)(void*), unsigned n, unsigned f) {
  user_object = data;
  destroy_user_object = destroy;
  return 0;
}

void destroy_graph(void) { destroy_user_object(user_object); }
