// The docstrings of Submitted, Pending, Deferred and Event.
#pragma once

namespace ferrule::python::help::submitted {

inline constexpr char kClass[] = R"(A handle to work that has been submitted to a device's queue.

`CommandBuffer.commit` and `Tape.replay` return one. To wait for the work, call
`wait`, use `await work` in asyncio, or leave a `with work:` block. Dropping the
handle neither blocks nor cancels the work, and its error is not lost: later waits
and host reads raise it.

Example:
    >>> cb = dev.command_buffer()
    >>> cb.fill(dev.empty(4), 1)
    >>> work = cb.commit()
    >>> work.wait()
    >>> work.done
    True
)";

inline constexpr char kWait[] = R"(Waits for the work to end, and raises its error if it failed.

It also raises the error of earlier work, if nothing has reported that yet. It
releases the GIL, and Ctrl-C interrupts it. What the work printed is written first.

Args:
    timeout: The most seconds to wait, or None for no limit.

Raises:
    TimeoutError: If the work has not ended in time. It keeps running.
    KernelError: If a kernel indexed out of bounds or failed an assertion.
    StateError: If a completion callback would have to wait.
    DeviceLostError: If the device has faulted.
)";

inline constexpr char kDone[] =
    "Whether the work has ended, in success or failure. It never blocks.";

inline constexpr char kPending[] = R"(A `Submitted` whose work has a completion callback.

`CommandBuffer.commit_then` and `CommandBuffer.enqueue_then` return one. It is
`done`, and `wait` returns, only once the callback has returned.
)";

}  // namespace ferrule::python::help::submitted

namespace ferrule::python::help::deferred {

inline constexpr char kClass[] =
    R"(Holds work in the queue until `commit`. Dropping it starts the work too.

`CommandBuffer.enqueue_then` returns one. The device's later submissions are held
too. Closing the device also lets the work start.

Example:
    >>> cb = dev.command_buffer()
    >>> cb.fill(dev.empty(4), 1)
    >>> pending, deferred = cb.enqueue_then(lambda error: None)
    >>> pending.done
    False
    >>> deferred.commit()
    >>> pending.wait()
)";

inline constexpr char kCommit[] = "Lets the work start. Calling it again does nothing.";

}  // namespace ferrule::python::help::deferred

namespace ferrule::python::help::event {

inline constexpr char kClass[] =
    R"(A counter that only rises, for ordering work across threads and devices.

`Device.event` makes one, with the value 0. The host uses `signal` and `wait`, and
any device's work uses `CommandBuffer.signal_event` and `CommandBuffer.wait_event`.

An event fails if `fail` is called, or if work that would have signalled it fails.
That is final, so give each request that may fail an event of its own.

Example:
    >>> ready, x = dev.event(), dev.zeros(2)
    >>> cb = dev.command_buffer()
    >>> cb.wait_event(ready, 1)
    >>> cb.fill(x, 7)
    >>> work = cb.commit()
    >>> work.done
    False
    >>> ready.signal(1)
    >>> x.numpy().tolist()
    [7.0, 7.0]
)";

inline constexpr char kValue[] = "The highest value that has been signalled, or 0.";

inline constexpr char kSignal[] = R"(Sets the event to a higher value, from the host.

It does nothing if the event is already that high, or has failed.

Args:
    value: An integer from 0 to 2**64 - 1.

Raises:
    BindError: If `value` is outside that range.
)";

inline constexpr char kWait[] = R"(Blocks until the event has at least a given value.

If the event fails first, this raises the event's error. Like every wait, it also
raises the error of any work of the event's device that nothing has reported yet.

Args:
    value: The value to wait for.
    timeout: The most seconds to wait, or None for no limit.

Returns:
    True if the event reached `value`, and False if the time ran out.

Raises:
    StateError: If the event's device is closed first, or a completion callback
        would have to wait.
)";

inline constexpr char kFail[] = R"(Fails every wait for a value that the event has not reached.

`wait` raises `error`, and work that waits for such a value is skipped and fails
with `error`. The event keeps its value, and later signals and failures do nothing.

Once the event has been garbage-collected, such work fails with a copy of `error`.
An exception that holds more than text, numbers and paths is not copied, and the
work then fails with a `StateError` that quotes `error`.

Args:
    error: An exception instance.

Example:
    >>> loaded = dev.event()
    >>> loaded.fail(OSError("the weights are missing"))
    >>> loaded.wait(1)
    Traceback (most recent call last):
    OSError: the weights are missing
)";

}  // namespace ferrule::python::help::event
