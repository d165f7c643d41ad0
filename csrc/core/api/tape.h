// Recorded work that can be replayed, each time with its own values.
#pragma once

#include "core/api/device.h"
#include "core/record/rebinding.h"

namespace ferrule {

// Thread-safe.
class Tape {
 public:
  Tape(std::shared_ptr<Device> device, std::shared_ptr<const Recording> recording);

  Device& device() const { return *device_; }
  std::shared_ptr<const Recording> recording() const;
  // `values[n]` is the value of Param `names[n]`. If any value is refused, nothing is queued.
  JobRef replay(std::span<const std::string_view> names, std::span<const Number> values,
                Waiter& waiter);
  // Makes all the moves at once, or none. Replays that are already queued keep their bindings.
  void rebind(std::span<const Move> moves);

 private:
  struct State {
    std::shared_ptr<const Recording> recording;
    std::optional<std::shared_ptr<Prepared>> prepared = {};  // set at the first replay
  };

  // Needs `mutex_` held. After a rebind, it first makes the recording that has the moves.
  const State& settled_state() const;

  const std::shared_ptr<Device> device_;
  mutable std::mutex mutex_;
  mutable State state_;  // has no recording while `rebinding_` holds moves
  mutable std::unique_ptr<Rebinding> rebinding_;
};

}  // namespace ferrule
