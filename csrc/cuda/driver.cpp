#include "cuda/driver.h"

#include <dlfcn.h>

#include <cstdio>
#include <mutex>

namespace ferrule::cuda {
namespace {

constexpr char kUpdateDriver[] = "; update it to release 550 or later, for CUDA 12.4";

void* find_symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  fail(Errc::Unavailable, "the NVIDIA driver lacks ", name, kUpdateDriver);
}

}  // namespace

int load_driver() {
  static std::mutex mutex;
  static int loaded_version = 0;
  std::lock_guard lock(mutex);
  if (loaded_version) return loaded_version;
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(Errc::Unavailable, "no NVIDIA driver could be loaded: ", dlerror());
#define FERRULE_FIND(name, suffix, ...) \
  cu.name = reinterpret_cast<decltype(cu.name)>(find_symbol(library, "cu" #name suffix));
  // Check the version first: "the driver is too old" is a better error than a missing symbol's
  // name.
  FERRULE_FIND(DriverGetVersion, "", int*)
  int version = 0;
  if (cu.DriverGetVersion(&version) == Status::Success && version < kOldestDriver) {
    fail(Errc::Unavailable, "the NVIDIA driver is for CUDA ", version / 1000, ".",
         version % 1000 / 10, kUpdateDriver);
  }
  FERRULE_CUDA_FUNCTIONS(FERRULE_FIND)
#undef FERRULE_FIND
  check(cu.Init(0), "starting the driver", Errc::Unavailable);
  loaded_version = version;
  return version;
}

std::string describe(Status status) {
  const char *name = nullptr, *text = nullptr;
  cu.GetErrorName(status, &name);
  cu.GetErrorString(status, &text);
  return name && text ? concat(text, " (", name, ")") : concat("error ", int(status));
}

void throw_error(Status status, const char* doing, Errc otherwise) {
  const bool full = status == Status::OutOfMemory && otherwise != Errc::Unavailable;
  fail(full ? Errc::OutOfMemory : otherwise, "CUDA failed while ", doing, ": ", describe(status));
}

void print_failure(Status status, const char* doing) noexcept {
  if (status == Status::Success || is_sticky(status)) return;
  std::fprintf(stderr, "ferrule: CUDA failed while %s: %s\n", doing, describe(status).c_str());
}

bool is_sticky(Status status) {
  switch (status) {
    case Status::Success:
    case Status::InvalidValue:
    case Status::OutOfMemory:
    case Status::InvalidHandle:
    case Status::NotReady:
    case Status::NotPermitted:
    case Status::NotSupported: return false;
    default: return !is_capture_error(status);
  }
}

bool is_capturing(Stream stream) {
  CaptureStatus capture = kNotCapturing;
  const Status status = cu.StreamIsCapturing(stream, &capture);
  return status == Status::Success ? capture != kNotCapturing : is_capture_error(status);
}

}  // namespace ferrule::cuda
