// The docstrings of the methods that Device inherits, other than those in binder.h.
#pragma once

namespace ferrule::python::help::device {

inline constexpr char kCommandBuffer[] = R"(Opens a `CommandBuffer`, in which to record work.

Args:
    barriers: "auto" places as few barriers as the commands' byte ranges allow.
        "always" keeps the recorded order, with a barrier between all commands.
        None takes the device's setting.

Raises:
    DispatchError: If `barriers` is any other string.
    StateError: If the device is closed.
)";

inline constexpr char kEvent[] = R"(Makes an `Event` with the value 0. Any device can use it.

Raises:
    StateError: If the device is closed.
)";

inline constexpr char kSynchronize[] = R"(Waits for all the work that has been submitted.

If any work has failed and no wait or callback has reported that, this raises its
error, which then counts as reported.

Args:
    timeout: The most seconds to wait, or None for no limit.

Raises:
    TimeoutError: If the work has not ended in time. It keeps running.
    KernelError: If a kernel indexed out of bounds or failed an assertion.
    StateError: If the device is closed, or a completion callback would have to wait.
    DeviceLostError: If the device has faulted.
)";

inline constexpr char kClose[] = R"(Finishes the submitted work, and refuses any more.

Work that a `Deferred` holds is started. Work that is still waiting for an event
once all earlier work has ended fails with `StateError`. Leaving a `with dev:`
block calls this, and closing again does nothing.

Raises:
    StateError: If a completion callback calls this while work is unfinished.
)";

inline constexpr char kEmptyCache[] = R"(Gives the device's pool of freed memory back to the system.

Live tensors and unfinished work keep their memory. The pool's size is
`dev.stats().bytes_pooled`. It also empties by itself when the device is idle.
)";

}  // namespace ferrule::python::help::device
