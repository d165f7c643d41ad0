// The unit that a queue orders: one submission, one signal or one wait.
#pragma once

#include "core/queue/event.h"
#include "core/queue/profile.h"
#include "core/seam/batch.h"

namespace ferrule {

struct Step {
  enum class Kind : uint8_t {
    Work,    // runs `work`
    Signal,  // raises `event` to `value` once all earlier steps have ended
    Wait,    // holds itself and all later steps until `event` reaches `value`
    Gate,    // a Deferred's Wait. Closing the device lets a Gate pass, but fails an unmet Wait
  };

  Kind kind = Kind::Work;
  Submission work = {};  // its batch may be null or empty
  EventRef event = {};
  uint64_t value = 0;
  // For BackPressure: the bytes and commands that only this step keeps alive.
  size_t staged_bytes = 0, commands = 0;
  std::shared_ptr<Profile> profile = {};  // receives the commands' timings, unless it is null
  BufferRef memory = {};                  // which the batch uses, and does not keep alive itself

  bool prints() const { return work.batch && work.batch->prints; }
};

}  // namespace ferrule
