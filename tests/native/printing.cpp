// Printouts, from several threads and devices at once: each is written once, in order, and in time.
#include <fstream>

#include "client.h"

namespace ferrule {
namespace {

constexpr uint32_t kThreads = 4, kPrints = 300;

// By thread, how many of its prints have been written. Only the writer changes the counts, and they
// are not atomic, so TSan reports two writers at once, or a wait that returns before its write.
uint32_t written[kThreads];

void write(const Printout& printout) {
  expect(printout.records.size() == 2 && printout.formats.size() == 1, "the log is wrong");
  const auto said = uint32_t(printout.records[1]);
  expect(said % kPrints == written[said / kPrints]++, "a print is out of order");
}

const Pipeline& load_say(Device& device) {
  Signature signature;
  signature.parameters = {{"k", Parameter::Kind::Scalar, DType::U32}};
  signature.native = true;
  signature.formats = {{"{}\n", {DType::U32}}};
  Waiter waiter;
  const std::string image = concat(std::ifstream(MIX_LIBRARY, std::ios::binary).rdbuf());
  device.load("say", image, "say", signature, false, waiter);
  return device.add_pipeline("say", "say", signature, {});
}

void print_and_wait(const std::shared_ptr<Device>& device, uint32_t thread) {
  const Pipeline& say = load_say(*device);
  const Grid one{.unit = Grid::Unit::Groups, .extents = {1, 1, 1}, .group = Dim3{1, 1, 1}};
  Waiter waiter;
  for (uint32_t count = 1; count <= kPrints; ++count) {
    CommandBuffer commands(device, {});
    const std::array arguments{Argument::of(number(thread * kPrints + count - 1))};
    commands.recorder().dispatch(say, arguments, one, {});
    const JobRef job = commands.commit(waiter);
    if (count % 50 != 0) continue;  // more prints than the quota allows at once
    device->queue().wait(*job, waiter);
    expect(written[thread] == count, "a wait returned before its work's text was written");
  }
}

}  // namespace
}  // namespace ferrule

int main() {
  using namespace ferrule;
  Printouts::of_process().set_writer(ferrule::write);
  const std::array devices{Device::open(open_cpu(0)), Device::open(open_cpu(0))};
  std::vector<std::thread> threads;
  for (uint32_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back(print_and_wait, devices[thread % 2], thread);
  }
  for (std::thread& thread : threads) thread.join();
}
