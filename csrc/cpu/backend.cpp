// The CPU backend. core/seam/backend.h has the contract of each method.
//
// One "leader" thread runs the submissions in order, with the thread pool's help. So `submit`
// returns at once, and a waiting thread can notice Ctrl-C. Only the thread that is a
// Submission::awaited_by takes the leader's place, which saves waking the leader and being woken by
// it.
#include "core/seam/backend.h"

#include <sched.h>
#include <unistd.h>

#include <cfenv>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#elif defined(__APPLE__)
#include <malloc/malloc.h>
#endif

#include "core/base/cgroup.h"
#include "core/base/spin.h"
#include "cpu/huge_page_allocator.h"
#include "cpu/library.h"
#include "cpu/runner.h"

namespace ferrule::cpu {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kTrimThreshold = 8 << 20;
// How long a thread spins before it sleeps: the leader, for the next submission to arrive, and a
// caller of `wait`, for its submission to end.
constexpr auto kSpinForWork = 400us, kSpinForEnd = 200us;

unsigned usable_cores() {
#ifdef __linux__
  if (cpu_set_t cores; sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(std::thread::hardware_concurrency(), 1u);
}

unsigned thread_count() {
  const char* text = std::getenv("FERRULE_THREADS");
  if (!text || !*text) return std::min({usable_cores(), Cgroups::own().cpu_quota(), kMaxThreads});
  unsigned count = 0;
  const char* const rest = std::from_chars(text, text + std::strlen(text), count).ptr;
  if (*rest != '\0' || count < 1 || count > kMaxThreads) {
    fail(Errc::Unavailable, "FERRULE_THREADS is '", text, "'; set it to a whole number from 1 to ",
         kMaxThreads, ", or unset it");
  }
  return count;
}

// A counter that only rises, and on which other threads can sleep until it reaches a value.
// `raise` takes the mutex only if it has a sleeper to wake.
class WaitableCounter {
 public:
  uint64_t value() const { return value_.load(); }

  void raise(uint64_t value) {
    uint64_t old = value_.load();
    while (old < value && !value_.compare_exchange_weak(old, value)) {
    }
    if (value < wanted_.load()) return;
    std::lock_guard lock(mutex_);
    wanted_ = UINT64_MAX;
    reached_.notify_all();
  }

  void sleep_until(uint64_t value, std::chrono::nanoseconds longest) {
    std::unique_lock lock(mutex_);
    reached_.wait_for(lock, longest, [&] {
      wanted_ = std::min(wanted_.load(), value);
      return value_.load() >= value;
    });
  }

 private:
  alignas(128) std::atomic<uint64_t> value_ = 0;
  std::atomic<uint64_t> wanted_ = UINT64_MAX;  // the lowest value that a sleeper is waiting for
  std::mutex mutex_;
  std::condition_variable reached_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend() : pool_(thread_count()) {
    info_.name = concat("CPU, ", pool_.size(), pool_.size() == 1 ? " thread" : " threads");
    info_.target = "native";
    info_.uses_host_memory = true;
    info_.limits.max_buffer_bytes = uint64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    info_.limits.max_threadgroup_memory = 256 << 10;
    info_.limits.compute_units = pool_.size();
    leader_ = Thread("ferrule-leader", [this] { run_submissions(); });
  }

  ~CpuBackend() override { submitted_.raise(UINT64_MAX); }  // tells the leader to exit

  const DeviceInfo& info() const override { return info_; }

  Memory allocate(size_t nbytes, Placement) override {
    const bool mapped = nbytes >= HugePageAllocator::kMinBytes;
    std::byte* const host =
        mapped ? huge_pages_.map(nbytes)
               : static_cast<std::byte*>(std::aligned_alloc(256, (nbytes + 255) & ~255));
    if (!host) {
      fail(Errc::OutOfMemory, "the system refused ", nbytes,
           " bytes of memory; free other tensors");
    }
    return {reinterpret_cast<uintptr_t>(host), host, nbytes, host, mapped};
  }

  Memory import(std::byte* host, size_t nbytes, bool) override {
    return {reinterpret_cast<uintptr_t>(host), host, nbytes};
  }

  void release(const Memory& memory) noexcept override {
    if (!memory.handle) return;
    if (memory.size >= HugePageAllocator::kMinBytes) {
      return HugePageAllocator::unmap(memory.handle, memory.size);
    }
    std::free(memory.handle);
    freed_to_malloc_.fetch_add(memory.size, std::memory_order_relaxed);
  }

  // malloc keeps the pages of freed blocks. Returning them to the system walks the whole heap, so
  // it is done only after kTrimThreshold bytes have been freed.
  void trim() noexcept override {
    if (freed_to_malloc_ < kTrimThreshold) return;
    freed_to_malloc_ = 0;
#ifdef __GLIBC__
    malloc_trim(0);
#elif defined(__APPLE__)
    malloc_zone_pressure_relief(nullptr, 0);
#endif
  }

  std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                   const Signature&, bool) override {
    return std::make_unique<Library>(image, entry);
  }

  // A batch is already a flat list of function calls, so there is nothing to prepare.
  std::shared_ptr<Prepared> prepare(const Batch&, Reuse) override { return nullptr; }

  void submit(const Submission& submission, uint64_t serial) override {
    Slot& slot = slots_[serial % kMaxInFlight];
    slot.submission = &submission;
    slot.report = {};
    if (submission.batch->prints) {
      slot.prints.reset(slot.report.prints = new PrintLog);  // its words stay uninitialised
      slot.prints->used = 0;
      slot.prints->dropped = 0;
    }
    slot.awaited_by = submission.awaited_by;
    if (submission.awaited_by != std::thread::id()) {
      awaited_ = serial;
    } else {
      submitted_.raise(serial);
    }
  }

  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout) override {
    if (timeout <= 0ns) return ended_.value();
    if (submitted_.value() < serial && serial <= awaited_) {
      const bool is_own = slots_[serial % kMaxInFlight].awaited_by == std::this_thread::get_id();
      is_own&& has_large_stack() ? run_for_waiter(serial) : submitted_.raise(serial);
    }
    // Spin only while the pool's workers sleep. Otherwise the spinning would take a core from them.
    const auto stop = [&] { return ended_.value() >= serial || !pool_.all_workers_asleep(); };
    spin_until(stop, std::min<std::chrono::nanoseconds>(timeout, kSpinForEnd));
    if (ended_.value() < serial) ended_.sleep_until(serial, timeout);
    return ended_.value();
  }

  Report finish(uint64_t serial) override {
    Slot& slot = slots_[serial % kMaxInFlight];
    Report report;
    report.refusal = std::move(slot.report.finding);
    if (slot.report.fault.site) report.fault = slot.report.fault;
    if (slot.prints) report.prints = Report::Prints(*std::exchange(slot.prints, nullptr));
    return report;
  }

 private:
  struct Slot {
    const Submission* submission;
    std::unique_ptr<PrintLog> prints;  // owns `report.prints`
    KernelReport report;
    std::atomic<std::thread::id> awaited_by;
  };

  void run_up_to(uint64_t last) {
    std::lock_guard lock(running_);
    for (uint64_t serial = ended_.value() + 1; serial <= last; ++serial) {
      Slot& slot = slots_[serial % kMaxInFlight];
      runner_.run(*slot.submission, slot.report);
      ended_.raise(serial);
    }
  }

  // The caller may flush denormals or round in its own way, which kernels must not inherit.
  void run_for_waiter(uint64_t serial) {
    struct DefaultArithmetic {
      DefaultArithmetic() {
        std::fegetenv(&callers);
        std::fesetenv(FE_DFL_ENV);
      }
      ~DefaultArithmetic() { std::fesetenv(&callers); }
      std::fenv_t callers;
    } const scope;
    run_up_to(serial);
  }

  void run_submissions() {
    for (uint64_t seen = 0;;) {
      const auto arrived = [&] { return submitted_.value() > seen; };
      spin_until(arrived, kSpinForWork);
      while (!arrived()) submitted_.sleep_until(seen + 1, 24h);
      seen = submitted_.value();
      if (seen == UINT64_MAX) return;
      run_up_to(seen);
    }
  }

  DeviceInfo info_;
  HugePageAllocator huge_pages_;
  std::atomic<size_t> freed_to_malloc_ = 0;
  ThreadPool pool_;
  std::mutex running_;  // held by the thread that uses `runner_`
  Runner runner_{pool_};
  // The leader runs the serials up to `submitted_`. The later ones, up to `awaited_`, are left to
  // the threads that wait for them.
  WaitableCounter submitted_, ended_;
  std::atomic<uint64_t> awaited_ = 0;
  std::array<Slot, kMaxInFlight> slots_ = {};
  Thread leader_;
};

}  // namespace
}  // namespace ferrule::cpu

std::shared_ptr<ferrule::Backend> ferrule::open_cpu(int ordinal) {
  if (ordinal != 0) fail(Errc::Unavailable, "there is no cpu:", ordinal, "; use \"cpu\"");
  return std::make_shared<cpu::CpuBackend>();
}
