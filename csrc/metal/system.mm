#include "metal/system.h"

#include <future>
#include <thread>

#include "metal/paths.h"
#include "metal/trial.h"

namespace ferrule::metal {
namespace {

constexpr std::chrono::seconds kTrialPatience{30};

std::atomic<bool> icbs_are_trusted = false;
const std::atomic<bool> kTrusted = true;

[[noreturn]] void refuse_old_macos() {
  fail(Errc::Unavailable, "ferrule's Metal backend needs macOS 14, and this is ", macos_version(),
       "; update macOS or use the cpu device");
}

// A virtual GPU reports a family far below what it can run, so this asks for no family. The trial
// decides whether the GPU can run our kernels.
id<MTLDevice> system_device() {
  if (__builtin_available(macOS 14.0, *)) {
    id<MTLDevice> device = MTLCreateSystemDefaultDevice();
    if (!device) {
      fail(Errc::Unavailable,
           "macOS gives this process no GPU, as in some virtual machines; use the cpu device");
    }
    if (!device.hasUnifiedMemory) {
      fail(Errc::Unavailable, device.name.UTF8String,
           " does not share the CPU's memory, as Apple silicon does; use the cpu device");
    }
    return device;
  }
  refuse_old_macos();
}

// Empty if this Mac has Metal 4.
std::string why_no_metal4([[maybe_unused]] id<MTLDevice> device) {
#ifdef FERRULE_WITHOUT_METAL4
  return "ferrule was built with an SDK older than macOS 26's, and so without Metal 4";
#else
  if (__builtin_available(macOS 26.0, *)) {
    if (has_metal4(device)) return "";
    return concat(device.name.UTF8String,
                  " lacks Metal 4, which needs Apple silicon and no virtual machine");
  }
  return "Metal 4 needs macOS 26, and this is " + macos_version();
#endif
}

std::unique_ptr<Backend> open_path(const std::string& path,
                                   [[maybe_unused]] const std::atomic<bool>& trusts_icbs) {
  id<MTLDevice> device = system_device();
  const std::string lack = why_no_metal4(device);
  if (path == "4" && !lack.empty()) {
    fail(Errc::Unavailable, lack, "; unset FERRULE_METAL to use classic Metal");
  }
#ifndef FERRULE_WITHOUT_METAL4
  if (__builtin_available(macOS 26.0, *)) {
    if (path != "classic" && lack.empty()) return open_metal4(device, trusts_icbs);
  }
#endif
  if (__builtin_available(macOS 14.0, *)) return open_classic(device);
  refuse_old_macos();
}

bool passes(const std::string& subject) {
  const bool tries_icbs = subject == "icbs";
  const std::unique_ptr<Backend> backend = open_path(tries_icbs ? "4" : subject, kTrusted);
  uint64_t serial = 0;
  if (!tries_icbs) return passes_trial(*backend, serial, std::nullopt);
  return passes_trial(*backend, serial, Reuse::Indirect) &&
         passes_trial(*backend, serial, Reuse::OptimizedIndirect);
}

void destroy(Backend* backend) {
  @autoreleasepool {
    delete backend;
  }
}

}  // namespace

System describe_system() {
  return with_autorelease_pool([] {
    id<MTLDevice> device = system_device();
    System system{concat(device.name.UTF8String, ", macOS ", macos_version()), {"4", "classic"}};
    if (!why_no_metal4(device).empty()) system.paths.erase(system.paths.begin());
    return system;
  });
}

bool run_trial(const std::string& subject) {
  // A backend with work in flight cannot be destroyed. So the trial has a thread of its own, which
  // is left behind if the GPU never answers.
  std::packaged_task<bool()> trial(
      [subject] { return with_autorelease_pool([&] { return passes(subject); }); });
  std::future<bool> verdict = trial.get_future();
  std::thread(std::move(trial)).detach();
  if (verdict.wait_for(kTrialPatience) != std::future_status::ready) {
    fail(Errc::DeviceLost, "the GPU gave no result in ", kTrialPatience.count(), " seconds");
  }
  return verdict.get();
}

void trust_icbs(bool trusted) { icbs_are_trusted = trusted; }

std::string probe([[maybe_unused]] const std::string& question, [[maybe_unused]] double seconds) {
  return with_autorelease_pool([&]() -> std::string {
    id<MTLDevice> device = system_device();
    const std::string lack = why_no_metal4(device);
#ifndef FERRULE_WITHOUT_METAL4
    if (__builtin_available(macOS 26.0, *)) {
      if (lack.empty()) return probe_metal4(device, question, seconds);
    }
#endif
    fail(Errc::Unavailable, lack);
  });
}

}  // namespace ferrule::metal

namespace ferrule {

std::shared_ptr<Backend> open_metal(int ordinal, const std::string& path) {
  if (ordinal != 0) {
    fail(Errc::Unavailable, "there is no metal:", ordinal, ", since a Mac has one GPU; use metal");
  }
  try {
    return metal::with_autorelease_pool([&] {
      std::unique_ptr<Backend> backend = metal::open_path(path, metal::icbs_are_trusted);
      return std::shared_ptr<Backend>(backend.release(), metal::destroy);
    });
  } catch (const Error& error) {
    if (error.code() != Errc::Compile) throw;
    fail(Errc::Unavailable, "the backend's own kernels do not compile; use the cpu device. ",
         error.what());
  }
}

}  // namespace ferrule
