// Handles to submitted work.
#pragma once

#include "bindings/objects.h"

namespace ferrule::python {

struct Submitted {
  std::shared_ptr<Device> device;
  JobRef job;
  EventRef called_back = nullptr;  // reaches 1 once the callback, if there is one, has returned
};

struct Pending : Submitted {};

// Opens its gate when it is committed or dropped.
struct Deferred {
  explicit Deferred(EventRef event) : gate(std::move(event)) {}
  Deferred(Deferred&&) = default;
  ~Deferred() {
    if (gate && !forked) gate->signal(1);
  }

  EventRef gate;
};

Submitted commit(PyCommandBuffer& commands);
Pending commit_then(PyCommandBuffer& commands, nb::handle on_complete, EventRef gate);

}  // namespace ferrule::python
