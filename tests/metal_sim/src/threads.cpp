#include "threads.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <vector>

#include "controls.h"

namespace sim {
namespace {

struct Context {
  void *stack, *frame, *resume;
};

// Switches fibers. It saves only the stack, frame and instruction pointers, and declares all other
// registers clobbered. Using a jump instead of a call and a return keeps the CPU's return address
// predictor correct, which accounts for most of the stand-in's speed.
[[gnu::always_inline]] inline void switch_context(Context* from, const Context* to) {
  asm volatile(
      "leaq 1f(%%rip), %%rax; movq %%rsp, (%0); movq %%rbp, 8(%0); movq %%rax, 16(%0);"
      "movq (%1), %%rsp; movq 8(%1), %%rbp; jmpq *16(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

enum class State : uint8_t { New, Ready, AtExchange, AtBarrier, Done };

struct Fiber {
  Context context;
  State state;
  int site;
  unsigned long bits;
  char* stack;
  Thread ids;
};

// The extra 320 bytes stagger the stacks, so that their tops fall in different cache sets.
constexpr size_t kStackBytes = (256 << 10) + 320;
constexpr int kPoisonByte = 0xff;  // a NaN in every float type

// The state of the running threadgroup. The process has only one Machine, under a mutex, since a
// kernel's threadgroup variables are compiled as statics.
struct Machine {
  Machine() {
    void* all = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(all != MAP_FAILED, "the stand-in has no memory for its stacks");
    stacks = static_cast<char*>(all);
  }

  std::mutex mutex;
  const Kernel* kernel;
  Bindings bindings;
  const std::function<void*(uint64_t, bool)>* reach;
  long products;
  Context home;
  Fiber* current;
  Lanes lanes;
  std::array<Fiber, kMaxThreads> fibers;
  char* stacks;
  std::vector<char*> free_stacks;  // threads that never suspend all reuse the same stack
  alignas(64) char dynamic_memory[kThreadgroupBytes];
  sigjmp_buf escape;
  const void* fault_address;
};

Machine& machine = *new Machine;
thread_local bool in_kernel = false;

[[gnu::always_inline]] inline void suspend(State state, int site) {
  Fiber& fiber = *machine.current;
  fiber.state = state;
  fiber.site = site;
  switch_context(&fiber.context, &machine.home);
}

void barrier(int site) { suspend(State::AtBarrier, site); }

Lanes& exchange(unsigned long bits, int site) {
  machine.current->bits = bits;
  suspend(State::AtExchange, site);
  machine.lanes.self = machine.current->ids.thread_index_in_simdgroup[0];
  return machine.lanes;
}

const Thread& current() { return machine.current->ids; }

void* reach(unsigned long address, bool writes) { return (*machine.reach)(address, writes); }

[[noreturn]] void fiber_main() {
  machine.kernel->run(machine.bindings, machine.current->ids);
  suspend(State::Done, 0);
  __builtin_unreachable();
}

void resume(Fiber& fiber) {
  if (fiber.state == State::New) {
    fiber.stack = machine.free_stacks.back();
    machine.free_stacks.pop_back();
    fiber.context = {fiber.stack + kStackBytes - 8, nullptr, reinterpret_cast<void*>(fiber_main)};
  }
  machine.current = &fiber;
  switch_context(&machine.home, &fiber.context);
  if (fiber.state == State::Done) machine.free_stacks.push_back(fiber.stack);
}

// Runs a SIMD group until each lane has ended or reached a barrier. It may thus run far ahead of
// the other SIMD groups, which exposes a missing barrier.
void run_simd_group(Fiber* lanes, unsigned count, bool backwards) {
  for (bool exchanged = true; exchanged;) {
    for (unsigned turn = 0; turn < count; ++turn) {
      Fiber& lane = lanes[backwards ? count - 1 - turn : turn];
      if (lane.state <= State::Ready) resume(lane);
    }
    int site = 0;
    machine.lanes.active = 0;
    machine.lanes.reduced = false;
    for (unsigned lane = 0; lane < count; ++lane) {
      if (lanes[lane].state != State::AtExchange) continue;
      require(!site || site == lanes[lane].site, "lanes of ", machine.kernel->name,
              " wait at different SIMD operations, on lines ", site, " and ", lanes[lane].site);
      site = lanes[lane].site;
      machine.lanes.bits[lane] = lanes[lane].bits;
      machine.lanes.active |= 1u << lane;
      lanes[lane].state = State::Ready;
    }
    exchanged = site != 0;
  }
}

void run_group(unsigned count, Random& random) {
  Fiber* fibers = machine.fibers.data();
  const unsigned simd_groups = (count + kSimdWidth - 1) / kSimdWidth;
  for (;;) {
    const uint64_t draw = random();
    const unsigned first = static_cast<unsigned>((draw >> 2) % simd_groups);
    for (unsigned turn = 0; turn < simd_groups; ++turn) {
      const unsigned lane = (first + (draw & 1 ? turn : simd_groups - turn)) % simd_groups * 32;
      run_simd_group(fibers + lane, std::min(kSimdWidth, count - lane), draw & 2);
    }
    const int site = fibers[0].site;  // 0 if the thread has ended
    for (unsigned index = 0; index < count; ++index) {
      require(fibers[index].site == site, "not every thread of ", machine.kernel->name,
              " reached the barrier on line ", std::max(site, fibers[index].site));
      fibers[index].state = State::Ready;
    }
    if (site == 0) return;
  }
}

// Gives the threads of one group their ids, and returns how many there are.
unsigned place_group(const Grid& grid, const Extent& groups, uint64_t number) {
  Thread ids{};
  unsigned count = 1;
  for (int axis = 0; axis < 3; number /= groups[axis++]) {
    const uint64_t position = number % groups[axis], origin = position * grid.group[axis];
    ids.threadgroup_position_in_grid[axis] = static_cast<unsigned>(position);
    ids.thread_position_in_grid[axis] = static_cast<unsigned>(origin);
    ids.threadgroups_per_grid[axis] = static_cast<unsigned>(groups[axis]);
    ids.threads_per_grid[axis] = static_cast<unsigned>(grid.threads[axis]);
    ids.dispatch_threads_per_threadgroup[axis] = static_cast<unsigned>(grid.group[axis]);
    count *= ids.threads_per_threadgroup[axis] =
        static_cast<unsigned>(std::min(grid.group[axis], grid.threads[axis] - origin));
  }
  ids.simdgroups_per_threadgroup[0] = (count + kSimdWidth - 1) / kSimdWidth;
  ids.threads_per_simdgroup[0] = kSimdWidth;

  unsigned index = 0;
  for (unsigned z = 0; z < ids.threads_per_threadgroup[2]; ++z) {
    for (unsigned y = 0; y < ids.threads_per_threadgroup[1]; ++y) {
      for (unsigned x = 0; x < ids.threads_per_threadgroup[0]; ++x, ++index) {
        machine.fibers[index].state = State::New;
        Thread& thread = machine.fibers[index].ids = ids;
        const unsigned local[] = {x, y, z};
        for (int axis = 0; axis < 3; ++axis) {
          thread.thread_position_in_threadgroup[axis] = local[axis];
          thread.thread_position_in_grid[axis] += local[axis];
        }
        thread.thread_index_in_threadgroup[0] = index;
        thread.thread_index_in_simdgroup[0] = index % kSimdWidth;
        thread.simdgroup_index_in_threadgroup[0] = index / kSimdWidth;
      }
    }
  }
  return count;
}

long run_groups(const Grid& grid, size_t dynamic_bytes, Random& random) {
  Extent groups;
  for (int axis = 0; axis < 3; ++axis) {
    groups[axis] = (grid.threads[axis] + grid.group[axis] - 1) / grid.group[axis];
  }
  const uint64_t total = groups[0] * groups[1] * groups[2];
  const auto run = [&](uint64_t number) {
    std::fill(machine.kernel->static_begin, machine.kernel->static_end, kPoisonByte);
    std::memset(machine.dynamic_memory, kPoisonByte, dynamic_bytes);
    machine.products = 0;
    run_group(place_group(grid, groups, number), random);
    return machine.products;
  };
  if (controls.sample_groups) return std::max(run(0), run(total - 1)) * static_cast<long>(total);
  // A step that is coprime with the total visits every threadgroup exactly once.
  uint64_t step = 1 + random() % total, number = random() % total;
  while (std::gcd(step, total) != 1) ++step;
  long products = 0;
  for (uint64_t left = total; left > 0; --left, number = (number + step) % total) {
    products += run(number);
  }
  return products;
}

constexpr int kTraps[] = {SIGSEGV, SIGBUS, SIGILL};
struct sigaction earlier_handlers[NSIG];

void on_trap(int number, siginfo_t* info, void*) {
  if (in_kernel) {
    machine.fault_address = info->si_addr;
    siglongjmp(machine.escape, number);
  }
  sigaction(number, &earlier_handlers[number], nullptr);
  raise(number);
}

void catch_traps() {
  struct sigaction action{};
  action.sa_sigaction = on_trap;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  for (const int number : kTraps) sigaction(number, &action, &earlier_handlers[number]);
}

}  // namespace

const Scheduler kScheduler{barrier, exchange, current, reach, &machine.products};

long run_grid(const Kernel& kernel, Bindings bindings,
              const std::array<uint32_t, kSlots>& threadgroup_bytes, const Grid& grid,
              const std::function<void*(uint64_t, bool)>& reach, Random& random) {
  static std::once_flag once;
  std::call_once(once, catch_traps);
  const std::lock_guard lock(machine.mutex);

  size_t dynamic_bytes = 0;
  for (unsigned slot = 0; slot < kSlots; dynamic_bytes += threadgroup_bytes[slot++]) {
    bindings.shared[slot] = machine.dynamic_memory + dynamic_bytes;
  }
  machine.kernel = &kernel;
  machine.bindings = bindings;
  machine.reach = &reach;
  if (machine.free_stacks.size() < kMaxThreads) {  // at first, and after a fault
    machine.free_stacks.resize(kMaxThreads);
    for (size_t n = 0; n < kMaxThreads; ++n) {
      machine.free_stacks[n] = machine.stacks + n * kStackBytes;
    }
  }

  if (const int trap = sigsetjmp(machine.escape, 0)) {
    in_kernel = false;
    require(trap != SIGILL, kernel.name, " did what MSL leaves undefined: signed overflow, a zero ",
            "divisor, a conversion or array index out of range, or a misaligned pointer");
    throw PageFault{kernel.name, machine.fault_address};
  }
  in_kernel = true;
  constexpr unsigned kFlushToZero = 0x8040;  // MXCSR's FTZ and DAZ bits: results and inputs
  _mm_setcsr(controls.subnormals ? _mm_getcsr() & ~kFlushToZero : _mm_getcsr() | kFlushToZero);
  const long products = run_groups(grid, dynamic_bytes, random);
  in_kernel = false;
  return products;
}

}  // namespace sim
