// Drives the Metal backend through the core from several threads, and checks every result. It runs
// under the sanitizers, and test_strictness.py links it against backends that lack one step each.
#include "../../native/client.h"
#include "metal/system.h"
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

constexpr int kThreads = 3, kRounds = 12;

int run(const char* path, bool profiled) {
  const std::shared_ptr<Device> device = Device::open(open_metal(0, path));
  const Pipeline& mix = load_mix(*device, kSource);
  if (profiled) device->set_profile(std::make_shared<Profile>());
  const int lost = run_clients(device, mix, kThreads, kRounds);
  Waiter waiter;
  device->close(waiter);
  return lost;
}

}  // namespace
}  // namespace ferrule

// libobjc leaks a few bytes of its own tables, from objc_malloc. This hides no leaked object:
// objects come from objc_calloc, and the live_objects counter checks them too.
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:^objc_malloc$";
}

// The argument is the path. A second one is given to FERRULE_METAL_MAX_WORK.
int main(int count, char** arguments) {
  using namespace ferrule;
  const char* const path = arguments[1];
  if (count > 2) setenv("FERRULE_METAL_MAX_WORK", arguments[2], 1);
  metal::trust_icbs(true);
  expect(run(path, false) == 0, "the device was lost");
  if (std::string_view(path) == "4" && count == 2) {
    expect(metal_sim_get("icb_commands") >= 2 * kThreads * kRounds, "no ICB was used");
    expect(metal::run_trial("icbs"), "wrong result of the ICB trial");
  }
  expect(metal::run_trial(path), "wrong result of the trial");
  metal_sim_set("feedback_delay_us", 500);
  expect(run(path, true) == 0, "the profiled device was lost");
  metal_sim_set("fail_commit", 2);
  expect(run(path, false) == kThreads, "a fault did not reach every thread");
  expect(soon([] { return metal_sim_get("live_objects") == 0; }), "Objective-C objects leaked");
}
