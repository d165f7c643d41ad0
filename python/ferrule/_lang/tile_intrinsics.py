"""The declarations of the functions on tiles, as in `intrinsics`. tiles.py gives their meaning."""

# mypy: disable-error-code="empty-body"

from collections.abc import Sequence
from typing import Any

from ferrule._dtypes import DType, f32
from ferrule._lang.intrinsics import _intrinsic


@_intrinsic
def tile(shape: Sequence[int], value: Any) -> Any:
    """Returns a tile in which every element is `value`.

    A tile is a matrix of constant shape that the whole workgroup holds. Operators, casts, functions
    and `a if c else b` apply to each element, and broadcast numbers and sides of 1. `t.T` is the
    transpose, and `t.shape` and `t.dtype` are constants. docs/tiles.md is a tutorial.

    Every thread of the workgroup must reach each operation on tiles, as for `fr.barrier`, and a
    number that is used with a tile must be the same in all of them. The kernel's `workgroup_size`
    must be a multiple of 32.

    Args:
        shape: (rows, columns). Each is a constant: 1, or a multiple of 16 up to 256.
        value: A number, which gives the tile its type, or a tile that broadcasts to `shape`.
    """


@_intrinsic
def tile_index(shape: Sequence[int], axis: int) -> Any:
    """Returns a tile of i32 in which each element is its own row or column number.

    Args:
        shape: As for `fr.tile`.
        axis: 0 for row numbers, or 1 for column numbers.

    Example:
        >>> @fr.kernel(workgroup_size=32)
        ... def triangle(out: fr.Out[fr.i32, 2]):
        ...     row, column = fr.tile_index((16, 1), 0), fr.tile_index((1, 16), 1)
        ...     fr.tile_store(out, (0, 0), 1 if column <= row else 0)
        >>> out = dev.empty((2, 3), fr.i32)
        >>> submitted = triangle[32](out)
        >>> out.numpy().tolist()
        [[1, 0, 0], [1, 1, 0]]
    """


@_intrinsic
def tile_load(x: Any, at: Any, shape: Sequence[int], fill: Any = 0, rows: Any = None) -> Any:
    """Returns a tile of the last two axes of an array, in the array's type.

    The load sees every earlier write of `x` by this workgroup, with no `fr.barrier`.

    Args:
        x: An array parameter or a shared array, of two or more axes.
        at: The index of the tile's first element, with an integer for each axis. The last two may
            lie outside `x`, and a leading one out of bounds is a `KernelError`. The row may be a
            tile of (rows, 1) integers, which gathers those rows.
        shape: As for `fr.tile`.
        fill: The value of each element that lies outside the last two axes.
        rows: If given, the rows of `x` from this one on count as outside too.
    """


@_intrinsic
def tile_load_quantized(
    data: Any, scales: Any, at: Any, shape: Sequence[int], dtype: DType = f32, rows: Any = None
) -> Any:
    """Returns a tile of a `QuantTensor`'s values, with 0 outside the tensor.

    Args:
        data, scales: Array parameters of one rank, which take the tensor's two planes. Their types
            give the format.
        at: As for `fr.tile_load`. The column counts values, and is fastest as a multiple of 32.
        shape: As for `fr.tile`.
        dtype: f32, which holds every value exactly, or f16 or bf16, to which each is rounded once.
        rows: As for `fr.tile_load`.

    Example:
        >>> @fr.kernel(workgroup_size=32)
        ... def decode(data: fr.In[fr.u8, 2], scales: fr.In[fr.f16, 2], out: fr.Out[fr.f32, 2]):
        ...     fr.tile_store(out, (0, 0), fr.tile_load_quantized(data, scales, (0, 0), (16, 32)))
        >>> q = dev.quantize(np.linspace(-1, 1, 64).reshape(2, 32), fr.QuantDType.INT4)
        >>> out = dev.empty(q.shape)
        >>> submitted = decode[32](q.data, q.scales, out)
        >>> bool((out.numpy() == q.dequantize()).all())
        True
    """


@_intrinsic
def tile_store(x: Any, at: Any, t: Any, rows: Any = None) -> None:
    """Converts a tile to an array's type, and writes the elements that lie inside the array.

    The workgroup's later reads of `x` see the store, with no `fr.barrier`.

    Args:
        x: A writable array parameter or a shared array, of two or more axes.
        at: As for `fr.tile_load`. A tile of row numbers scatters, and must not repeat a row of `x`.
        t: The tile.
        rows: If given, the rows of `x` from this one on are left alone.
    """


@_intrinsic
def dot(a: Any, b: Any, sums: Any = None) -> Any:
    """Returns the tile `a @ b + sums`, from the device's matrix instructions.

    The result is as accurate as the operands' type allows, so f32 operands give f32 accuracy. Cast
    them to f16 or bf16 for speed. The order of the additions differs between devices.

    Args:
        a: A tile of (M, K), of f32, f16, bf16 or i8. `t.T` costs nothing here.
        b: A tile of (K, N), of the same type. It may be `t.T` too.
        sums: A tile or a number that broadcasts to (M, N).

    Returns:
        A tile of (M, N): i32 for i8 operands, and otherwise f32.

    Example:
        >>> @fr.kernel(workgroup_size=32)
        ... def gram(x: fr.In[fr.f32, 2], out: fr.Out[fr.f32, 2]):
        ...     t = fr.tile_load(x, (0, 0), (16, 16))
        ...     fr.tile_store(out, (0, 0), fr.dot(t, t.T))
        >>> out = dev.empty((2, 2))
        >>> submitted = gram[32](dev.tensor([[1.0, 2.0], [3.0, 4.0]]), out)
        >>> out.numpy().tolist()
        [[5.0, 11.0], [11.0, 25.0]]
    """


@_intrinsic
def row_sum(t: Any) -> Any:
    """Returns the sum of each row of a tile `t` of (M, N), as a tile of (M, 1).

    A type under 32 bits is summed as f32 or i32. The order of the sum differs between devices.
    """


@_intrinsic
def row_max(t: Any) -> Any:
    """Returns the largest of each row of a tile `t` of (M, N), as a tile of (M, 1).

    A row with a NaN gives NaN. A number under 32 bits gives an f32 or an i32.
    """


@_intrinsic
def row_min(t: Any) -> Any:
    """Returns the smallest of each row of a tile `t` of (M, N), as a tile of (M, 1).

    A row with a NaN gives NaN. A number under 32 bits gives an f32 or an i32.
    """


@_intrinsic
def tile_stages(count: int | None) -> None:
    """A hint for the whole kernel: how many iterations' tiles a loop keeps in shared memory.

    On CUDA a counted loop's tile loads run ahead of their use. More stages hide more latency, and
    leave room for fewer workgroups. The count is lowered if it does not fit, and changes no result.

    Args:
        count: A constant from 1 to 8. None leaves the choice to the compiler, as does no call.
    """
