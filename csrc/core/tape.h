// Recorded work that can be replayed, each time with its own values.
#pragma once

#include "core/device.h"

namespace ferrule {

// Thread-safe.
class Tape {
 public:
  struct Move {
    const View *from, *to;
  };

  Tape(std::shared_ptr<Device> device, std::shared_ptr<const Recording> recording);

  Device& device() const { return *device_; }
  std::shared_ptr<const Recording> recording() const;
  // `values[n]` is the value of `names[n]`. Nothing is queued unless every use of each is good.
  JobRef replay(std::span<const std::string_view> names, std::span<const Number> values,
                Waiter& waiter);
  // Makes all the moves at once, or none. Replays that are already queued keep their bindings.
  void rebind(std::span<const Move> moves);

 private:
  struct State {
    std::shared_ptr<const Recording> recording;
    std::optional<std::shared_ptr<Prepared>> prepared = {};  // at the first replay
  };

  const std::shared_ptr<Device> device_;
  mutable std::mutex mutex_;
  State state_;
};

}  // namespace ferrule
