// The docstrings of CommandBuffer and Tape.
#pragma once

namespace ferrule::python::help::commands {

inline constexpr char kClass[] = R"(Records commands, and runs none of them until it is committed.

`Device.command_buffer` opens one. The result is always that of running each
command alone, in the recorded order. Commands whose bytes do not conflict share
a level and may run together, and barriers stand only between levels.

`commit`, `capture` and `abandon` close the command buffer, after which its
methods raise `StateError`. A `with` block commits it on a clean exit, and
abandons it on an exception. Dropping it submits nothing. A call that raises
changes nothing, and leaves it usable.

Example:
    >>> x, y = dev.empty(3), dev.empty(3)
    >>> with dev.command_buffer() as cb:
    ...     cb.fill(x, 7)
    ...     cb.copy(x, y)
    >>> y.numpy().tolist()  # waits for the work that writes y
    [7.0, 7.0, 7.0]
)";

inline constexpr char kDispatch[] = R"(Records a kernel that runs on a one-dimensional grid.

Exactly `threads` threads run, so the kernel needs no test of its id. A
`NativeKernel` is the exception: its grid is rounded up to whole workgroups. An
empty grid is checked, and runs nothing.

Args:
    pipeline: A kernel, a `Program` or a `Pipeline`. A kernel or a `Program` is
        compiled at its first use on this device.
    args: A list or tuple with an item for each of the kernel's parameters. An
        array takes a `Tensor`, a `Buffer`, `Read`, `Write`, `Same`, or up to 4,096
        constant `bytes`. A scalar takes a Python or NumPy number, or a `Param`.
        One tensor may be both an input and an output.
    threads: How many threads to run. For a kernel that uses shared memory,
        barriers or SIMD operations, a multiple of its workgroup size.
    threadgroup_memory: The size in bytes of each of the kernel's dynamic shared
        arrays.

Raises:
    BindError: If `args` does not match the parameters in number, dtype, rank,
        access, alignment or device, or a number does not fit its parameter.
    DispatchError: If the grid or the threadgroup memory is not valid for this
        kernel and device, or the `Pipeline` is another device's.
    CompileError: If the backend's compiler refuses the kernel.

Example:
    >>> @fr.kernel
    ... def scale(x: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
    ...     i = fr.global_id()
    ...     out[i] = a * x[i]
    >>> x, out = dev.tensor([1.0, 2.0, 3.0]), dev.empty(3)
    >>> with dev.command_buffer() as cb:
    ...     cb.dispatch(scale, [x, out, 10.0], threads=3)
    >>> out.numpy().tolist()
    [10.0, 20.0, 30.0]
)";

inline constexpr char kDispatchGroups[] =
    R"(Records a kernel that runs on a grid of whole workgroups.

Args:
    pipeline: A kernel, a `Program` or a `Pipeline`.
    args: The kernel's arguments, as for `dispatch`.
    groups: How many workgroups to run: one integer or `Param`, or up to three.
    threads: The size of a workgroup: one integer, or up to three. The default is
        the kernel's `workgroup_size`, which is the only size for a kernel that
        uses shared memory, barriers or SIMD operations.
    threadgroup_memory: The size in bytes of each dynamic shared array.

Raises:
    BindError, DispatchError, CompileError: As for `dispatch`.

Example:
    >>> @fr.kernel(workgroup_size=2)
    ... def label(out: fr.Out[fr.i32]):
    ...     out[fr.global_id()] = fr.group_id()
    >>> out = dev.empty(6, fr.i32)
    >>> with dev.command_buffer() as cb:
    ...     cb.dispatch_groups(label, [out], groups=3)
    >>> out.numpy().tolist()
    [0, 0, 1, 1, 2, 2]
)";

inline constexpr char kDispatchThreads[] =
    R"(Records a kernel that runs on an exact grid of threads.

This is `dispatch` in up to three dimensions. Where `group` does not divide `grid`,
the workgroups at the edge are partial.

Args:
    pipeline: A kernel, a `Program` or a `Pipeline`.
    args: The kernel's arguments, as for `dispatch`.
    grid: How many threads to run: one integer or `Param`, or up to three.
    group: The size of a workgroup: one integer, or up to three. By default it is
        chosen from the kernel's `workgroup_size`.
    threadgroup_memory: The size in bytes of each dynamic shared array.

Raises:
    BindError, DispatchError, CompileError: As for `dispatch`.
)";

inline constexpr char kCopy[] = R"(Records a copy from one tensor or buffer to another.

Either may be a strided view, whose gaps are left untouched. Their shapes may
differ, and elements then pair up in C order. The two may overlap: as in NumPy,
the result is as if all of `src` had been read first.

Args:
    src: The memory to read.
    dst: The memory to write, which has as many bytes as `src`.

Raises:
    BindError: If the sizes differ, two tensors differ in dtype, `dst` is
        read-only, or either belongs to another device.

Example:
    >>> x, y = dev.arange(6).reshape(2, 3), dev.empty((3, 2), fr.i64)
    >>> with dev.command_buffer() as cb:
    ...     cb.copy(x.T, y)
    >>> y.tolist()
    [[0, 3], [1, 4], [2, 5]]
)";

inline constexpr char kFill[] =
    R"(Records setting every element of a tensor, or every byte of a buffer.

Args:
    t: The memory to write. The gaps of a strided view are left untouched.
    value: A number, which is converted to the tensor's dtype, or to u8 for a buffer.

Raises:
    BindError: If `value` does not fit, or `t` is read-only or another device's.
)";

inline constexpr char kLabel[] =
    R"(Returns a context manager that names the commands recorded inside it.

Profiles, traces and explanations show the name. A label inside another is joined
to it by "/", and so is a tape's own label when the tape is executed inside one.
A label changes nothing about how the commands run.

Args:
    name: Any text.

Raises:
    StateError: If the command buffer is closed when the block is entered.

Example:
    >>> x = dev.empty(4)
    >>> with dev.profile() as profile, dev.command_buffer() as cb:
    ...     with cb.label("layer 0"), cb.label("clear"):
    ...         cb.fill(x, 0)
    >>> profile.timings[0].label
    'layer 0/clear'
)";

inline constexpr char kExecute[] = R"(Records a tape's commands in this command buffer.

They are scheduled together with the commands around them, and can be captured
again as part of a larger tape.

Args:
    tape: A tape of this device.
    **params: For each of the tape's `Param`s, a number or another `Param`.

Raises:
    BindError: If a name is missing or unknown, a value does not fit its
        parameter, or the tape belongs to another device.
    DispatchError: If a value makes a grid that is not valid.
)";

inline constexpr char kBarriers[] = "Returns how many barriers the commands recorded so far need.";

inline constexpr char kExplain[] =
    R"(Says why each barrier is needed, for the commands recorded so far.

Returns:
    An `Explanation`, with the commands of each level, and the two commands and
    the hazard behind each barrier. Print it, or let Jupyter draw it.

Example:
    >>> x, y = dev.empty(4), dev.empty(4)
    >>> cb = dev.command_buffer()
    >>> cb.fill(x, 1)
    >>> cb.copy(x, y)
    >>> [(b.earlier, b.later, b.hazard) for b in cb.explain().barriers]
    [(0, 1, 'read after write')]
    >>> cb.abandon()
)";

inline constexpr char kSignalEvent[] =
    R"(Signals an event once all the work before this point has ended.

If the command buffer's work has failed by then, the event fails with that error.

Args:
    event: An event of any device.
    value: The value to give the event, unless it is already that high.

Raises:
    BindError: If `value` is negative, or the command buffer uses a `Param`.
)";

inline constexpr char kWaitEvent[] =
    R"(Holds all the work after this point until an event reaches a value.

That includes the device's later submissions. The work is held on the host, so no
GPU sits in a wait. If the event fails first, the rest of this command buffer is
skipped, and fails with the event's error.

Args:
    event: An event of any device.
    value: The value to wait for.

Raises:
    BindError: If `value` is negative, or the command buffer uses a `Param`.
)";

inline constexpr char kCommit[] =
    R"(Submits the commands to the device's queue, and closes the command buffer.

It does not wait for them to run. It blocks only for back-pressure, while a great
deal of earlier work is unfinished.

Returns:
    A `Submitted`, which you may wait for, await or drop.

Raises:
    BindError: If a command uses a `Param`. Use `capture` instead.
    StateError: If the command buffer or the device is closed.
)";

inline constexpr char kCommitThen[] = R"(Commits, and calls a function when the work has ended.

Callbacks run in order, on one thread of ferrule's. A callback may submit work,
but waiting there for unfinished work raises `StateError`. An exception from a
callback goes to `sys.unraisablehook`.

Args:
    on_complete: Called once, with the work's error, or with None if it succeeded.

Returns:
    A `Pending`, whose `wait` returns only after the callback has.

Raises:
    BindError, StateError: As for `commit`.

Example:
    >>> outcomes, cb = [], dev.command_buffer()
    >>> cb.fill(dev.empty(4), 0)
    >>> cb.commit_then(outcomes.append).wait()
    >>> outcomes
    [None]
)";

inline constexpr char kEnqueueThen[] =
    R"(Like `commit_then`, but holds the work until you let it start.

The work takes its place in the queue now, so later submissions are held too.

Args:
    on_complete: Called once, with the work's error, or with None if it succeeded.

Returns:
    A `Pending` to wait for, and a `Deferred`. The work starts when the `Deferred`
    is committed or dropped.

Raises:
    BindError, StateError: As for `commit`.
)";

inline constexpr char kCapture[] =
    R"(Turns the commands into a `Tape`, and closes the command buffer.

Nothing runs until the tape is replayed.

Raises:
    StateError: If the command buffer is closed, or signals or waits for an event.
        Events cannot be captured.

Example:
    >>> x, cb = dev.zeros(2), dev.command_buffer()
    >>> cb.fill(x, 1)
    >>> tape = cb.capture()
    >>> x.numpy().tolist()
    [0.0, 0.0]
    >>> tape.replay().wait()
    >>> x.numpy().tolist()
    [1.0, 1.0]
)";

inline constexpr char kAbandon[] =
    R"(Drops the commands without running them, and closes the command buffer.

Raises:
    StateError: If it is closed already.
)";

}  // namespace ferrule::python::help::commands

namespace ferrule::python::help::tape {

inline constexpr char kClass[] = R"(Commands that were recorded once, and can be run many times.

`CommandBuffer.capture` makes one. The commands are checked and scheduled once, so
a replay costs one submission. Between replays, `Param`s change scalars and grid
extents, and `rebind` changes tensors.

A tape keeps alive all the memory that it uses, and is thread-safe. `len(tape)` is
its number of commands.

Example:
    >>> @fr.kernel
    ... def double(x: fr.InOut[fr.f32]):
    ...     x[fr.global_id()] *= 2
    >>> x, cb = dev.tensor([1.0, 3.0]), dev.command_buffer()
    >>> cb.dispatch(double, [x], threads=2)
    >>> tape = cb.capture()
    >>> for _ in range(3):
    ...     work = tape.replay()
    >>> x.numpy().tolist()
    [8.0, 24.0]
)";

inline constexpr char kReplay[] = R"(Submits the tape's commands to the device's queue.

It does not wait for earlier replays, and each replay keeps its own values. If it
raises, nothing is submitted.

Args:
    **params: A number for each of the tape's `Param`s.

Returns:
    A `Submitted`, which you may wait for, await or drop.

Raises:
    BindError: If a name is missing or unknown, or a value does not fit its parameter.
    DispatchError: If a value makes a grid that is not valid.
    StateError: If the device is closed.

Example:
    >>> @fr.kernel
    ... def add(total: fr.InOut[fr.i32], amount: fr.i32):
    ...     total[0] += amount
    >>> total, cb = dev.zeros(1, fr.i32), dev.command_buffer()
    >>> cb.dispatch(add, [total, fr.Param("amount")], threads=1)
    >>> tape = cb.capture()
    >>> work = [tape.replay(amount=n) for n in (1, 20, 300)]
    >>> total.numpy().tolist()
    [321]
)";

inline constexpr char kRebind[] = R"(Makes later replays use other memory.

Every binding that lies inside `old` moves to the same place in `new`, so slices
of `old` move too, and a view that lies only in the gaps of `old` stays.
Replays that were already submitted do not change. If the moves change which
bindings overlap, the tape is scheduled again at its next use, once for any
number of rebinds. Otherwise it keeps its schedule, and on CUDA its graph.

Args:
    old: A tensor or buffer that the tape uses. Or a list of `(old, new)` pairs,
        which move at once: `[(a, b), (b, a)]` swaps two tensors.
    new: The replacement, with the dtype, shape and strides of `old`. Omit it
        with a list.

Raises:
    BindError: If the tape binds nothing inside `old`, a binding lies only partly
        inside it, `new` cannot take its place, or an op's output would come to
        overlap another of the op's tensors. The tape is then unchanged.

Example:
    >>> a, b, cb = dev.zeros(3), dev.zeros(3), dev.command_buffer()
    >>> cb.fill(a[1:], 5)
    >>> tape = cb.capture()
    >>> tape.rebind(a, b)
    >>> tape.replay().wait()
    >>> a.numpy().tolist(), b.numpy().tolist()
    ([0.0, 0.0, 0.0], [0.0, 5.0, 5.0])
)";

inline constexpr char kBarriers[] = "Returns how many barriers the tape's commands need.";

inline constexpr char kExplain[] =
    "Says why each of the tape's barriers is needed, as `CommandBuffer.explain` does.";

}  // namespace ferrule::python::help::tape
