"""The statements on tiles. `TileFill`, the one expression, is with the other expressions."""

from __future__ import annotations

from ferrule._dtypes import DType
from ferrule.ir._frozen import frozen
from ferrule.ir._nodes import Expr, Op, Stmt


@frozen
class TileIndex(Stmt):
    """Declares a tile of i32 in which each element is its own row or column number.

    Attributes:
        name: The variable to declare.
        shape: (rows, columns).
        axis: 0 for row numbers, or 1 for column numbers.
    """

    name: str
    shape: tuple[int, ...]
    axis: int


@frozen
class TileLoad(Stmt):
    """Declares a tile that is read from the last two axes of a tensor or a shared array.

    In a checked program, a leading index out of bounds gives a tile of `fill`, and the submission
    fails with a `KernelError`.

    Attributes:
        name: The variable to declare, which has the array's element type.
        buffer: The name of an array of two or more axes.
        indices: The position of the tile's first element, with one integer for each axis. The row
            may be a tile of (rows, 1) integers, which gives each row's own number.
        shape: (rows, columns).
        fill: The value of an element outside the last two axes, converted as by `Cast`.
        rows: An integer from which the array's rows count as outside too, or None.
    """

    name: str
    buffer: str
    indices: tuple[Expr, ...]
    shape: tuple[int, ...]
    fill: Expr
    rows: Expr | None = None


@frozen
class TileDequantize(Stmt):
    """Declares a tile of the values of a `QuantTensor`, as `TileLoad` does with a fill of 0.

    The types of the two planes give the format. A value is computed exactly, and rounded once.

    Attributes:
        name: The variable to declare.
        buffer: The name of the `data` plane.
        scales: The name of the `scales` plane, which has the same rank.
        indices: As for `TileLoad`. The column counts values, not bytes.
        shape: (rows, columns).
        dtype: The tile's type: f32, f16 or bf16.
        rows: As for `TileLoad`.
    """

    name: str
    buffer: str
    scales: str
    indices: tuple[Expr, ...]
    shape: tuple[int, ...]
    dtype: DType
    rows: Expr | None = None


@frozen
class TileStore(Stmt):
    """Writes a tile to the last two axes of an array, except for the elements outside them.

    Attributes:
        buffer: The name of a writable array of two or more axes.
        indices: As for `TileLoad`. A tile of row numbers must not name a row of the array twice.
        value: A tile. Its elements are converted as by `Cast`.
        rows: As for `TileLoad`.
    """

    buffer: str
    indices: tuple[Expr, ...]
    value: Expr
    rows: Expr | None = None


@frozen
class TileDot(Stmt):
    """Declares the tile `a @ b + sums`. The order of the additions is not specified.

    Attributes:
        name: The variable to declare: an i32 tile for i8 operands, and otherwise an f32 one.
        a: A tile of (M, K), of f32, f16, bf16 or i8.
        b: A tile of (K, N), of the same type.
        sums: A value of the result's type that broadcasts to (M, N), or None for 0.
    """

    name: str
    a: Expr
    b: Expr
    sums: Expr | None = None


@frozen
class TileTranspose(Stmt):
    """Declares the transpose of a tile.

    Attributes:
        name: The variable to declare.
        value: A tile.
    """

    name: str
    value: Expr


@frozen
class TileReduce(Stmt):
    """Declares a tile of (M, 1) that combines each row of a tile of (M, N), in any order.

    Attributes:
        name: The variable to declare.
        op: `Op.ADD`, `Op.MAX` or `Op.MIN`.
        value: A tile of a type that `op` takes.
    """

    name: str
    op: Op
    value: Expr


@frozen
class DeclareStages(Stmt):
    """A hint: for how many iterations of a loop a GPU should keep tiles in shared memory.

    It changes no result. If a program has several, the last counts.

    Attributes:
        count: From 1 to 8. With 1, no load runs ahead.
    """

    count: int


DECLARING = (TileIndex, TileLoad, TileDequantize, TileDot, TileTranspose, TileReduce)
STATEMENTS = (*DECLARING, TileStore, DeclareStages)
