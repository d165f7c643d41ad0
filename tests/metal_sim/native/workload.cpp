// Drives the Metal backend through the core from several threads, and checks every result. It runs
// under the sanitizers, and test_mutations.py links it against backends that lack one step each.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "core/binder.h"
#include "metal_sim.h"

namespace ferrule {
namespace {

constexpr const char* kSource = R"msl(
#include <metal_stdlib>
kernel void mix(device const uint* x [[buffer(0)]], device uint* y [[buffer(1)]],
                constant uint& salt [[buffer(2)]], uint i [[thread_position_in_grid]]) {
  y[i] = y[i] * 31 + x[i] + salt;
}
)msl";

constexpr size_t kCount = 64, kBytes = kCount * sizeof(uint32_t);
constexpr int kThreads = 3, kRounds = 12;

void expect(bool held, const char* otherwise) {
  if (held) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::_Exit(1);
}

Number number(uint64_t value) { return Number::of(Wide(value)); }

// A tensor, and what it would hold if all that was recorded had run in order.
struct Array {
  View view;
  std::vector<uint32_t> expected;
};

class Client {
 public:
  Client(std::shared_ptr<Device> device, const Pipeline& mix)
      : device_(std::move(device)), mix_(mix), x_(imported()), y_(fresh()) {}

  // Nothing here waits, so each submission may overtake the one before unless a barrier forbids it.
  void round(uint32_t salt) {
    CommandBuffer chain(device_, {});
    for (int turn = 0; turn < 3; ++turn) {
      dispatch(chain, x_, y_, salt);
      dispatch(chain, y_, x_, salt);
    }
    chain.commit(waiter_);
    blits(salt);
    tape(salt);
    indirect(salt);
  }

  void check() {
    for (const Array* array : {&x_, &y_}) {
      std::vector<uint32_t> seen(kCount);
      device_->read(array->view, reinterpret_cast<std::byte*>(seen.data()), true, waiter_);
      expect(seen == array->expected, "wrong result");
    }
  }

 private:
  Array fresh() {
    return {{device_->allocate(kBytes, true, waiter_), DType::U32, {kCount}},
            std::vector<uint32_t>(kCount)};
  }

  Array imported() {
    const auto host = std::make_shared<std::vector<uint32_t>>(kCount);
    std::iota(host->begin(), host->end(), 1u);
    return {{device_->import({host->data()}, true, kBytes, false, host), DType::U32, {kCount}},
            *host};
  }

  static void model(const Array& x, Array& y, uint32_t salt) {
    for (size_t i = 0; i < kCount; ++i) y.expected[i] = y.expected[i] * 31 + x.expected[i] + salt;
  }

  static std::array<Argument, 3> arguments(const Array& x, const Array& y, Argument salt) {
    return {Argument::of(x.view), Argument::of(y.view), salt};
  }

  void dispatch(CommandBuffer& commands, const Array& x, Array& y, uint32_t salt) {
    commands.recorder().dispatch(mix_, arguments(x, y, Argument::of(number(salt))), kGrid, {});
    model(x, y, salt);
  }

  // The temporary is dropped while the work is in flight.
  void blits(uint32_t salt) {
    CommandBuffer commands(device_, {});
    Array temporary = fresh();
    temporary.view = device_->native_tensor(temporary.view, {DType::U32, Packing::None, {kCount}});
    commands.recorder().fill(temporary.view, number(0x01010101));
    temporary.expected.assign(kCount, 0x01010101);
    dispatch(commands, x_, temporary, salt);
    commands.recorder().copy(temporary.view, y_.view);
    y_.expected = temporary.expected;
    dispatch(commands, y_, x_, salt);
    commands.commit(waiter_);
  }

  void tape(uint32_t salt) {
    CommandBuffer commands(device_, {});
    const Expression param(std::string("salt"));
    commands.recorder().dispatch(mix_, arguments(x_, y_, Argument::of(param)), kGrid, {});
    commands.recorder().dispatch(mix_, arguments(y_, x_, Argument::of(number(7))), kGrid, {});
    const std::shared_ptr<Tape> captured = commands.capture();
    for (const uint32_t value : {salt, salt + 1}) {
      captured->replay(std::array<std::string_view, 1>{"salt"}, std::array{number(value)}, waiter_);
      model(x_, y_, value);
      model(y_, x_, 7);
    }
  }

  void indirect(uint32_t salt) {
    IndirectCommandBuffer icb(device_, number(2));
    icb.set(number(0), mix_, arguments(x_, y_, Argument::of(number(salt))), kGrid, {});
    icb.set(number(1), mix_, arguments(y_, x_, Argument::of(number(salt))), kGrid, {});
    CommandBuffer commands(device_, {});
    Binder binder(commands, {});
    if (salt % 2) binder.optimize(icb, number(0), number(2));
    binder.execute(icb, number(0), number(2), false);
    binder.end(true);
    commands.commit(waiter_);
    model(x_, y_, salt);
    model(y_, x_, salt);
  }

  static inline const Grid kGrid{.unit = Grid::Unit::Groups, .group = Dim3{kCount, 1, 1}};

  const std::shared_ptr<Device> device_;
  const Pipeline& mix_;
  Waiter waiter_;
  Array x_, y_;
};

const Pipeline& load_mix(Device& device) {
  using enum Parameter::Kind;
  Signature signature;
  signature.parameters = {
      {"x", In, DType::U32}, {"y", InOut, DType::U32}, {"salt", Scalar, DType::U32}};
  signature.native = true;
  Waiter waiter;
  device.load("mix", kSource, "mix", signature, false, waiter);
  return device.add_pipeline("mix", "mix", signature, {});
}

// Returns how many of the threads heard that the device was lost.
int run(bool profiled) {
  const std::shared_ptr<Device> device = Device::open(open_metal(0));
  const Pipeline& mix = load_mix(*device);
  if (profiled) device->set_profile(std::make_shared<Profile>());
  std::atomic<int> lost = 0;
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&] {
      try {
        Client client(device, mix);
        for (uint32_t round = 0; round < kRounds; ++round) client.round(round);
        client.check();
      } catch (const Error& error) {
        expect(error.code() == Errc::DeviceLost, error.what());
        ++lost;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  Waiter waiter;
  device->close(waiter);
  return lost;
}

// A device's own thread may be the last to let go of it.
bool all_objects_die() {
  for (int turn = 0; turn < 5000 && metal_sim_get("live_objects"); ++turn) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return metal_sim_get("live_objects") == 0;
}

}  // namespace
}  // namespace ferrule

// libobjc loses a few bytes of its tables. Objects come from objc_calloc, and are counted besides.
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:^objc_malloc$";
}

int main() {
  using namespace ferrule;
  expect(run(false) == 0, "the device was lost");
  expect(metal_sim_get("icb_commands") >= 2 * kThreads * kRounds, "wrong result of the ICB trial");
  metal_sim_set("feedback_delay_us", 500);
  expect(run(true) == 0, "the profiled device was lost");
  metal_sim_set("fail_commit", 2);
  expect(run(false) == kThreads, "a fault did not reach every thread");
  expect(all_objects_die(), "Objective-C objects leaked");
}
