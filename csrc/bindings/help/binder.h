// The docstrings of Binder, ArgumentTable and IndirectCommandBuffer, and of what makes them.
#pragma once

namespace ferrule::python::help::binder {

inline constexpr char kClass[] =
    R"(Records work as a Metal encoder does: set a kernel, bind slots, dispatch.

`Device.binder` and `CommandBuffer.binder` make one, for use in a `with` block,
which is called its scope. Slots are numbered 0 to 30, and slot n is the kernel's
parameter n. The kernel and the slots keep their values from one dispatch to the
next, and each dispatch checks the slots against the kernel.

The first error is sticky: every later call and the end of the block raise it
again, and none of the scope's work runs. Outside its scope, a Binder's methods
raise `StateError`.

Example:
    >>> @fr.kernel
    ... def scale(x: fr.InOut[fr.f32], a: fr.f32):
    ...     x[fr.global_id()] *= a
    >>> x = dev.tensor([1.0, 2.0])
    >>> with dev.binder() as b:
    ...     b.set_pipeline(scale)
    ...     b.bind_tensor(x, 0)
    ...     for a in 2.0, 5.0:
    ...         b.bind_f32(a, 1)
    ...         b.dispatch_1d(2)
    >>> x.numpy().tolist()
    [10.0, 20.0]
)";

inline constexpr char kOfDevice[] =
    R"(Makes a `Binder` whose work is committed when its `with` block ends cleanly.

Args:
    barriers: "auto" or "always", as for `command_buffer`. With "explicit", you
        call `Binder.barrier` between dependent dispatches, and the scope as a
        whole is ordered against other work. None takes the device's setting.

Raises:
    DispatchError: If `barriers` is any other string.
    StateError: If the device is closed.
)";

inline constexpr char kOfCommandBuffer[] =
    R"(Makes a `Binder` that records into this command buffer.

Its work is kept only if its `with` block ends cleanly. Inside the block, the
command buffer itself cannot record or be committed.

Args:
    barriers: "auto", "always" or "explicit", as for `Device.binder`. None takes the
        command buffer's setting.

Raises:
    DispatchError: If `barriers` is any other string.
    StateError: If the command buffer is closed, or is inside another Binder's scope.
)";

inline constexpr char kNeedsExplicitBarriers[] =
    R"(Whether the mode is "explicit", in which you must call `barrier` yourself.)";

inline constexpr char kSubmitted[] =
    R"(The work that `Device.binder` committed when the scope ended.

It is None before then, after a failure, and for a `CommandBuffer.binder`.
)";

inline constexpr char kSetPipeline[] =
    R"(Sets the kernel for later dispatches. The slots keep their values.

Args:
    p: A kernel, a `Program` or a `Pipeline`. It is compiled now if need be.

Raises:
    DispatchError: If the `Pipeline` belongs to another device.
    CompileError: If the backend's compiler refuses the kernel.
)";

inline constexpr char kBindTensor[] = R"(Binds a tensor or a buffer to a slot.

Args:
    t: The memory to bind.
    slot: 0 to 30.

Raises:
    BindError: If `slot` is out of range, or `t` belongs to another device.
)";

inline constexpr char kBindBuffer[] =
    R"(Binds a buffer or a tensor to a slot, from a byte offset on.

Args:
    buf: The memory to bind.
    slot: 0 to 30.
    offset: How many bytes of `buf` to skip.

Raises:
    BindError: If `slot` is out of range, `offset` is outside `buf`, or `buf` belongs
        to another device.
)";

inline constexpr char kBindU32[] = R"(Binds an unsigned 32-bit integer to a slot.

Args:
    v: The integer, or a `Param`.
    slot: 0 to 30.

Raises:
    BindError: If `slot` is out of range, or `v` does not fit u32.
)";

inline constexpr char kBindI32[] = R"(Binds a signed 32-bit integer to a slot.

Args:
    v: The integer, or a `Param`.
    slot: 0 to 30.

Raises:
    BindError: If `slot` is out of range, or `v` does not fit i32.
)";

inline constexpr char kBindF32[] = R"(Binds a 32-bit float to a slot.

Args:
    v: The number, or a `Param`.
    slot: 0 to 30.

Raises:
    BindError: If `slot` is out of range, or `v` does not fit f32.
)";

inline constexpr char kBindBytes[] = R"(Binds a read-only copy of some bytes to a slot.

Args:
    data: 1 byte to 1 MiB, as `bytes` or any contiguous object with the buffer protocol.
    slot: 0 to 30.

Returns:
    The copy's address, which `bind_addr` accepts until the scope ends.

Raises:
    BindError: If `slot` is out of range, or `data` is empty or too large.
)";

inline constexpr char kMaterializeBytes[] =
    R"(Makes a read-only copy of some bytes for kernels, without binding it.

Args:
    data: 1 byte to 1 MiB, as `bytes` or any contiguous object with the buffer protocol.

Returns:
    The copy's address, which `bind_addr` accepts until the scope ends.

Raises:
    BindError: If `data` is empty or too large.
)";

inline constexpr char kBindAddr[] = R"(Binds memory to a slot by its address.

The binding runs from `address` to the end of the buffer or the copied bytes that
hold it. It is tracked for hazards and kept alive, like any other binding.

Args:
    address: An address within a live buffer of this device, such as a tensor's
        `gpu_address`, or within what `bind_bytes` or `materialize_bytes` copied in
        this scope.
    slot: 0 to 30.

Raises:
    BindError: If `slot` is out of range, or no such memory holds `address`.
)";

inline constexpr char kBindResourceId[] = R"(Binds a `NativeTensor` to a slot by its `resource_id`.

Args:
    id: The `resource_id` of a live native tensor of this device.
    slot: 0 to 30.

Raises:
    BindError: If `slot` is out of range, or no such tensor has that id.
)";

inline constexpr char kSetThreadgroupMemory[] =
    R"(Sets the size of a dynamic shared array, for later dispatches.

Args:
    index: Which of the kernel's dynamic shared arrays, counting from 0.
    nbytes: Its size in bytes.

Raises:
    BindError: If `index` is not 0 to 30.
    DispatchError: If `nbytes` is not 0 to `dev.limits.max_threadgroup_memory`.
)";

inline constexpr char kAdoptArgumentTable[] =
    R"(Replaces all the slots with those of an `ArgumentTable`.

Binding a slot afterwards changes the Binder's own copy, and not the table.

Args:
    table: A table of this device.

Returns:
    False if `table` was in use already, and otherwise True.

Raises:
    BindError: If the table belongs to another device.
)";

inline constexpr char kLatchArgumentTable[] =
    R"(Keeps the current slots in use, and so changes nothing.

Every dispatch reads the current slots anyway. This is for code that was written
for an encoder that needs the step.
)";

inline constexpr char kDispatch[] = R"(Records the current kernel, on a grid of whole workgroups.

Args:
    groups: How many workgroups to run: one integer or `Param`, or up to three.
    threads: The size of a workgroup: one integer, or up to three. The default is
        the kernel's `workgroup_size`.

Raises:
    BindError: If a slot that the kernel uses is unbound, or does not match its parameter.
    DispatchError: If no kernel is set, an extent is 0, or the grid or the
        threadgroup memory is not valid for this kernel and device.
)";

inline constexpr char kDispatch1d[] = R"(Records the current kernel, on exactly `n` threads.

The threads are grouped as by `CommandBuffer.dispatch`. An empty grid runs nothing.

Raises:
    BindError, DispatchError: As for `dispatch`, except that an extent may be 0.
)";

inline constexpr char kDispatch2d[] =
    R"(Records the current kernel, on exactly `nx` by `ny` threads.

Otherwise it is like `dispatch_1d`.
)";

inline constexpr char kDispatch3d[] =
    R"(Records the current kernel, on exactly `nx` by `ny` by `nz` threads.

Otherwise it is like `dispatch_1d`.
)";

inline constexpr char kDispatch2dTg[] =
    R"(Records the current kernel, on a two-dimensional grid of workgroups.

Args:
    gx, gy: How many workgroups to run along each axis. An empty grid runs nothing.
    threads: How many threads a workgroup has.

Raises:
    BindError, DispatchError: As for `dispatch`, except that an extent may be 0.
)";

inline constexpr char kBarrier[] = R"(Makes the scope's later dispatches wait for its earlier ones.

It is needed only in a scope with `barriers="explicit"`, but works in every mode.
)";

inline constexpr char kExecuteIcb[] = R"(Records a range of an indirect command buffer's commands.

The result is that of running them in order. Setting a command afterwards does not
change what was recorded.

Args:
    icb: An indirect command buffer of this device.
    start: The index of the first command.
    count: How many commands to run.
    inherit_arg_table: Whether commands that were set with `args=None` may take this
        Binder's current slots.

Raises:
    DispatchError: If the range is empty or passes the end, one of its commands was
        never set or may not inherit the slots that it needs, or `icb` belongs to
        another device.
    BindError: If an inherited slot does not match its parameter.
)";

inline constexpr char kOptimizeIcb[] = R"(Lets Metal optimize a range of an indirect command buffer.

It is a hint for later calls of `execute_icb` with the same range, and changes no
result. Other backends check the arguments, and ignore the hint.

Args:
    icb: An indirect command buffer of this device.
    start: The index of the first command.
    count: How many commands the range has.

Raises:
    DispatchError: If the range is empty or passes the end, one of its commands was
        never set, or `icb` belongs to another device.
)";

}  // namespace ferrule::python::help::binder

namespace ferrule::python::help::table {

inline constexpr char kClass[] =
    R"(An immutable set of slots, to which a `Binder` can switch in one call.

`Device.argument_table` builds one, and `Binder.adopt_argument_table` uses it. It
keeps its tensors alive.

Example:
    >>> @fr.kernel
    ... def put(out: fr.Out[fr.i32], value: fr.i32):
    ...     out[fr.global_id()] = value
    >>> out = dev.zeros(2, fr.i32)
    >>> table = dev.argument_table([out, 7])
    >>> with dev.binder() as b:
    ...     b.set_pipeline(put)
    ...     changed = b.adopt_argument_table(table)
    ...     b.dispatch_1d(2)
    >>> out.numpy().tolist()
    [7, 7]
)";

inline constexpr char kOfDevice[] = R"(Builds an `ArgumentTable`.

The table belongs to no kernel, so its slots are checked against one only at a dispatch.

Args:
    args: Up to 31 arguments, as for `CommandBuffer.dispatch`. `args[n]` goes to slot n.

Raises:
    BindError: If there are too many, a tensor belongs to another device, an offset
        passes the end of its tensor, or constant bytes are empty or too large.
)";

}  // namespace ferrule::python::help::table

namespace ferrule::python::help::icb {

inline constexpr char kClass[] =
    R"(A fixed-size list of dispatches, which are set by index and run by range.

`Device.indirect_command_buffer` makes one, and `Binder.execute_icb` runs a range
of it. Unlike a `Tape`'s, its commands can be replaced one at a time. It keeps their
tensors alive, and `len(icb)` is its size.

Example:
    >>> @fr.kernel
    ... def scale(x: fr.InOut[fr.f32], a: fr.f32):
    ...     x[fr.global_id()] *= a
    >>> x, icb = dev.tensor([1.0]), dev.indirect_command_buffer(3)
    >>> for index, a in enumerate([2.0, 3.0, 5.0]):
    ...     icb.set(index, scale, [x, a], groups=1, threads=1)
    >>> with dev.binder() as b:
    ...     b.execute_icb(icb, start=1, count=2)
    >>> x.numpy().tolist()
    [15.0]
)";

inline constexpr char kOfDevice[] =
    R"(Makes an `IndirectCommandBuffer` whose commands are not yet set.

Args:
    size: How many commands it holds.

Raises:
    DispatchError: If `size` is not 1 to `dev.limits.max_commands`.
)";

inline constexpr char kSet[] =
    R"(Sets or replaces one command. Work that is already recorded does not change.

Args:
    index: The command's position, from 0.
    pipeline: A kernel, a `Program` or a `Pipeline`.
    args: The kernel's arguments, as for `CommandBuffer.dispatch`. With None, the
        command takes the Binder's slots each time that it is executed.
    groups: How many workgroups to run: one integer or `Param`, or up to three.
    threads: The size of a workgroup: one integer, or up to three. The default is
        the kernel's `workgroup_size`.
    threadgroup_memory: The size in bytes of each dynamic shared array.

Raises:
    BindError: If `args` does not match the kernel's parameters.
    DispatchError: If `index` is out of range, or the grid is not valid.
    CompileError: If the backend's compiler refuses the kernel.
)";

}  // namespace ferrule::python::help::icb
