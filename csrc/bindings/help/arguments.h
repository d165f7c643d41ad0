// The docstrings of Param, Read, Write and Same.
#pragma once

namespace ferrule::python::help {

inline constexpr char kParam[] =
    R"(A named scalar whose value is given each time a tape is replayed.

A `Param` can stand for a scalar argument or a grid extent. A command buffer that
uses one cannot be committed: capture it, and pass the value to `Tape.replay` or
`CommandBuffer.execute`.

`+`, `-`, `*` and `//`, with an integer of up to 64 bits or with another `Param`,
give a new `Param`. Such an expression may have up to 256 terms.

Args:
    name: The keyword that gives the value. `Param`s with one name have one value.

Example:
    >>> @fr.kernel
    ... def put(out: fr.Out[fr.i32], value: fr.i32):
    ...     out[fr.global_id()] = value
    >>> out, n = dev.zeros(4, fr.i32), fr.Param("n")
    >>> cb = dev.command_buffer()
    >>> cb.dispatch(put, [out, 10 * n], threads=n + 1)
    >>> cb.capture().replay(n=2).wait()
    >>> out.numpy().tolist()
    [20, 20, 20, 0]
)";

inline constexpr char kRead[] = R"(A dispatch argument that is only read, from a byte offset on.

A plain tensor is tracked as the kernel's signature says, so this is needed only
for the offset, or to say that a `TensorArg` is not written. A dispatch raises
`BindError` if it is given for a parameter that the kernel writes.

Args:
    x: The tensor or buffer.
    offset: How many bytes of `x` to skip.

Raises:
    BindError: If `offset` is negative.

Example:
    >>> @fr.kernel
    ... def first(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
    ...     out[0] = x[0]
    >>> x, out = dev.tensor([5, 6, 7], fr.i32), dev.zeros(1, fr.i32)
    >>> with dev.command_buffer() as cb:
    ...     cb.dispatch(first, [fr.Read(x, offset=8), out], threads=1)
    >>> out.numpy().tolist()
    [7]
)";

inline constexpr char kWrite[] = R"(A dispatch argument that is written, from a byte offset on.

Its bytes are tracked as written even if the kernel's signature only reads them.

Args:
    x: The tensor or buffer.
    offset: How many bytes of `x` to skip.

Raises:
    BindError: If `offset` is negative.
)";

inline constexpr char kSame[] = R"(A dispatch argument that repeats the memory of another argument.

It is for a kernel that takes one output through two parameters, such as two offsets
into a buffer. To repeat a whole tensor, simply pass the tensor twice.

The other argument must be a tensor or buffer that the dispatch writes, or else
the dispatch raises `BindError`.

Args:
    index: The other argument's position in `args`.
    offset: How many bytes to skip, from the start of that tensor or buffer.

Raises:
    BindError: If `index` is not 0 to 30, or `offset` is negative.
)";

}  // namespace ferrule::python::help
