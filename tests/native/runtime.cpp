// The core over the CPU backend: from many threads, and with each call to the backend failing.
#include <fstream>

#include "client.h"
#include "core/api/borrowing_tape.h"
#include "flaky_backend.h"

namespace ferrule {
namespace {

const std::string& image() {
  static const std::string bytes = concat(std::ifstream(MIX_LIBRARY, std::ios::binary).rdbuf());
  return bytes;
}

template <class Call>
std::optional<Errc> error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

void threads_share_a_device(bool profiled) {
  const auto device = Device::open(open_cpu(0), {.shuffle_seed = 1});
  if (profiled) device->set_profile(std::make_shared<Profile>());
  expect(run_clients(device, load_mix(*device, image()), 8, 40) == 0, "the device was lost");
  expect(soon([&] { return device->stats().bytes_in_use == 0; }), "memory is still in use");
}

// The pool is swept, emptied and searched while other threads allocate and import.
void threads_share_a_pool() {
  const auto device = Device::open(open_cpu(0));
  const auto host = std::make_shared<std::vector<std::byte>>(64);
  const auto until = Waiter::Clock::now() + SweepTimer::kPeriod * 1.2;
  const auto churn = [&](size_t nbytes) {
    for (Waiter waiter; Waiter::Clock::now() < until;) {
      const Span own = device->allocate(nbytes, false, waiter);
      const Span imported = device->import({host->data()}, true, 64, nbytes % 2, host);
      Pool& pool = *device->workspace().pool;
      expect(pool.resolve(own.address() + 1).buffer == own.buffer, "the wrong buffer was found");
      expect(pool.resolve(imported.address() + 8).nbytes == 56, "a live import was not found");
      if (nbytes == 101) device->empty_cache(waiter);
    }
  };
  std::vector<std::thread> threads;
  for (const size_t nbytes : {101, 100'000, 5'000'000}) threads.emplace_back(churn, nbytes);
  for (std::thread& thread : threads) thread.join();
  expect(soon([&] { return device->stats().bytes_pooled == 0; }), "an idle pool kept memory");
}

// Each replay frees its memory at once, and runs on its own thread or on another that waits.
void threads_share_a_borrowing_tape() {
  using Numbers = std::vector<uint32_t>;
  const auto device = Device::open(open_cpu(0));
  const Pipeline& mix = load_mix(*device, image());
  const auto recorded = [&] {
    Guest guest(device, true, 0);
    Numbers x(kCount), y(kCount);
    const std::array operands{guest.borrow({x.data()}, kBytes, true),
                              guest.borrow({y.data()}, kBytes, false)};
    const View from{{operands[0], 0, kBytes}, DType::U32, {kCount}};
    const View to{{operands[1], 0, kBytes}, DType::U32, {kCount}};
    Recorder recorder(device->workspace(), Barriers::Auto);
    recorder.copy(from, to);
    recorder.dispatch(
        mix, std::array{Argument::of(from), Argument::of(to), Argument::of(number(5))},
        {.unit = Grid::Unit::Groups, .extents = {2, 1, 1}, .group = Dim3{kCount / 2, 1, 1}}, {});
    return BorrowingTape(*device, *recorder.take(), operands, nullptr);
  };
  BorrowingTape tape = recorded();
  const auto replay = [&](uint32_t first) {
    for (uint32_t value = first; value < first + 200; ++value) {
      Numbers x(kCount, value), y(kCount);
      Waiter waiter;
      Guest guest(device, true, 0);
      tape.replay(guest, std::array<Shared, 2>{{{x.data()}, {y.data()}}}, nullptr, waiter);
      expect(y == Numbers(kCount, 32 * value + 5), "wrong result from borrowed memory");
    }
  };
  std::vector<std::thread> threads;
  for (const uint32_t first : {0, 1000, 2000}) threads.emplace_back(replay, first);
  // Ordinary work wakes the leader, which then runs the replays that are queued before that work.
  Waiter waiter;
  const View other{device->allocate(kBytes, false, waiter), DType::U32, {kCount}};
  for (int turn = 0; turn < 200; ++turn) {
    CommandBuffer commands(device, {});
    commands.recorder().fill(other, number(turn));
    device->queue().wait(*commands.commit(waiter), waiter);
  }
  for (std::thread& thread : threads) thread.join();
}

void closing_stops_every_thread() {
  const auto device = Device::open(open_cpu(0));
  const Pipeline& mix = load_mix(*device, image());
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&] {
      const auto error = error_of([&] {
        for (Client client(device, mix);;) client.round(1);
      });
      expect(error == Errc::State, "a closed device did not say so");
    });
  }
  expect(soon([&] { return device->stats().submissions > 200; }), "no work was submitted");
  Waiter waiter;
  device->close(waiter);
  for (std::thread& thread : threads) thread.join();
}

void a_fault_reaches_every_thread(int failing_call) {
  Script script{Trouble::Fault, failing_call};
  {
    const auto device = Device::open(std::make_shared<FlakyBackend>(script));
    expect(run_clients(device, load_mix(*device, image()), 4, 10) == 4, "a thread missed it");
  }
  expect(soon([&] { return script.live == 0; }), "the backend's objects leaked");
}

// Fails backend call number `failing_call`, and checks the outcome. Returns false if the workload
// made fewer calls than that.
bool survives(Trouble trouble, int failing_call) {
  Script script{trouble, failing_call};
  const std::string when = concat(" (trouble ", int(trouble), ", call ", failing_call, ")");
  {
    const auto device = Device::open(std::make_shared<FlakyBackend>(script));
    Waiter waiter;
    std::optional<Client> client;
    const auto workload = [&] {
      client.emplace(device, load_mix(*device, image()));
      for (uint32_t round = 0; round < 2; ++round) client->round(round);
      device->synchronize(waiter);
      client->check();
    };
    const std::optional<Errc> error = error_of(workload);
    if (!script.happened()) {
      expect(!error, "it failed for no reason" + when);
      return false;
    }

    const Errc due = trouble == Trouble::Fault ? Errc::DeviceLost : Errc::OutOfMemory;
    // The core retries a refused allocation, so the workload may survive one refusal.
    expect(error == due || (!error && trouble == Trouble::OneRefusal), "wrong error" + when);
    const std::optional<Errc> late = error_of([&] { device->synchronize(waiter); });
    expect(!late || late == due, "wrong error from synchronize" + when);
    if (client) {
      expect(client->tally->called == client->tally->watched, "a watcher was not called once");
      for (const EventRef& event : client->events) {
        const auto heard = error_of([&] { device->queue().wait(*event, 1, waiter); });
        expect(heard ? heard == due : event->value() == 1, "an event was left hanging" + when);
      }
    }

    script.healed = trouble != Trouble::Fault;
    expect(error_of(workload) == (script.healed ? std::nullopt : std::optional(due)),
           "wrong outcome of later work" + when);
  }
  expect(soon([&] { return script.live == 0; }), "the backend's objects leaked" + when);
  return true;
}

}  // namespace
}  // namespace ferrule

int main() {
  using namespace ferrule;
  setenv("FERRULE_THREADS", "3", 1);
  threads_share_a_device(false);
  threads_share_a_device(true);
  threads_share_a_pool();
  threads_share_a_borrowing_tape();
  for (int turn = 0; turn < 10; ++turn) closing_stops_every_thread();
  for (int call = 1; call < 60; call += 3) a_fault_reaches_every_thread(call);
  for (const Trouble trouble : {Trouble::OneRefusal, Trouble::NoMemory, Trouble::Fault}) {
    int calls = 0;
    while (survives(trouble, calls)) ++calls;
    std::printf("trouble %d: each of %d calls failed in turn\n", int(trouble), calls);
    expect(calls > 30, "the workload is too short");
  }
}
