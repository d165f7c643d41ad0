#include "cuda/driver.h"

#include <dlfcn.h>

#include <mutex>

namespace ferrule::cuda {
namespace {

void* find_symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  fail(Errc::Unavailable, "the NVIDIA driver lacks ", name,
       "; update it to one for CUDA 12.4 or later (550)");
}

}  // namespace

void load_driver() {
  static std::mutex mutex;
  static bool loaded = false;
  std::lock_guard lock(mutex);
  if (loaded) return;
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail(Errc::Unavailable, "no NVIDIA driver is installed: libcuda.so.1 was not found");
#define FERRULE_FIND(name, suffix, ...) \
  cu.name = reinterpret_cast<decltype(cu.name)>(find_symbol(library, "cu" #name suffix));
  FERRULE_CUDA_FUNCTIONS(FERRULE_FIND)
#undef FERRULE_FIND
  check(cu.Init(0), "starting the driver", Errc::Unavailable);
  loaded = true;
}

std::string describe(Status status) {
  const char *name = nullptr, *text = nullptr;
  cu.GetErrorName(status, &name);
  cu.GetErrorString(status, &text);
  return name && text ? concat(text, " (", name, ")") : concat("error ", int(status));
}

void refuse(Status status, const char* doing, Errc otherwise) {
  const bool full = status == Status::OutOfMemory && otherwise != Errc::Unavailable;
  fail(full ? Errc::OutOfMemory : otherwise, "CUDA failed while ", doing, ": ", describe(status));
}

}  // namespace ferrule::cuda
