// What a fork does to the runtime. A child has the parent's objects but none of its threads or
// driver state, so there every call raises and every destructor does nothing.
#pragma once

#include <memory>
#include <utility>

#include "core/base/error.h"

namespace ferrule {

// True in a child that was forked after a device had been opened.
inline bool forked = false;

inline void refuse_if_forked() {
  if (!forked) return;
  fail(Errc::State,
       "this process was forked after fr.Device or fr.devices() had opened a device, which does "
       "not survive a fork; start workers with multiprocessing's \"spawn\" method");
}

// A shared_ptr that deletes `object` only in the process that made it, and leaks it after a fork.
template <class T>
std::shared_ptr<T> owned_by_this_process(T* object) {
  return {object, [](T* doomed) {
            if (!forked) delete doomed;
          }};
}

}  // namespace ferrule
