// Submitted, Pending and Deferred: the handles that committing a command buffer returns.
#pragma once

#include "bindings/objects.h"

namespace ferrule::python {

struct Submitted {
  std::shared_ptr<Device> device;
  JobRef job;
  EventRef called_back = nullptr;  // only in a Pending: reaches 1 once its callback has returned
};

struct Pending : Submitted {};

// The queue holds the work until `gate` reaches 1. Committing or dropping this signals `gate`.
struct Deferred {
  explicit Deferred(EventRef event) : gate(std::move(event)) {}
  Deferred(Deferred&&) = default;
  ~Deferred() {
    if (gate && !forked) gate->signal(1);
  }

  EventRef gate;
};

Submitted commit(PyCommandBuffer& commands);
// Unless `gate` is null, the work is held until that event reaches 1.
Pending commit_then(PyCommandBuffer& commands, nb::handle on_complete, EventRef gate);

}  // namespace ferrule::python
