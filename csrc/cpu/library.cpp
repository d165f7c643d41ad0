#include "cpu/library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <system_error>

#include "core/base/error.h"

namespace ferrule::cpu {
namespace {

[[noreturn]] void refuse_to_stage(const std::string& place) {
  const std::string reason = std::generic_category().message(errno);
  fail(Errc::OutOfMemory, "could not stage a kernel in ", place, " for loading: ", reason);
}

// A file for dlopen, deleted on destruction. It is a memfd where the system allows, so that a full
// or noexec temporary folder does not matter.
class TemporaryFile {
 public:
  TemporaryFile() {
    if (open_in_memory()) return;
    const char* const chosen = std::getenv("TMPDIR");
    folder_ = chosen && access(chosen, W_OK) == 0 ? chosen : "/tmp";
    path_ = folder_ + "/ferrule-kernel-XXXXXXXXXX";
    descriptor_ = mkostemp(path_.data(), O_CLOEXEC);
    if (descriptor_ < 0) refuse_to_stage(folder_);
  }
  ~TemporaryFile() {
    close(descriptor_);
    if (!folder_.empty()) unlink(path_.c_str());
  }
  TemporaryFile(const TemporaryFile&) = delete;

  void* load(std::string_view image) const {
    while (!image.empty()) {
      const ssize_t written = write(descriptor_, image.data(), image.size());
      if (written < 0 && errno != EINTR) refuse_to_stage(folder_.empty() ? "memory" : folder_);
      if (written > 0) image.remove_prefix(size_t(written));
    }
    if (void* handle = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
    fail(Errc::Compile, "the compiled kernel could not be loaded: ", dlerror(),
         folder_.empty() ? "" : "; if that folder is mounted noexec, point TMPDIR at another");
  }

 private:
  bool open_in_memory() {
#ifdef __linux__
    path_ = "/proc/self/fd";
    if (access(path_.c_str(), F_OK) != 0) return false;
    descriptor_ = memfd_create("ferrule-kernel", MFD_CLOEXEC);
    // dlopen returns the library that it has already loaded for a path, and descriptor numbers are
    // reused. So make each path unique, by spelling a counter's bits as "/." and "//.", neither of
    // which changes the file that the path names.
    static std::atomic<uint64_t> count = 0;
    for (uint64_t bits = ++count; bits; bits >>= 1) path_ += bits & 1 ? "/." : "//.";
    path_ += concat("/", descriptor_);
#endif
    return descriptor_ >= 0;
  }

  int descriptor_ = -1;
  std::string folder_;  // empty for a file in memory
  std::string path_;
};

// dlopen would give a second device the first one's handle, and with it the values of a native
// kernel's static variables. So a file that is already loaded is refused.
void* load_in_place(const std::string& path) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (void* loaded = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD)) {
    dlclose(loaded);
    fail(Errc::Compile, path, " is already loaded");
  }
  if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
  fail(Errc::Compile, "the compiled kernel could not be loaded: ", dlerror());
}

}  // namespace

Library::Library(std::string_view image, const std::string& entry_name) {
  handle = image.starts_with('/') ? load_in_place(std::string(image)) : TemporaryFile().load(image);
  symbol = dlsym(handle, entry_name.c_str());
  if (!symbol) {
    dlclose(handle);
    fail(Errc::Compile, "the compiled kernel does not export ", entry_name);
  }
  max_threads = 1024;
}

Library::~Library() { dlclose(handle); }

}  // namespace ferrule::cpu
