// The host's cost of each step of encoding, without Python. Every figure is per command.
//
//   encode_benchmarks BACKEND IMAGE ENTRY [--benchmark_...]
//
// IMAGE is the compiled kernel `out = a + s * b`; benchmarks/dispatch.py makes it and runs this.
#include <benchmark/benchmark.h>

#include <fstream>
#include <iostream>

#include "core/api/binder.h"

namespace {

using namespace ferrule;

constexpr uint64_t kElements = 1024;
constexpr int kChain = 1000;

std::shared_ptr<Device> device;
const Pipeline* pipeline;
Waiter waiter;

Number whole(int64_t value) { return Number::of(Wide(value)); }

View floats(uint64_t count) {
  return {device->allocate(4 * count, true, waiter), DType::F32, {count}};
}

struct Chain {
  View x = floats(kElements), y = floats(kElements), b = floats(kElements);

  std::array<Argument, 4> arguments(int step) const {
    return {Argument::of(step & 1 ? x : y), Argument::of(step & 1 ? y : x), Argument::of(b),
            Argument::of(Number::of(double(step)))};
  }

  void record(CommandBuffer& commands, int length) const {
    for (int step = 0; step < length; ++step) {
      commands.recorder().dispatch(*pipeline, arguments(step), Grid::threads(kElements), {});
    }
  }
};

void per_command(benchmark::State& state, int64_t commands) {
  state.SetItemsProcessed(state.iterations() * commands);
}

// Times only `timed`, and then lets the device finish.
template <class Timed>
void time_host(benchmark::State& state, Timed timed) {
  const auto start = std::chrono::steady_clock::now();
  timed();
  state.SetIterationTime(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  device->synchronize(waiter);
}

void bind(benchmark::State& state) {
  const Chain chain;
  CommandBuffer commands(device, {});
  Binder binder(commands, {});
  for (auto _ : state) {
    binder.bind(chain.x, whole(0), {});
    binder.bind(chain.y, whole(0), {});
  }
  per_command(state, 2);
}

void arena_write(benchmark::State& state) {
  const std::byte constant[16] = {};
  for (auto _ : state) benchmark::DoNotOptimize(device->workspace().arena.write(constant, 16));
  per_command(state, 1);
}

// With hazard tracking, since `barriers` places every command.
void record(benchmark::State& state) {
  const Chain chain;
  const auto once = [&] {
    CommandBuffer commands(device, {});
    chain.record(commands, int(state.range()));
    if (commands.barriers() != state.range() - 1) state.SkipWithError("wrong barrier count");
  };
  once();  // a warm-up, since the first recording of this size takes page faults
  for (auto _ : state) once();
  per_command(state, state.range());
}

// Hazard tracking alone, over slices that overlap their neighbours if the argument is 1.
void hazards(benchmark::State& state) {
  const View all = floats(16 * kChain + 16);
  Batch recorded;
  for (uint32_t index = 0; index < kChain; ++index) {
    recorded.ranges.push_back(
        {{all.buffer, 64 * (index * 7 % kChain), 64 + 32 * size_t(state.range())}});
    recorded.bindings.push_back({index, true});
    recorded.commands.push_back({nullptr, 0, index, 0, 1, Command::Kind::Fill, false, 0});
  }
  for (auto _ : state) Scheduler().finish(recorded, 0);
  per_command(state, kChain);
}

void encode(benchmark::State& state) {
  const Chain chain;
  for (auto _ : state) {
    CommandBuffer commands(device, {});
    chain.record(commands, kChain);
    commands.barriers();
    time_host(state, [&] { commands.commit(waiter); });
  }
  per_command(state, kChain);
}

void tape_replay(benchmark::State& state) {
  CommandBuffer commands(device, {});
  Chain().record(commands, kChain);
  const auto tape = commands.capture();
  for (auto _ : state) time_host(state, [&] { tape->replay({}, {}, waiter); });
  per_command(state, kChain);
}

void icb_execute(benchmark::State& state) {
  const Chain chain;
  IndirectCommandBuffer icb(device, whole(kChain));
  for (int step = 0; step < kChain; ++step) {
    icb.set(whole(step), *pipeline, chain.arguments(step), Grid::threads(kElements), {});
  }
  for (auto _ : state) {
    time_host(state, [&] {
      CommandBuffer commands(device, {});
      Binder binder(commands, {});
      binder.execute(icb, whole(0), whole(kChain), false);
      binder.end(true);
      commands.commit(waiter);
    });
  }
  per_command(state, kChain);
}

std::shared_ptr<Backend> open(const std::string& name) {
#ifdef FERRULE_WITH_METAL
  if (name == "metal") return open_metal(0);
#endif
  return name == "cuda" ? open_cuda(0) : open_cpu(0);
}

}  // namespace

BENCHMARK(bind);
BENCHMARK(arena_write);
BENCHMARK(hazards)->Arg(0)->Arg(1);
BENCHMARK(record)->Arg(1000)->Arg(1000000);
BENCHMARK(encode)->UseManualTime()->Iterations(200);
BENCHMARK(tape_replay)->UseManualTime()->Iterations(200);
BENCHMARK(icb_execute)->UseManualTime()->Iterations(200);

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (argc != 4) {
    std::cerr << "usage: encode_benchmarks BACKEND IMAGE ENTRY\n";
    return 2;
  }
  std::ostringstream image;
  image << std::ifstream(argv[2], std::ios::binary).rdbuf();
  using Kind = Parameter::Kind;
  const Signature signature{
      .parameters = {{"out", Kind::Out}, {"a", Kind::In}, {"b", Kind::In}, {"s", Kind::Scalar}},
      .awaits = true};
  device = Device::open(open(argv[1]));
  device->load("axpy", image.str(), argv[3], signature, false, waiter);
  pipeline = &device->add_pipeline("axpy", "axpy", signature, {});
  benchmark::RunSpecifiedBenchmarks();
  device.reset();
}
