// Dispatches that are written once, by index, and executed by range.
#pragma once

#include "core/api/device.h"

namespace ferrule {

// What a command that has no arguments of its own takes from the Binder.
struct Inherited {
  const ArgumentTable& slots;
  std::span<const uint64_t> shared;
};

// Thread-safe. Each executed range becomes an immutable batch, so `set` never disturbs recorded
// work. The backend prepares that batch once, and the result is reused until the next `set`.
class IndirectCommandBuffer {
 public:
  IndirectCommandBuffer(std::shared_ptr<Device> device, const Number& size);

  Device& device() const { return *device_; }
  size_t size() const { return commands_.size(); }
  void set(const Number& index, const Pipeline& pipeline,
           std::optional<std::span<const Argument>> arguments, const Grid& grid,
           std::span<const uint64_t> shared);
  void execute(const Number& start, const Number& count, const Inherited* inherited,
               Recorder& into);
  void optimize(const Number& start, const Number& count);

 private:
  struct Entry {
    const Pipeline* pipeline;
    std::optional<ArgumentTable> arguments;
    Grid grid;
    std::vector<uint64_t> shared;
  };
  // The cached batch of one range.
  struct Built {
    std::shared_ptr<const Recording> recording;
    std::optional<std::shared_ptr<Prepared>> prepared;  // once prepared, which may give null
    bool inherits = false;  // some command takes its arguments from the Binder
    Reuse reuse = Reuse::Indirect;
  };
  using Key = std::pair<size_t, size_t>;  // start and count

  Key checked_range(const Number& start, const Number& count) const;
  // These two need `mutex_` held. `find` adds the range to the cache if it is missing.
  Built& find(Key range);
  void record(Key range, const Inherited* inherited, Recorder& recorder) const;

  const std::shared_ptr<Device> device_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Entry>> commands_;
  std::map<Key, Built> built_;
  size_t built_commands_ = 0;
};

}  // namespace ferrule
