// A workload for any backend: every way to submit work, checked against the same steps on the host.
#pragma once

#include <numeric>

#include "core/api/binder.h"
#include "expect.h"

namespace ferrule {

inline constexpr size_t kCount = 64, kBytes = kCount * sizeof(uint32_t);

inline Number number(uint64_t value) { return Number::of(Wide(value)); }

// A tensor, and what it would hold if all that was recorded had run in order.
struct Array {
  View view;
  std::vector<uint32_t> expected;
};

class Client {
 public:
  struct Tally {
    std::atomic<int> watched = 0, called = 0;
  };

  Client(std::shared_ptr<Device> device, const Pipeline& mix)
      : device_(std::move(device)), mix_(mix), x_(imported()), y_(fresh()) {}

  // The host never waits here, so a missing barrier lets one submission overtake another.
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
    held(salt);
  }

  void check() {
    for (const Array* array : {&x_, &y_}) {
      std::vector<uint32_t> seen(kCount);
      device_->read(array->view, reinterpret_cast<std::byte*>(seen.data()), true, waiter_);
      expect(seen == array->expected, "wrong result");
    }
  }

  const std::shared_ptr<Tally> tally = std::make_shared<Tally>();
  std::vector<EventRef> events;  // the events that this client's work signals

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
    if (!device_->info().name.ends_with("classic Metal")) {
      temporary.view =
          device_->native_tensor(temporary.view, {DType::U32, Packing::None, {kCount}});
    }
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
    captured->rebind(std::array<Move, 2>{{{&x_.view, &y_.view}, {&y_.view, &x_.view}}});
    captured->replay(std::array<std::string_view, 1>{"salt"}, std::array{number(salt)}, waiter_);
    model(y_, x_, salt);
    model(x_, y_, 7);

    // Capturing moves this constant from the arena to a buffer of the tape's own.
    const Array constant{{}, std::vector<uint32_t>(kCount, salt)};
    const Argument bytes{.kind = Argument::Kind::Bytes,
                         .bytes = std::as_bytes(std::span(constant.expected))};
    CommandBuffer other(device_, {});
    other.recorder().dispatch(
        mix_, std::array{bytes, Argument::of(y_.view), Argument::of(number(1))}, kGrid, {});
    other.capture()->replay({}, {}, waiter_);
    model(constant, y_, 1);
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

  // The write is staged, since it joins the queue behind work that cannot start yet.
  void held(uint32_t salt) {
    const EventRef go = device_->event(), done = device_->event();
    const std::shared_ptr<void> signal_on_return(nullptr, [&](void*) { go->signal(1); });
    CommandBuffer commands(device_, {});
    commands.wait_event(go, 1);
    dispatch(commands, x_, y_, salt);
    commands.signal_event(done, 1);
    const JobRef job = commands.commit(waiter_);
    ++tally->watched;
    device_->queue().watch(*job, [tally = tally] { ++tally->called; });
    events.push_back(done);
    std::iota(x_.expected.begin(), x_.expected.end(), salt);
    device_->write(x_.view, reinterpret_cast<std::byte*>(x_.expected.data()), true, waiter_);
  }

  static inline const Grid kGrid{
      .unit = Grid::Unit::Groups, .extents = {2, 1, 1}, .group = Dim3{kCount / 2, 1, 1}};

  const std::shared_ptr<Device> device_;
  const Pipeline& mix_;
  Waiter waiter_;
  Array x_, y_;
};

// `image` holds `mix(x, y, salt)`, which sets y[i] = y[i] * 31 + x[i] + salt.
inline const Pipeline& load_mix(Device& device, std::string_view image) {
  using enum Parameter::Kind;
  Signature signature;
  signature.parameters = {
      {"x", In, DType::U32}, {"y", InOut, DType::U32}, {"salt", Scalar, DType::U32}};
  signature.native = true;
  signature.cost = 4096;  // enough for the CPU to share it among its workers
  Waiter waiter;
  device.load("mix", image, "mix", signature, false, waiter);
  return device.add_pipeline("mix", "mix", signature, {});
}

// Runs a client on each of several threads. Returns how many clients got DeviceLost.
inline int run_clients(const std::shared_ptr<Device>& device, const Pipeline& mix, int count,
                       uint32_t rounds) {
  std::atomic<int> lost = 0;
  std::vector<std::thread> threads;
  for (int thread = 0; thread < count; ++thread) {
    threads.emplace_back([&] {
      try {
        Client client(device, mix);
        for (uint32_t round = 0; round < rounds; ++round) client.round(round);
        client.check();
      } catch (const Error& error) {
        expect(error.code() == Errc::DeviceLost, error.what());
        ++lost;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return lost;
}

}  // namespace ferrule
