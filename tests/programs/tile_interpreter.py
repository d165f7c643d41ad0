"""The reference interpreter for tiles: runs a program one workgroup at a time.

It follows the nodes' docstrings, and shares no code with lowering. A tile is a NumPy matrix. What
is the same in all threads runs once, and any other statement runs in each thread of `interpreter`.
"""

from collections import ChainMap

import ml_dtypes
import numpy as np

from ferrule import ir
from ferrule.ir import Op
from ferrule.ir._walk import nodes
from programs.interpreter import OPERATORS, Thread, cast, run_simd_group, x_fastest

_EXACT = 2**22  # leaves two bits to spare, since matrix units align their terms before adding
_OWN_IDS = (ir.IdKind.GLOBAL_ID, ir.IdKind.LOCAL_ID, ir.IdKind.LANE_ID)
_ON_TILES = {
    **OPERATORS,
    Op.MIN: lambda a, b: np.where((b < a) | (b != b), b, a),
    Op.MAX: lambda a, b: np.where((b > a) | (b != b), b, a),
    Op.SELECT: np.where,
    Op.FMA: np.vectorize(OPERATORS[Op.FMA], [np.float32]),
    Op.RANDOM: np.vectorize(OPERATORS[Op.RANDOM], [np.float32]),
}


class OrderMatters(Exception):
    """A sum of floats might round, so devices may differ."""


def cast_tile(tile, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind not in "iu" or tile.dtype.kind in "iub":
        return cast(tile, dtype)
    numbers, places = np.unique(tile.astype(np.float32), return_inverse=True)
    return np.array([cast(x, dtype) for x in numbers], dtype)[places].reshape(tile.shape)


def dequantized(data, scales):
    """The values of two planes, as float64. docs/quantization.md gives the formats."""
    if scales.dtype == np.uint8:
        codes, scales = data.view(ml_dtypes.float8_e4m3fn), 2.0 ** (scales.astype(int) - 127)
    elif data.dtype == np.uint8:
        nibbles = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
        codes = (nibbles.astype(int) ^ 8) - 8
    else:
        codes = data
    return codes.astype(np.float64) * np.repeat(scales.astype(np.float64), 32, -1)


def _require_exact(magnitudes, *terms):
    if not (np.all(magnitudes < _EXACT) and all(np.all(x == np.rint(x)) for x in terms)):
        raise OrderMatters


def _dot(a, b, sums):
    is_integer = a.dtype == np.int8
    a, b, sums = (np.asarray(x).astype(np.float64) for x in (a, b, sums))
    if is_integer:
        return (a @ b + sums).astype(np.int64).astype(np.int32)
    _require_exact(abs(a) @ abs(b) + abs(sums), a, b, sums)
    return (a @ b + sums).astype(np.float32)


def _reduce(op, tile):
    if op is not Op.ADD:
        return (np.max if op is Op.MAX else np.min)(tile, 1, keepdims=True)
    if tile.dtype == np.float32:
        _require_exact(abs(tile).sum(1), tile)
    return tile.sum(1, tile.dtype, keepdims=True)


def _power(base, exponent):
    def one(x, n):
        return 0 if n < 0 and abs(x) != 1 else pow(x, abs(n), 2**64)

    powers = np.frompyfunc(one, 2, 1)(*(np.asarray(x).astype(object) for x in (base, exponent)))
    return powers.astype(np.uint64).astype(base.dtype)


class _Workgroup(Thread):
    def __init__(self, case, group, memory):
        ids = {ir.IdKind.GROUP_ID: group, ir.IdKind.GROUP_COUNT: case.groups}
        super().__init__(case.program, ids, memory, [])
        self.threads = []
        for number, local in enumerate(x_fastest(case.group)):
            place = [g * size + at for g, size, at in zip(group, case.group, local, strict=True)]
            own = dict(zip(_OWN_IDS, (place, local, [number % 32]), strict=True))
            self.threads.append(thread := Thread(case.program, ids | own, memory, self.printed))
            thread.variables = ChainMap({}, self.variables)

    def value(self, node):
        match node:
            case ir.TileFill(shape, value):
                return np.broadcast_to(self.value(value), shape)
            case ir.Cast(dtype, value):
                value = self.value(value)
                return (cast_tile if value.ndim else cast)(value, dtype)
            case ir.Apply(op, operands):
                values = list(map(self.value, operands))
                on_tiles = any(value.ndim for value in values)
                if op is Op.POW and values[0].dtype.kind in "iu":
                    return (_power if on_tiles else self.integer_power)(*values)
                return (_ON_TILES if on_tiles else OPERATORS)[op](*values)
        return super().value(node)

    def differs_by_thread(self, statement):
        own = self.threads[0].variables.maps[0]
        return any(
            (isinstance(node, ir.Id) and node.kind in _OWN_IDS)
            or (isinstance(node, ir.Var | ir.Assign) and node.name in own)
            for node in nodes([statement], into_blocks=False)
        )

    def run(self, block):
        for statement in block:
            if self.differs_by_thread(statement):
                running = [thread.run([statement]) for thread in self.threads]
                for first in range(0, len(running), 32):
                    run_simd_group(running[first : first + 32])
            elif not self.on_tiles(statement) and (jump := (yield from super().run([statement]))):
                return jump
        return None

    def on_tiles(self, statement):
        """Runs the statement if it is one on tiles, and says whether it was."""
        value, variables = self.value, self.variables
        match statement:
            case ir.Assign(name, new) if variables[name].ndim:
                old, new = variables[name], value(new)
                variables[name] = cast_tile(np.broadcast_to(new, old.shape), old.dtype)
            case ir.TileIndex(name, shape, axis):
                variables[name] = np.indices(shape, np.int32)[axis]
            case ir.TileLoad(name, buffer, indices, shape, fill, rows):
                array = self.memory[buffer]
                variables[name] = np.full(shape, cast(value(fill), array.dtype), array.dtype)
                inside, there = self.window(array, indices, shape, rows)
                variables[name][inside] = array[there] if there else ()
            case ir.TileDequantize(name, buffer, scales, indices, shape, dtype, rows):
                array, tile = dequantized(self.memory[buffer], self.memory[scales]), np.zeros(shape)
                inside, there = self.window(array, indices, shape, rows)
                tile[inside] = array[there] if there else ()
                variables[name] = cast(tile, dtype)
            case ir.TileStore(buffer, indices, tile, rows):
                array = self.memory[buffer]
                tile = cast_tile(value(tile), array.dtype)
                inside, there = self.window(array, indices, tile.shape, rows)
                if there:
                    array[there] = tile[inside]
            case ir.TileDot(name, a, b, sums):
                variables[name] = _dot(value(a), value(b), 0 if sums is None else value(sums))
            case ir.TileTranspose(name, tile):
                variables[name] = value(tile).T
            case ir.TileReduce(name, op, tile):
                variables[name] = _reduce(op, value(tile))
            case ir.DeclareStages():
                pass
            case _:
                return False
        return True

    def window(self, array, indices, shape, limit):
        """A mask of the elements that are inside the array, and their index there or None."""
        *leading, top, left = map(self.value, indices)
        height, width = array.shape[-2:]
        if limit is not None:
            height = min(height, int(self.value(limit)))
        if not all(0 <= int(at) < n for at, n in zip(leading, array.shape, strict=False)):
            self.faulted = True
            return np.zeros(shape, bool), None
        rows = top.ravel().tolist() if top.ndim else range(int(top), int(top) + shape[0])
        columns = range(int(left), int(left) + shape[1])
        rows, columns = np.broadcast_arrays(
            np.array([[row if 0 <= row < height else -1] for row in rows]),
            np.array([column if 0 <= column < width else -1 for column in columns]),
        )
        inside = (rows >= 0) & (columns >= 0)
        return inside, (*map(int, leading), rows[inside], columns[inside])


def interpret_tiles(case, args):
    """Runs the case's program on `args`, which it changes. Returns whether the program faulted."""
    program, faulted = case.program, False
    shapes = {s.buffer: s.extents for s in program.entry if isinstance(s, ir.DeclareShape)}
    for group in x_fastest(case.groups):
        memory = {
            b.name: np.zeros(shapes[b.name], b.element) if b.count else args[b.binding]
            for b in program.buffers
        }
        workgroup = _Workgroup(case, group, memory)
        with np.errstate(all="ignore"):
            for _ in workgroup.run(program.entry):  # each barrier
                pass
        faulted |= any(thread.faulted for thread in (workgroup, *workgroup.threads))
    return faulted
