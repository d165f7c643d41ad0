// The seam between the core and Metal, CUDA or the CPU.
//
// The core decides and a backend translates: by the time a call arrives here, every argument has
// been checked and every barrier placed. A backend reports, by throwing Error, only what the caller
// could not foresee: OutOfMemory, Compile, Unavailable and DeviceLost.
//
// Any method may be called from any thread, concurrently, except that calls to `submit` never
// overlap one another. No method takes Python's lock or calls back into the core.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/error.h"
#include "core/seam/batch.h"
#include "core/seam/tensor.h"

namespace ferrule {

struct Limits {
  uint64_t max_buffer_bytes = 0;
  uint32_t max_threads_per_group = 1024;
  Dim3 max_group_size{1024, 1024, 1024};
  Dim3 max_groups{UINT32_MAX, UINT32_MAX, UINT32_MAX};
  uint32_t max_threadgroup_memory = 0;
  uint32_t compute_units = 1;  // worker threads, multiprocessors or GPU cores
};

struct DeviceInfo {
  std::string name;    // for people
  std::string target;  // what code is compiled for; part of the cache key
  Limits limits;
  int dlpack_type = 1;  // the DLDeviceType of its memory; 1 is the host's
  int ordinal = 0;
  uintptr_t stream = 0;    // given to a DLPack producer, which makes it wait for the data; or 0
  int driver_version = 0;  // on CUDA, where it limits NVRTC's version: 12040 is 12.4
  bool uses_host_memory = false;  // for Placement::Device too, so the process's limits apply to it
};

// Memory as DLPack names it: a pointer or a native buffer object, and bytes from there.
struct Shared {
  void* data = nullptr;
  size_t offset = 0;

  bool operator==(const Shared&) const = default;
};

// Why a batch is prepared. An indirect one is always executed whole, perhaps several times in one
// submission: the core gives each range of an indirect command buffer a batch of its own.
enum class Reuse : uint8_t { Tape, Indirect, OptimizedIndirect };

// At most this many submissions are between `submit` and `finish`.
inline constexpr size_t kMaxInFlight = 1024;
// At most this many of those print, so a backend can afford a PrintLog for each.
inline constexpr size_t kMaxPrintsInFlight = 16;

// What became of an ended submission.
struct Report {
  // A copy of the part of a PrintLog that kernels claimed.
  struct Prints {
    Prints() = default;
    explicit Prints(const PrintLog& log)
        : words(log.words, log.words + std::min<size_t>(log.used, std::size(log.words))),
          dropped(log.dropped) {}

    std::vector<Word> words;
    uint64_t dropped = 0;
  };

  // The driver refused part of the submission, or a debug device refused what a kernel did. The
  // device is still usable.
  Failure refusal = {};
  std::optional<Fault> fault = {};  // the first check that failed
  Prints prints = {};               // empty unless Batch::prints
};

class Backend {
 public:
  // Everything is finished and released first, unless the device was lost.
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;

  // `nbytes` is above 0. The memory is aligned to at least 256 bytes and holds anything.
  virtual Memory allocate(size_t nbytes, Placement placement) = 0;
  // Makes the caller's host memory, at any alignment, visible to kernels without a copy; the result
  // starts at `host`. Throws Unavailable if this backend cannot.
  virtual Memory import(std::byte* host, size_t nbytes, bool read_only) = 0;
  // The same for another library's memory on this device, where that is not the host's.
  virtual Memory adopt(Shared, size_t /*nbytes*/) {
    fail(Errc::Unavailable, "this backend has no memory but the host's");
  }
  virtual Shared share(const Memory& memory) const {
    return {reinterpret_cast<void*>(memory.address), 0};
  }
  // Undoes `allocate`, `import` or `adopt`. No unfinished submission uses the memory, though
  // another library's queued work may, if it was shared.
  virtual void release(const Memory& memory) noexcept = 0;
  // The same for several, which may cost less.
  virtual void release_all(std::span<const Memory> memories) noexcept {
    for (const Memory& memory : memories) release(memory);
  }
  // Gives the system what the backend keeps for reuse. It must not wait for the device.
  virtual void trim() noexcept {}
  // Blocks until the system has all that was released, where `release` returns before that.
  virtual void await_releases() noexcept {}

  // Copies now, beside running work, between the host and memory that has no host pointer. A null
  // `host` stands for zeros. It copies `rows` runs of `nbytes` each, both above 0. On the host the
  // runs are packed. On the device they start `pitch` bytes apart, which is at least `nbytes`
  // unless there is one row, and the gaps are not written.
  virtual void transfer(const Memory&, size_t /*offset*/, std::byte* /*host*/, size_t /*nbytes*/,
                        bool /*to_device*/, size_t /*rows*/ = 1, size_t /*pitch*/ = 0) {
    fail(Errc::Unavailable, "this backend's memory is always visible to the host");
  }

  // Both throw Unavailable for a type that this system lacks. A backend with no tensor objects
  // gives null, and its kernels get the address. The object is destroyed before `memory` is
  // released.
  virtual TensorSupport tensor_support(const TensorLayout& layout) {
    return {layout.nbytes(),
            layout.packing == Packing::None ? ferrule::info(layout.dtype).size : 128u};
  }
  virtual std::unique_ptr<NativeTensor> make_tensor(const Memory&, size_t /*offset*/,
                                                    const TensorLayout&) {
    return nullptr;
  }

  // `image` is what the backend's toolchain in Python made: a shared object or its absolute path,
  // a cubin, or MSL text.
  // The executable is destroyed before the backend, and after all work that uses it.
  virtual std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                           const Signature& signature, bool fast_math) = 0;

  // Called once for a batch that will run many times. Null means that it needs nothing. The result
  // is destroyed before the backend, after all work that uses it, and before the batch unless it
  // `follows_moves`.
  virtual std::shared_ptr<Prepared> prepare(const Batch& batch, Reuse reuse) = 0;

  // Starts a submission of at least one command, and returns without waiting for it. It runs after
  // all earlier ones have ended and sees their writes, and the host's. Serials count up from 1.
  // The core keeps `submission`, with all that it names, alive and unchanged until `finish`.
  // If this throws OutOfMemory, nothing was started and the serial will be offered again.
  virtual void submit(const Submission& submission, uint64_t serial) = 0;

  // Blocks until `serial` has ended or `timeout` has passed, and returns the highest serial that
  // has ended. The host then sees what those wrote. A zero timeout only polls. After a device fault
  // it throws DeviceLost to every waiter, now and later, for a serial that had not ended well.
  virtual uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout) = 0;

  // Called once for each ended submission, in order: recycles what the backend held for it, and
  // returns its report. An error that this throws fails the submission.
  virtual Report finish(uint64_t serial) = 0;

  // Only where DeviceInfo::stream is set. `follow` puts later submissions and transfers after what
  // a foreign stream holds now. `lead` puts that stream's later work after all submissions so far,
  // or returns false if that takes more than `timeout`. `follow` throws State for a stream that is
  // capturing a graph.
  virtual void follow(uintptr_t /*stream*/) {}
  virtual bool lead(uintptr_t /*stream*/, std::chrono::nanoseconds /*timeout*/) { return true; }

  // These too are only for a backend with streams.

  // Waits until every submission so far is on its stream. False on a timeout.
  virtual bool flush(std::chrono::nanoseconds /*timeout*/) { return true; }
  virtual bool is_capturing(uintptr_t /*stream*/) { return false; }
  // Adds work that does not print to the graph that Submission::stream is capturing. The work has
  // no serial, and is not ordered with submissions. `owner` is kept for as long as that graph is.
  virtual void capture(const Submission&, std::shared_ptr<const void> /*owner*/) {}
  // The first check that has failed in captured work since the last call.
  virtual std::optional<Fault> take_captured_fault() { return std::nullopt; }
};

// Each throws Unavailable, with the reason, if the backend cannot run here.
std::shared_ptr<Backend> open_cpu(int ordinal);
std::shared_ptr<Backend> open_cuda(int ordinal);
// `path` is one of System::paths, in metal/system.h, or empty for the first of those.
std::shared_ptr<Backend> open_metal(int ordinal, const std::string& path = "");

}  // namespace ferrule
