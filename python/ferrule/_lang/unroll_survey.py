"""Chooses the loops to unroll.

A loop is worth unrolling if its counter is part of an index into a small local array, a tuple or a
vector. One walk over the IR finds, for each such array, the counters that its indices are computed
from. It also counts each loop's operations, so that the kernel's size can be estimated for any
choice of loops, and kept within a budget.

A loop is identified by the name of its counter.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import Any

from ferrule import ir
from ferrule._dtypes import is_float
from ferrule._lang.body import Body, statements_in
from ferrule._lang.constants import PYTHON_OPERATORS, is_integral
from ferrule._lang.unrolling import MAX_ITERATIONS, counter_values, own_jumps, substitute
from ferrule._lang.values import Pick
from ferrule.ir import Op
from ferrule.ir._frozen import internal
from ferrule.ir._lower import MAX_REGISTER_ARRAY
from ferrule.ir._typing import FLOAT_FUNCTIONS

BUDGET = 2048  # how many operations unrolling may add to a kernel
_MAX_CASES = 1024  # combinations of outer counters for which a loop's bounds are evaluated
# These operators count as several operations each.
_WEIGHTS = dict.fromkeys((*FLOAT_FUNCTIONS, Op.POW, Op.RANDOM, Op.MOD, Op.FLOOR_DIV), 8)
_DOT_WEIGHT = 256

# The loops that must be unrolled for a value to fold to a constant; None if it would never fold.
_Counters = frozenset[str] | None
_NO_COUNTERS: frozenset[str] = frozenset()


def _union(parts: Iterable[_Counters]) -> _Counters:
    result: _Counters = _NO_COUNTERS
    for part in parts:
        result = None if part is None or result is None else result | part
    return result


@internal
class _Region:
    """The kernel's entry block, or the body of a loop that could be unrolled."""

    counter: str = ""
    trip_count: float = 1  # the mean, if the loop's bounds depend on outer counters
    # How many operations the region has outside its inner regions, grouped by what would remove
    # them. A set of counters: unrolling those loops. An array's name: putting that array in
    # registers. None: nothing.
    operations: Counter[_Counters | str] = field(default_factory=Counter)
    inner: list[_Region] = field(default_factory=list)

    def size(self, unrolled: frozenset[str], arrays: Mapping[str, _Counters]) -> float:
        """How many operations would remain if the loops in `unrolled` were unrolled."""
        once = sum(region.size(unrolled, arrays) for region in self.inner)
        for key, count in self.operations.items():
            counters = arrays.get(key) if isinstance(key, str) else key
            if counters is None or not counters <= unrolled:
                once += count
        return once * self.trip_count if self.counter in unrolled else once


class Survey:
    """Constructing one walks the kernel. `choose` can then be asked with several budgets."""

    def __init__(self, body: Body) -> None:
        self.assigned = {s.name for s in statements_in(body.statements) if isinstance(s, ir.Assign)}
        # For each variable that unrolling could make a constant: the loops needed, and its value.
        self._counters: dict[str, frozenset[str]] = {}
        self._definitions: dict[str, Any] = {}
        self._loops: dict[str, ir.For] = {}  # those that could be unrolled, in source order
        self._picks: dict[frozenset[str], None] = {}  # the loops needed by each; an ordered set
        # For each array that could live in registers, the loops needed by all its indices.
        self._arrays: dict[str, _Counters] = {
            name: _NO_COUNTERS
            for name, decl in body.buffers.items()
            if decl.kind is ir.MemoryKind.LOCAL and decl.count <= MAX_REGISTER_ARRAY
        }
        self._entry = self._region = _Region()
        self._block(body.statements)

    def choose(self, budget: float) -> frozenset[str]:
        """The loops to unroll. An array gets all the loops that it needs, or none of them."""
        chosen, limit = _NO_COUNTERS, self._size(_NO_COUNTERS) + budget
        wishes = [*self._picks, *filter(None, self._arrays.values())]
        # Try all the arrays together first. Unrolling for only one copies the other arrays' loads
        # and stores, so it can exceed a budget that unrolling for all of them meets.
        for wanted in (_NO_COUNTERS.union(*wishes), *wishes):
            if not wanted <= chosen and self._size(chosen | wanted) <= limit:
                chosen |= wanted
        return chosen

    def _size(self, unrolled: frozenset[str]) -> float:
        return self._entry.size(unrolled, self._arrays)

    def _block(self, block: Sequence[ir.Stmt]) -> None:
        for statement in block:
            match statement:
                case ir.Let(name, value):
                    counters = self._expression(value)
                    if counters is not None and name not in self.assigned:
                        self._counters[name], self._definitions[name] = counters, value
                case ir.DeclareVariable():
                    pass
                case ir.Assert(condition):
                    self._region.operations[self._expression(condition)] += 2
                case ir.Print(_, values):
                    for value in values:
                        self._expression(value)
                    self._region.operations[None] += 4 + len(values)
                case ir.Assign(_, value):
                    self._expression(value)
                    self._region.operations[None] += 1
                case ir.Store(buffer, indices, value):
                    self._expression(value)
                    self._access(buffer, indices)
                case ir.If(condition, then, otherwise):
                    self._region.operations[self._expression(condition)] += 2
                    self._block(then + otherwise)
                case ir.For():
                    self._for(statement)
                case ir.Loop(body):
                    self._block(body)
                case ir.LoadVector() | ir.StoreVector() | ir.Atomic() | ir.Prefetch():
                    operands = getattr(statement, "values", ()) + getattr(statement, "operands", ())
                    for operand in operands:
                        self._expression(operand)
                    if not isinstance(statement, ir.Prefetch):
                        self._arrays.pop(statement.buffer, None)  # lowering keeps it in memory
                    self._access(statement.buffer, statement.indices)
                case ir.TileDot():
                    self._region.operations[None] += _DOT_WEIGHT
                case _:
                    self._region.operations[None] += 1

    def _for(self, loop: ir.For) -> None:
        counters = _union(map(self._expression, (loop.start, loop.stop, loop.step)))
        trip_counts = None if counters is None else self._trip_counts(loop, counters)
        if (
            not trip_counts
            or max(trip_counts) > MAX_ITERATIONS
            or ir.Continue in own_jumps(loop.body)
        ):
            self._region.operations[None] += 4
            self._block(loop.body)
            return
        assert counters is not None
        self._counters[loop.name], self._loops[loop.name] = counters | {loop.name}, loop
        outer, self._region = self._region, _Region(loop.name, sum(trip_counts) / len(trip_counts))
        self._region.operations[self._counters[loop.name]] += 4
        outer.inner.append(self._region)
        self._block(loop.body)
        self._region = outer

    def _trip_counts(self, loop: ir.For, counters: frozenset[str]) -> list[int] | None:
        """The loop's trip count for each combination of the outer `counters` that its bounds use.

        The inner loop of a triangular nest, for one, has several. None if they cannot be found.
        """
        cases: list[dict[str, Any]] = [{}]  # each gives the outer counters a constant value
        for outer in (x for name, x in self._loops.items() if name in counters):
            if (bounds_by_case := self._bounds(outer, cases)) is None:
                return None
            cases = [
                {**case, outer.name: ir.Const.of(number, bounds[0].dtype)}
                for case, bounds in zip(cases, bounds_by_case, strict=True)
                for number in counter_values(bounds)
            ]
        if (bounds_by_case := self._bounds(loop, cases)) is None:
            return None
        return [len(counter_values(bounds)) for bounds in bounds_by_case]

    def _bounds(self, loop: ir.For, cases: list[dict[str, Any]]) -> list[list[Any]] | None:
        """The constant start, stop and step in each case, or None if one does not fold."""
        if len(cases) > _MAX_CASES:
            return None
        bounds = [
            [self._value(x, case) for x in (loop.start, loop.stop, loop.step)] for case in cases
        ]
        return bounds if all(map(is_integral, itertools.chain(*bounds))) else None

    def _value(self, expression: Any, known: dict[str, Any]) -> Any:
        """Folds an expression, given the counters' values in `known`, which is also the cache."""

        def variable(name: str) -> Any:
            if name not in known:
                known[name] = self._value(self._definitions[name], known)
            return known[name]

        return substitute(expression, variable, lambda pick: pick)

    def _access(self, buffer: str, indices: Sequence[ir.Expr]) -> None:
        counters = _union(map(self._expression, indices))
        if buffer in self._arrays:
            self._arrays[buffer] = _union((self._arrays[buffer], counters))
        self._region.operations[buffer] += 2

    def _expression(self, expression: Any) -> _Counters:
        """Counts an expression's operations, and returns the loops that would make it constant."""
        match expression:
            case ir.Var(name):
                return self._counters.get(name)
            case ir.Const(dtype):
                return None if is_float(dtype) else _NO_COUNTERS
            case ir.Apply(op, operands):
                counters = _union(map(self._expression, operands))
                if op not in PYTHON_OPERATORS and op is not Op.SELECT:
                    counters = None
                self._region.operations[counters] += _WEIGHTS.get(op, 1)
                return counters
            case ir.Cast(dtype, value):
                counters = self._expression(value)
                return None if is_float(dtype) else counters
            case ir.Bitcast(_, value) | ir.TileFill(_, value):
                self._expression(value)
            case ir.Load(buffer, indices):
                self._access(buffer, indices)
            case Pick(_, items, index):
                if counters := self._expression(index):
                    self._picks[counters] = None
                return _union((counters, *map(self._expression, items)))
        return None
