"""The rules for a tile's shape, and for stages. None stands for the shape of a scalar."""

from collections.abc import Iterable
from typing import TypeAlias

from ferrule.errors import ProgramError

Shape: TypeAlias = tuple[int, int]

UNIT = 16  # a side is 1, or a multiple of this
MAX_SIDE = 256
MAX_STAGES = 8
# The fix in each error about a tile that stands where a number should.
ONE_BY_ONE = "to use its elements one by one, put it in an fr.shared array with fr.tile_store"


def checked_shape(sides: tuple[int, ...]) -> Shape:
    if len(sides) != 2:
        raise ProgramError(f"a tile's shape is {sides}; it must be (rows, columns)")
    if any(side != 1 and side not in range(UNIT, MAX_SIDE + 1, UNIT) for side in sides):
        raise ProgramError(
            f"a tile's shape is {sides}, and each side must be 1 or a multiple of {UNIT} up to "
            f"{MAX_SIDE}; round a side up, since loads and stores clip, or loop over smaller tiles"
        )
    return sides[0], sides[1]


def broadcast(shapes: Iterable[Shape | None]) -> Shape | None:
    """The shape of an elementwise result."""
    tiles = [shape for shape in shapes if shape]
    if not tiles:
        return None
    rows, columns = map(max, zip(*tiles, strict=True))
    if any(m not in (1, rows) or n not in (1, columns) for m, n in tiles):
        raise ProgramError(
            f"tiles of shapes {' and '.join(map(str, dict.fromkeys(tiles)))} do not broadcast; "
            "along each axis their sides must be equal, or 1"
        )
    return rows, columns


def check_broadcast(shape: Shape | None, wanted: Shape) -> None:
    if shape and any(side not in (1, full) for side, full in zip(shape, wanted, strict=True)):
        raise ProgramError(
            f"a tile of {shape} does not broadcast to {wanted}; each of its sides must be the "
            "same, or 1"
        )


def check_stages(count: int) -> None:
    if not 1 <= count <= MAX_STAGES:
        raise ProgramError(f"the stages are {count}; give 1 to {MAX_STAGES}")


def product_shape(a: Shape, b: Shape) -> Shape:
    if a[1] != b[0]:
        fix = "write b.T for the second" if a[1] == b[1] else "load tiles whose inner sides agree"
        raise ProgramError(
            f"dot cannot multiply a tile of {a} by one of {b}, since {a[1]} is not {b[0]}; {fix}"
        )
    return a[0], b[1]
