#include "cpu/library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <filesystem>

#include "core/error.h"

namespace ferrule::cpu {
namespace {

// A file that the loader can open and that is gone afterwards.
struct Staged {
#ifdef __linux__
  Staged() : descriptor(memfd_create("ferrule-kernel", MFD_CLOEXEC)) {
    // The loader returns its earlier library for a path that it has seen, and descriptors are
    // reused. So each path spells out a new number, in steps that go nowhere.
    static std::atomic<uint64_t> count = 0;
    path = "/proc/self/fd";
    for (uint64_t bits = ++count; bits; bits >>= 1) path += bits & 1 ? "/." : "//.";
    path += concat("/", descriptor);
  }
  ~Staged() { close(descriptor); }
#else
  Staged() : path(std::filesystem::temp_directory_path() / "ferrule-kernel-XXXXXXXXXX") {
    descriptor = mkstemp(path.data());
  }
  ~Staged() { close(descriptor), unlink(path.c_str()); }
#endif

  int descriptor;
  std::string path;
};

}  // namespace

Library::Library(std::string_view image, const std::string& entry_name) {
  const Staged file;
  if (file.descriptor < 0 ||
      write(file.descriptor, image.data(), image.size()) != ssize_t(image.size())) {
    fail(Errc::OutOfMemory, "could not stage a kernel of ", image.size(),
         " bytes for loading: ", std::generic_category().message(errno));
  }
  handle = dlopen(file.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail(Errc::Compile, "the compiled kernel could not be loaded: ", dlerror());
  entry = reinterpret_cast<Entry>(dlsym(handle, entry_name.c_str()));
  if (!entry) {
    dlclose(handle);
    fail(Errc::Compile, "the compiled kernel does not export ", entry_name);
  }
  max_threads = 1024;
}

Library::~Library() { dlclose(handle); }

}  // namespace ferrule::cpu
