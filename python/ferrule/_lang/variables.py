"""The local variables of a kernel, or of one call to a helper.

In straight-line code a Python variable is only a name for its latest value, which may be of any
kind and may change type. That cannot work where run-time paths meet. So before a run-time branch or
loop, each variable that it assigns is copied to a mutable IR variable of one fixed type, and the
assignments inside become `ir.Assign`.

If an assignment does not fit that type, the type that would fit is recorded in the `Plan`, and the
kernel is translated again.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, bool_, f32, i64, is_float
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule._lang.plan import Requirement
from ferrule._lang.scopes import Scopes
from ferrule.errors import ProgramError
from ferrule.ir._tiles.shapes import broadcast

# The entry of a variable that was None before a run-time branch or loop, and is assigned a vector,
# tile, tuple or array inside it. The IR cannot hold both, so reading it is an error.
_UNREADABLE = object()


@dataclass(eq=False, repr=False)
class _Mutable:
    """The entry of a variable that a run-time branch or loop assigns."""

    value: Any  # a `Scalar`, `Vector` or `Tile` of IR variables; any other value stays as it was
    key: Hashable  # in `Plan.requirements`
    began_untyped: bool  # whether it began as a literal or None, and so may become a float


@dataclass(eq=False, repr=False)
class _Block:
    """The Python variables of one IR block."""

    values: dict[str, Any] = field(default_factory=dict)  # a value, `_Mutable` or `_UNREADABLE`
    # Inside `inlined_block`: the values whose wider integer types the assignments must keep.
    before: Mapping[str, Any] = field(default_factory=dict)
    is_template: bool = False  # whether that inlined block is the side of a template's `if`


def _items(value: Any) -> tuple[Any, ...]:
    return value.items if isinstance(value, v.Vector) else (v.element_of(value),)


def _variable_type(value: Any) -> DType:
    """The type of an IR variable for `value`: 32 bits or more, as any arithmetic on it gives.

    A tile keeps a narrow type for as long as it can, since that type decides what `dot` does.
    """
    dtype = v.scalar(_items(value)[0]).dtype
    return dtype if dtype is bool_ or isinstance(value, v.Tile) else v.widened(dtype)


def _is_untyped(value: Any) -> bool:
    return value is None or bool(v.literals(value))


def _unwrapped(entry: Any) -> Any:
    return entry.value if isinstance(entry, _Mutable) else entry


class Variables:
    def __init__(self, body: Body, scopes: Scopes, call: Hashable) -> None:
        """`call` identifies this call of the function within the kernel."""
        self.declarations: list[ir.Stmt] = []  # of `_function_wide`; they go before the body
        self._body, self._scopes, self._call = body, scopes, call
        self._blocks = [_Block()]  # the open ones, outermost first
        # The variables that are first assigned inside a branch or loop, and are read outside it.
        self._function_wide: dict[str, _Mutable] = {}
        self._annotated: dict[str, DType] = {}  # the variables annotated with a 64-bit type
        self._counters: dict[str, v.Scalar] = {}  # see `assign_counter`

    def visible(self) -> dict[str, Any]:
        """The value of each variable that can be read here."""
        holders = (self._function_wide, *(block.values for block in self._blocks))
        entries = {name: entry for holder in holders for name, entry in holder.items()}
        return {name: _unwrapped(x) for name, x in entries.items() if x is not _UNREADABLE}

    def get(self, name: str) -> Any:
        if name in self._counters:
            return self._counters[name]
        for block in reversed(self._blocks):
            if name in block.values:
                if block.values[name] is _UNREADABLE:
                    raise ProgramError(
                        f"{name!r} is None or, after a branch or loop, a vector, tile, tuple or "
                        "array, and only numbers can be chosen at run time; start it as a value "
                        "instead"
                    )
                return _unwrapped(block.values[name])
        if name not in self._function_wide:
            raise ProgramError(f"{name!r} is used before it is assigned; assign it earlier")
        return self._function_wide[name].value

    def annotate(self, name: str, dtype: DType | None) -> None:
        """Notes an annotation. A 64-bit type also converts later assignments that fit it."""
        self._annotated.pop(name, None)
        if dtype and dtype.itemsize == 8:
            self._annotated[name] = dtype

    def assign(self, name: str, value: Any, *, retypes: bool = False) -> None:
        """Translates `name = value`.

        An integer is widened to the variable's annotation, or to the type that a run-time branch
        in place of a folded one would give. `retypes` marks an explicit conversion, as in
        `h = fr.u32(h)`, which keeps its type unless another path could meet this one.
        """
        self._counters.pop(name, None)
        value, block = v.elastic(value), self._blocks[-1]
        dtype = None if retypes else self._annotated.get(name)
        if dtype and v.is_numeric(value) and all(v.fits(x, dtype) for x in _items(value)):
            value = v.elementwise(lambda item: v.converted(item, dtype), value)
        if not (retypes and block.is_template):
            value = self._as_wide(value, block.before.get(name))
        if mutable := self._mutable_for(name, value):
            self._update(name, mutable, value)
            return
        if name in self._scopes.function_wide and not retypes:
            value = self._as_wide(value, self._function_wide.get(name))
        block.values[name] = self._body.materialise(value)
        self._body.note_name(block.values[name], name)

    def assign_counter(self, name: str, counter: v.Scalar) -> None:
        """Assigns a loop's counter to the loop's variable.

        If the variable outlives the loop, it is a mutable IR variable, through which unrolling
        cannot follow an index. So until it is next assigned, `get` returns the counter itself.
        """
        self._body.note_name(counter, name)
        self.assign(name, counter)
        if isinstance(variable := self.get(name), v.Scalar) and name not in self._blocks[-1].values:
            self._counters[name] = v.cast(counter, variable.dtype)

    def make_mutable(self, statement: Any) -> None:
        """Call before a run-time branch or loop: makes the variables that it assigns mutable."""
        values = self._blocks[-1].values
        for name in self._scopes.assigned[statement]:
            self._counters.pop(name, None)
            if values.get(name, _UNREADABLE) is _UNREADABLE:
                continue
            key, value = self._key(name, statement), _unwrapped(values[name])
            needed = self._body.plan.requirements.get(key)
            if needed and not needed.dtype and value is None:
                values[name] = _UNREADABLE
            elif isinstance(values[name], _Mutable) and not needed:
                values[name] = _Mutable(value, key, False)
            else:
                values[name] = _Mutable(self._declare(name, value, needed), key, _is_untyped(value))

    @contextmanager
    def block(self) -> Iterator[list[ir.Stmt]]:
        """Opens the IR block of a run-time branch or loop, and yields its list of statements."""
        counters = set(self._counters)
        self._blocks.append(_Block())
        with self._body.block() as statements:
            yield statements
        self._blocks.pop()
        self._counters = {name: x for name, x in self._counters.items() if name in counters}

    @contextmanager
    def inlined_block(self, skipped: Mapping[str, Any] | None) -> Iterator[None]:
        """A Python block with no IR block: a folded `if`, or an iteration of an expanded loop.

        Inside it, a variable keeps its wider integer type as it would at run time. `skipped` has
        the values that the other side of the `if` would have assigned, whose types count too. It
        is None for a template's `if`.
        """
        block = self._blocks[-1]
        if skipped:
            self._widen_to(skipped)
        outer, names = (block.before, block.is_template), set(block.values)
        block.before, block.is_template = {**(skipped or {}), **block.values}, skipped is None
        yield
        block.before, block.is_template = outer
        for name in block.values.keys() - names - self._scopes.function_wide:
            del block.values[name]

    def _widen_to(self, others: Mapping[str, Any]) -> None:
        """Widens each visible variable to the integer type of its value in `others`."""
        visible = self.visible()
        for name, other in others.items():
            if name in visible:
                widened = self._as_wide(visible[name], other)
                if widened is not visible[name]:
                    self.assign(name, widened)

    def _key(self, name: str, statement: Any) -> Hashable:
        """Identifies a variable at one branch or loop, in one copy of any expanded loops."""
        return self._call, tuple(self._body.plan.counters), statement, name

    def _as_wide(self, value: Any, earlier: Any) -> Any:
        """Widens an integer to the type of `earlier`, as assigning to a mutable variable would."""
        earlier, plan = _unwrapped(earlier), self._body.plan
        if not (plan.runtime_typing and v.is_numeric(earlier) and v.may_widen(value)):
            return value
        if v.literals(earlier):
            return value
        dtype = _variable_type(earlier)
        result = v.elementwise(lambda item: v.kept_wide(item, dtype), value)
        if result == value:
            return value
        plan.used_runtime_typing = True
        return result

    def _mutable_for(self, name: str, value: Any) -> _Mutable | None:
        """The mutable variable that an assignment must update, if an outer block can read it.

        A function-wide variable is declared here, at its first assignment.
        """
        for block in reversed(self._blocks[:-1]):
            if isinstance(mutable := block.values.get(name), _Mutable):
                return mutable
            if name in block.values:
                return None
        if len(self._blocks) == 1 or name not in self._scopes.function_wide:
            return None
        if name not in self._function_wide:
            if not (v.is_numeric(value) or value is None):
                raise ProgramError(
                    f"{name!r} is read after this block, and only numbers can be chosen at run "
                    f"time, not {v.describe(value)}; use it inside the block"
                )
            key = self._key(name, None)
            with self._body.block() as declarations:
                needed = self._body.plan.requirements.get(key)
                variable = self._declare(name, value, needed, unwritten=True)
            self.declarations += declarations
            self._function_wide[name] = _Mutable(variable, key, _is_untyped(value))
        return self._function_wide[name]

    def _declare(
        self, name: str, value: Any, needed: Requirement | None, *, unwritten: bool = False
    ) -> Any:
        """Declares mutable IR variables for `value`, with `value` in them unless `unwritten`.

        A value that is not a number or a vector is returned as it is, except for a None that the
        plan says will become a number.
        """
        body, dtype = self._body, needed.dtype if needed else None
        if not (v.is_numeric(value) or (dtype and value is None)):
            return value
        # The planned type may be too narrow, if `value` comes from a variable that has widened.
        if not (dtype and (value is None or all(v.fits(x, dtype) for x in _items(value)))):
            dtype = _variable_type(value)
        if not unwritten:
            v.require_fit(_items(value), dtype)
        if shape := broadcast([v.shape_of(value), needed.shape if needed else None]):
            initial = v.filled(v.converted(0 if unwritten else v.element_of(value), dtype), shape)
            tile = v.Tile(body.variable(initial.element), shape)
            body.note_name(tile, name)
            return tile

        def variable(initial: v.Scalar) -> v.Scalar:
            return body.unwritten(initial.dtype) if unwritten else body.variable(initial)

        def declare(item: Any) -> v.Scalar:
            number = variable(v.converted(0 if unwritten else item, dtype))
            if v.may_be_none(item) or (needed and needed.optional):
                flag = variable(v.Scalar(v.presence(item), bool_))
                body.note_name(flag, name)
                return replace(number, present=flag.expr)
            return number

        declared = v.elementwise(declare, value)
        body.note_name(declared, name)
        return declared

    def _update(self, name: str, mutable: _Mutable, value: Any) -> None:
        """Assigns to a mutable variable, or tells the plan that it needs another type."""
        if mutable.value is None and value is None:
            return
        if needed := self._requirement(name, mutable, value):
            # This attempt will be discarded. It goes on, to find the other variables' types too.
            self._body.plan.require(mutable.key, needed)
            mutable.value = self._declare(name, mutable.value, needed) if needed.dtype else value
            return
        if isinstance(mutable.value, v.Tile):
            value = v.filled(value, mutable.value.shape)
        # Compute every part before assigning any: a vector's new elements may use its old ones.
        several = isinstance(value, v.Vector) or v.may_be_none(value)
        items = _items(self._body.materialise(value) if several else value)
        for item, target in zip(items, _items(mutable.value), strict=True):
            self._body.add(ir.Assign, target.expr.name, v.converted(item, target.dtype).expr)
            if target.present:
                self._body.add(ir.Assign, target.present.name, v.presence(item))

    def _requirement(self, name: str, mutable: _Mutable, value: Any) -> Requirement | None:
        """What the variable must become in order to take `value`; None if it can as it is."""
        variable, plan = mutable.value, self._body.plan
        if variable is None:
            if isinstance(value, v.Scalar | int | float):
                return Requirement(_variable_type(value), optional=True)
            # In a short loop, raise instead: the retry expands the loop, and then any value works.
            if not (plan.can_expand() or mutable is self._function_wide.get(name)):
                return Requirement(None)
        if not isinstance(variable, v.Scalar | v.Vector | v.Tile):
            raise ProgramError(
                f"{name!r} is {v.describe(variable)}, which a branch or loop cannot change; "
                "use another name"
            )
        first, items = _items(variable)[0], _items(value)
        dtype: DType | None = None
        shape = v.shape_of(variable, value)
        if shape:
            v.require_elements(variable, value)
        if isinstance(value, v.Vector) == isinstance(variable, v.Vector):
            if value is None:
                dtype = first.dtype
            elif v.is_numeric(value) and len(items) == len(_items(variable)):
                dtype = self._type_for(mutable, first.dtype, items)
                if dtype is None and shape:
                    dtype = self._type_for(mutable, v.widened(first.dtype), items)
        if dtype is None:
            wider = (
                "fr.tile(shape, 0.0), or a cast" if shape else "fr.f32(n), fr.i64(n), or a vector"
            )
            raise ProgramError(
                f"{name!r} holds {v.describe(variable)} and cannot take {v.describe(value)} in a "
                "branch or loop; cast the value, or give its first assignment the wider type "
                f"({wider})"
            )
        optional = bool(first.present) or v.may_be_none(value)
        unchanged = dtype is first.dtype and optional == bool(first.present)
        if unchanged and shape == v.shape_of(variable):
            return None
        return Requirement(dtype, optional, shape)

    def _type_for(self, mutable: _Mutable, dtype: DType, items: tuple[Any, ...]) -> DType | None:
        """A type that holds both a `dtype` and the items: `dtype` itself if it can. Or None."""
        plan = self._body.plan
        if all(v.fits(item, dtype) for item in items):
            makes_float = is_float(dtype) and not is_float(v.scalar(items[0], dtype).dtype)
            if makes_float and plan.can_expand():
                # Later code may need the integer, say as an index. If it fails, the last attempt
                # gets None here, which expands the loop, and the variable then changes type.
                plan.used_runtime_typing = True
                return dtype if plan.runtime_typing else None
            return dtype
        if any(is_float(v.scalar(item).dtype) for item in items):
            return f32 if mutable.began_untyped else None
        wider = (_variable_type(items[0]), i64) if dtype.itemsize < 8 else ()
        if not (dtype is bool_ or v.literals(items[0]) or items[0].dtype.itemsize == 8):
            return None  # signed mixed with unsigned needs a cast
        old = v.Scalar(ir.Const(dtype, 0), dtype)
        return next((t for t in wider if all(v.fits(x, t) for x in (old, *items))), None)
