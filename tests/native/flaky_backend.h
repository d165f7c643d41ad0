// The CPU backend with fault injection. It counts its live objects, so that tests can find leaks.
#pragma once

#include <atomic>

#include "core/base/waiter.h"
#include "core/seam/backend.h"

namespace ferrule {

enum class Trouble {
  OneRefusal,  // one call runs out of memory
  NoMemory,    // that call and all later calls run out of memory, until Script::healed
  Fault,       // the device is lost
};

// Which call fails, and how. A Script must outlive its backend.
struct Script {
  Trouble trouble;
  int failing_call;
  std::atomic<int> calls = 0, live = 0;
  std::atomic<bool> healed = false;

  bool happened() const { return calls > failing_call; }
};

class FlakyBackend final : public Backend {
 public:
  explicit FlakyBackend(Script& script) : script_(script) { ++script_.live; }
  ~FlakyBackend() override {
    cpu_.reset();
    --script_.live;
  }

  const DeviceInfo& info() const override { return cpu_->info(); }

  Memory allocate(size_t nbytes, Placement placement) override {
    may_fail();
    ++script_.live;
    return cpu_->allocate(nbytes, placement);
  }
  Memory import(std::byte* host, size_t nbytes, bool read_only) override {
    may_fail();
    ++script_.live;
    return cpu_->import(host, nbytes, read_only);
  }
  void release(const Memory& memory) noexcept override {
    cpu_->release(memory);
    --script_.live;
  }

  std::unique_ptr<NativeTensor> make_tensor(const Memory&, size_t, const TensorLayout&) override {
    may_fail();
    auto tensor = std::make_unique<Counted<NativeTensor>>(script_);
    tensor->resource_id = reinterpret_cast<uintptr_t>(tensor.get());
    return tensor;
  }
  std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                   const Signature& signature, bool fast_math) override {
    may_fail();
    return cpu_->load(image, entry, signature, fast_math);
  }
  std::shared_ptr<Prepared> prepare(const Batch&, Reuse) override {
    may_fail();
    return std::make_shared<Counted<Prepared>>(script_);
  }

  void submit(const Submission& submission, uint64_t serial) override {
    may_fail();
    submitted_ = serial;
    cpu_->submit(submission, serial);
  }
  // Only a call that finds a newly ended serial is counted, since the number of polls varies.
  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout) override {
    const uint64_t ended = cpu_->wait(serial, timeout);
    const bool is_news = ended > reported_.exchange(ended);
    if (script_.trouble == Trouble::Fault && (is_news || script_.happened())) may_fail();
    return ended;
  }
  Report finish(uint64_t serial) override {
    may_fail();
    return cpu_->finish(serial);
  }

 private:
  template <class Base>
  struct Counted : Base {
    explicit Counted(Script& script) : live(script.live) { ++live; }
    ~Counted() override { --live; }
    std::atomic<int>& live;
  };

  void may_fail() {
    if (script_.healed) return;
    const int call = script_.calls++;
    if (call < script_.failing_call) return;
    if (script_.trouble == Trouble::Fault) {
      // A lost device touches no more memory, so let the CPU's workers finish first.
      while (cpu_->wait(submitted_, Waiter::kSlice) < submitted_) {
      }
      fail(Errc::DeviceLost, "call ", script_.failing_call, " lost the device");
    }
    if (call == script_.failing_call || script_.trouble == Trouble::NoMemory) {
      fail(Errc::OutOfMemory, "call ", call, " ran out of memory");
    }
  }

  Script& script_;
  std::shared_ptr<Backend> cpu_ = open_cpu(0);
  std::atomic<uint64_t> submitted_ = 0, reported_ = 0;
};

}  // namespace ferrule
