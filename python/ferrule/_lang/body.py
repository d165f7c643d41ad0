"""The program under construction: its buffers, and the block to which statements are added.

One `Body` serves a kernel and every helper inlined into it, for one attempt at translation. A
"short loop" is a loop that the `Plan` could expand, which would make its counter a constant.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, bool_, is_float, is_integer
from ferrule._lang.options import Options
from ferrule._lang.plan import Plan
from ferrule._lang.snapshot import Snapshot
from ferrule._lang.values import (
    Array,
    Field,
    Pick,
    Scalar,
    Text,
    Tile,
    Vector,
    cast,
    describe,
    is_constant,
    is_looked_up,
    literals,
    scalar,
)
from ferrule.errors import ProgramError
from ferrule.ir._layout import check_rank, check_scratch

MAX_STATEMENTS = 1 << 20


class Body:
    def __init__(self, options: Options, snapshot: Snapshot, plan: Plan) -> None:
        self.options, self.snapshot, self.plan = options, snapshot, plan
        self.index = options.index
        self.buffers: dict[str, ir.BufferDecl] = {}
        self.shapes: list[ir.DeclareShape] = []  # they go at the top of the entry block
        self.statements: list[ir.Stmt] = []  # of the innermost open block
        self.known_as: dict[str, str] = {}  # the author's name for each IR variable that has one
        self.location: ir.Location | None = None  # the line that is being translated
        self.call_sites: list[ir.Location] = []  # of the helpers that enclose that line
        self.picks = 0  # how many times a vector or tuple has been indexed at run time
        self.new_shared: list[str] = []  # the shared arrays declared in the innermost open loop
        # For each IR variable computed only from constants and short loops' counters: those loops.
        self.counter_loops: dict[str, frozenset[Hashable]] = {}
        self._mutable: set[str] = set()  # the IR variables that `variable` declared
        self._names = itertools.count()
        self._count = 0

    def add(self, kind: type[ir.Stmt], *fields: Any) -> None:
        """Appends the statement `kind(*fields)`, at the current location."""
        self._count += 1
        if self._count > MAX_STATEMENTS:
            raise ProgramError(
                f"the kernel passes {MAX_STATEMENTS} statements once helpers are inlined; split it"
            )
        self.statements.append(kind(*fields, location=self.location))

    @contextmanager
    def block(self) -> Iterator[list[ir.Stmt]]:
        """Collects the statements added inside the `with` in a new list, which it yields."""
        outer, self.statements, location = self.statements, [], self.location
        yield self.statements
        self.statements, self.location = outer, location

    def name(self) -> str:
        """A fresh name. Names are numbered, so renaming a Python variable causes no recompile."""
        return f"v{next(self._names)}"

    def note_name(self, value: Any, name: str) -> None:
        """Gives the author's `name` to those of the IR variables in `value` that have none yet."""
        match value:
            case Scalar(ir.Var(variable)):
                self.known_as.setdefault(variable, name)
            case Tile(element):
                self.note_name(element, name)
            case Vector(items) | (tuple() as items) if not is_constant(value):
                for position, item in enumerate(items):
                    self.note_name(item, f"{name}[{position}]")

    def let(self, value: Scalar) -> Scalar:
        """Evaluates `value` here, into an IR variable that is never assigned again."""
        name = self.name()
        self.add(ir.Let, name, value.expr)
        if loops := self._loops_behind(value.expr):
            self.counter_loops[name] = loops
        return Scalar(ir.Var(name), value.dtype, value.choice, from_u64=value.from_u64)

    def _loops_behind(self, *expressions: Any) -> frozenset[Hashable] | None:
        """The short loops whose expansion would make the expressions constant, or None."""
        if not self.plan.open_loops:
            return None
        loops: frozenset[Hashable] = frozenset()
        pending = list(expressions)
        while pending:
            match pending.pop():
                case ir.Var(name) if name in self.counter_loops:
                    loops |= self.counter_loops[name]
                case ir.Apply(_, operands):
                    pending += operands
                case ir.Cast(_, operand):
                    pending.append(operand)
                case Pick(_, items, index):
                    pending += (*items, index)
                case ir.Const():
                    pass
                case _:
                    return None
        return loops

    def expand_loops_behind(self, *selectors: ir.Expr) -> None:
        """Asks the plan to expand the loops that would make `selectors` constant, if any."""
        if loops := self._loops_behind(*selectors):
            self.plan.expand(loops)

    def keep_exact(self, result: Any, operands: Sequence[Any], *conditions: ir.Expr) -> None:
        """Asks for loops to be expanded if an operation on literals gave a typed `result`.

        With a tuple `T` of literals, `T[j]` is a `Choice`, which still has Python's unbounded
        arithmetic. `T[j + 1] - T[j]` combines two selectors, so it is an i32 or f32 and may wrap or
        round. If `j` is a short loop's counter, expanding the loop makes the result a literal.
        """
        if isinstance(result, Scalar) and not result.choice and all(map(literals, operands)):
            choices = (x.choice for x in operands if isinstance(x, Scalar))
            self.expand_loops_behind(
                *conditions, *(choice.selector for choice in choices if choice)
            )

    def variable(self, value: Scalar) -> Scalar:
        """Declares a variable that will be assigned again."""
        self._mutable.add(name := self.name())
        self.add(ir.Let, name, value.expr)
        return Scalar(ir.Var(name), value.dtype)

    def unwritten(self, dtype: DType) -> Scalar:
        """Declares a variable that has no value until it is assigned, and reads as 0 till then."""
        self._mutable.add(name := self.name())
        self.add(ir.DeclareVariable, name, dtype)
        return Scalar(ir.Var(name), dtype)

    def materialise(self, value: Any) -> Any:
        """Evaluates `value` here, so that later uses neither repeat it nor see later assignments.

        A `Scalar` holds an expression tree, which is otherwise evaluated wherever it is used.
        """
        match value:
            case Scalar(present=present) if present:
                flag = self.materialise(Scalar(present, bool_))
                return replace(self.materialise(replace(value, present=None)), present=flag.expr)
            case Scalar(ir.Var(name)):
                return self.let(value) if name in self._mutable else value
            case Scalar(ir.Const()):
                return value
            case Scalar(_, _, choice) if not choice or is_looked_up(value):
                return self.let(value)
            case Tile(element, shape):
                return Tile(self.materialise(element), shape)
            case Vector(items):
                return Vector(tuple(map(self.materialise, items)))
            case tuple() if not is_constant(value):
                return tuple(map(self.materialise, value))
            case Text(parts):
                return Text(tuple(map(self.materialise, parts)))
            case Field(number, specification):
                return Field(self.materialise(number), specification)
        return value

    def scratch(self, name: str, kind: ir.MemoryKind, element: DType, *extents: int) -> Array:
        """Declares a shared or local array, which is dynamic if it has no extents.

        If `name` is taken, a number is added to it.
        """
        count, rank = math.prod(extents) if extents else 0, len(extents) or 1
        check_rank(name, rank)
        numbered = (f"{name}#{n}" for n in itertools.count(len(self.buffers)))
        name = next(n for n in itertools.chain([name], numbered) if n not in self.buffers)
        self.buffers[name] = ir.BufferDecl(name, 0, ir.Access.READ_WRITE, kind, element, count)
        check_scratch([self.buffers[name]])  # here, so that the error quotes this line
        if kind is ir.MemoryKind.SHARED:
            self.new_shared.append(name)
        if rank > 1:
            self.shapes.append(ir.DeclareShape(name, extents, location=self.location))
        return Array(self.buffers[name], rank, extents)

    def element(self, array: Any, index: Any) -> tuple[str, tuple[ir.Expr, ...]]:
        """The `buffer` and `indices` fields of a node that accesses `array[index]`."""
        if not isinstance(array, Array):
            raise ProgramError(f"an array is needed here, not {describe(array)}")
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != array.rank:
            name, example = array.decl.name, ", ".join("ijklmnop"[: array.rank])
            fix = f"give them all in one bracket, as in {name}[{example}]"
            if array.decl.has_static_element_count and array.rank == 1:
                fix = f"it is flat, so write {name}[i * width + j]"
                fix += ", or declare it with a tuple for its shape" if array.extents else ""
            elif array.decl.has_static_element_count and len(indices) > array.rank:
                fix = f"its shape is {array.extents}"
            elif len(indices) > array.rank:
                fix = f"declare its rank as in fr.In[{array.decl.element}, {len(indices)}]"
            raise ProgramError(f"{name!r} takes {array.rank} indices, not {len(indices)}; {fix}")
        return array.decl.name, tuple(self.position(i).expr for i in indices)

    def position(self, index: Any) -> Scalar:
        """An index as an integer `Scalar`. A bool or a literal takes the kernel's index type."""
        typed = scalar(index, self.index)
        if typed.dtype is not bool_ and not is_integer(typed.dtype):
            raise ProgramError(
                f"an index must be an integer, not {typed.dtype}; cast it with fr.i32"
            )
        return cast(typed, self.index if typed.dtype is bool_ else typed.dtype)

    def load(self, array: Array, index: Any) -> Scalar:
        # Load at once, since a helper called later in the expression may store to the array.
        return self.let(Scalar(ir.Load(*self.element(array, index)), array.decl.element))


def statements_in(block: Sequence[ir.Stmt]) -> Iterator[ir.Stmt]:
    """The statements of `block` at any depth, in no particular order."""
    stack = list(block)
    while stack:
        yield (statement := stack.pop())
        match statement:
            case ir.If(_, then, otherwise):
                stack += then + otherwise
            case ir.For(body=body) | ir.Loop(body):
                stack += body


def is_pure(statement: ir.Stmt) -> bool:
    """Whether a statement is safe to run speculatively, outside the branch that guards it.

    Loads and integer powers can fault, and SIMD operations need every lane. The front end gives
    each of these a `Let` of its own, so only the root of an expression has to be examined.
    """
    match statement:
        case ir.Let(_, ir.Apply(ir.Op.POW, (_, exponent))):
            return isinstance(exponent, ir.Const) and (
                is_float(exponent.dtype) or exponent.value >= 0
            )
        case ir.Let(_, ir.Apply(op)):
            return not op.name.startswith("SIMD_")
        case ir.Let(_, value):
            return not isinstance(value, ir.Load)
    return False
