"""The local variables of one function call.

In straight-line code a variable is only a name for its latest value, of whatever kind. For the
length of a run-time branch or loop that assigns it, it becomes an IR variable of one type.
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
from ferrule._lang.constants import FALSE
from ferrule._lang.plan import Form
from ferrule._lang.scopes import Scopes
from ferrule.errors import ProgramError

_REPLACED = object()  # None, until a branch or loop gave it something other than a number


@dataclass(eq=False, repr=False)
class _Slot:
    """A variable that a run-time branch or loop assigns."""

    value: Any  # IR variables, if it is a number or a vector
    key: Hashable  # in the plan
    began_untyped: bool


@dataclass(eq=False, repr=False)
class _Block:
    """The variables that one IR block declares."""

    values: dict[str, Any] = field(default_factory=dict)
    before: Mapping[str, Any] = field(default_factory=dict)  # the open constant branch or loop
    is_template: bool = False  # that branch's test reads only globals


def _items(value: Any) -> tuple[Any, ...]:
    return value.items if isinstance(value, v.Vector) else (value,)


def _variable_type(value: Any) -> DType:
    """Arithmetic widens, so a variable that is updated must be wide enough for its result."""
    dtype = v.scalar(_items(value)[0]).dtype
    return dtype if dtype is bool_ else v.widened(dtype)


def _is_untyped(value: Any) -> bool:
    return value is None or bool(v.literals(value))


def _unwrapped(entry: Any) -> Any:
    return entry.value if isinstance(entry, _Slot) else entry


class Variables:
    def __init__(self, body: Body, scopes: Scopes, call: Hashable) -> None:
        """`call` tells this call from the function's others in the kernel."""
        self.declarations: list[ir.Stmt] = []  # to stand before the function's statements
        self._body, self._scopes, self._call = body, scopes, call
        self._blocks = [_Block()]
        self._function_wide: dict[str, _Slot] = {}
        self._annotated: dict[str, DType] = {}
        self._counters: dict[str, v.Scalar] = {}  # slots that are known to equal a loop's counter

    def visible(self) -> dict[str, Any]:
        holders = (self._function_wide, *(block.values for block in self._blocks))
        entries = {name: entry for holder in holders for name, entry in holder.items()}
        return {name: _unwrapped(x) for name, x in entries.items() if x is not _REPLACED}

    def get(self, name: str) -> Any:
        if name in self._counters:
            return self._counters[name]
        for block in reversed(self._blocks):
            if name in block.values:
                if block.values[name] is _REPLACED:
                    raise ProgramError(
                        f"{name!r} is None or, after a branch or loop, a vector, tuple or array, "
                        "and only numbers can be chosen at run time; start it as a value instead"
                    )
                return _unwrapped(block.values[name])
        if name not in self._function_wide:
            raise ProgramError(f"{name!r} is used before it is assigned; assign it earlier")
        return self._function_wide[name].value

    def annotate(self, name: str, dtype: DType | None) -> None:
        """A 64-bit `dtype` widens the integers of later assignments too, if they fit it."""
        self._annotated.pop(name, None)
        if dtype and dtype.itemsize == 8:
            self._annotated[name] = dtype

    def assign(self, name: str, value: Any, *, retypes: bool = False) -> None:
        """With `retypes`, the value keeps its own type wherever no other path can meet this one."""
        self._counters.pop(name, None)
        value, block = v.elastic(value), self._blocks[-1]
        dtype = None if retypes else self._annotated.get(name)
        if dtype and v.is_numeric(value) and all(v.fits(x, dtype) for x in _items(value)):
            value = v.elementwise(lambda item: v.converted(item, dtype), value)
        if not (retypes and block.is_template):
            value = self._as_wide(value, block.before.get(name))
        if slot := self._slot_of(name, value):
            self._update(name, slot, value)
            return
        if name in self._scopes.function_wide and not retypes:
            value = self._as_wide(value, self._function_wide.get(name))
        block.values[name] = self._body.hold(value)

    def count(self, name: str, counter: v.Scalar) -> None:
        """Assigns a loop's counter, which stays visible as such so that the loop can unroll."""
        self.assign(name, counter)
        if isinstance(variable := self.get(name), v.Scalar) and name not in self._blocks[-1].values:
            self._counters[name] = v.cast(counter, variable.dtype)

    def enter(self, statement: Any) -> None:
        """Makes IR variables of those that a run-time branch or loop is about to assign."""
        values = self._blocks[-1].values
        for name in self._scopes.assigned[statement]:
            self._counters.pop(name, None)
            if values.get(name, _REPLACED) is _REPLACED:
                continue
            key, value = self._key(name, statement), _unwrapped(values[name])
            form = self._body.plan.forms.get(key)
            if form and not form.dtype and value is None:
                values[name] = _REPLACED
            elif isinstance(values[name], _Slot) and not form:
                values[name] = _Slot(value, key, False)
            else:
                values[name] = _Slot(self._variable(value, form), key, _is_untyped(value))

    @contextmanager
    def block(self) -> Iterator[list[ir.Stmt]]:
        counters = set(self._counters)
        self._blocks.append(_Block())
        with self._body.block() as statements:
            yield statements
        self._blocks.pop()
        self._counters = {name: x for name, x in self._counters.items() if name in counters}

    @contextmanager
    def dissolved(self, untaken: Mapping[str, Any] | None) -> Iterator[None]:
        """A Python block that makes no IR block: a constant branch, or a step of an expanded loop.

        `untaken` has what the other branch would have assigned, and is None for a template's `if`.
        """
        block, visible = self._blocks[-1], self.visible() if untaken else {}
        for name, other in (untaken or {}).items():
            if (
                name in visible
                and (value := self._as_wide(visible[name], other)) is not visible[name]
            ):
                self.assign(name, value)
        outer, names = (block.before, block.is_template), set(block.values)
        block.before, block.is_template = {**(untaken or {}), **block.values}, untaken is None
        yield
        block.before, block.is_template = outer
        for name in block.values.keys() - names - self._scopes.function_wide:
            del block.values[name]

    def _key(self, name: str, statement: Any) -> Hashable:
        return self._call, tuple(self._body.plan.steps), statement, name

    def _as_wide(self, value: Any, earlier: Any) -> Any:
        """An integer keeps a variable's wider integer type, as in a run-time branch."""
        earlier, plan = _unwrapped(earlier), self._body.plan
        if not (plan.keeps_types and v.is_numeric(earlier) and v.may_widen(value)):
            return value
        if v.literals(earlier):
            return value
        dtype = _variable_type(earlier)
        result = v.elementwise(lambda item: v.kept_wide(item, dtype), value)
        if result == value:
            return value
        plan.kept_a_type = True
        return result

    def _slot_of(self, name: str, value: Any) -> _Slot | None:
        """The IR variable that an assignment must go to, because an outer block will read it."""
        for block in reversed(self._blocks[:-1]):
            if isinstance(slot := block.values.get(name), _Slot):
                return slot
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
                variable = self._variable(value, self._body.plan.forms.get(key), zeroed=True)
            self.declarations += declarations
            self._function_wide[name] = _Slot(variable, key, _is_untyped(value))
        return self._function_wide[name]

    def _variable(self, value: Any, form: Form | None, *, zeroed: bool = False) -> Any:
        """Declares IR variables like `value`, if it is a number or the plan says it will be."""
        dtype = form.dtype if form else None
        if not (v.is_numeric(value) or (dtype and value is None)):
            return value
        # A form is out of date if an earlier variable has since made this value wider.
        if not (dtype and (value is None or all(v.fits(x, dtype) for x in _items(value)))):
            dtype = _variable_type(value)
        if not zeroed:
            v.require_fit(_items(value), dtype)

        def declare(item: Any) -> v.Scalar:
            variable = self._body.variable(v.converted(0 if zeroed else item, dtype))
            if v.may_be_none(item) or (form and form.optional):
                flag = v.Scalar(FALSE if zeroed else v.presence(item), bool_)
                return replace(variable, present=self._body.variable(flag).expr)
            return variable

        return v.elementwise(declare, value)

    def _update(self, name: str, slot: _Slot, value: Any) -> None:
        if slot.value is None and value is None:
            return
        if form := self._needed(name, slot, value):
            # This attempt is void. It goes on, to learn about the other variables too.
            self._body.plan.require(slot.key, form)
            slot.value = self._variable(slot.value, form) if form.dtype else value
            return
        # Held first: the new elements of a vector may be computed from its old ones.
        several = isinstance(value, v.Vector) or v.may_be_none(value)
        items = _items(self._body.hold(value) if several else value)
        for item, target in zip(items, _items(slot.value), strict=True):
            self._body.add(ir.Assign, target.expr.name, v.converted(item, target.dtype).expr)
            if target.present:
                self._body.add(ir.Assign, target.present.name, v.presence(item))

    def _needed(self, name: str, slot: _Slot, value: Any) -> Form | None:
        """The form that the variable needs in order to take `value`, unless it has it."""
        variable, plan = slot.value, self._body.plan
        if variable is None:
            if isinstance(value, v.Scalar | int | float):
                return Form(_variable_type(value), optional=True)
            if not (plan.can_expand() or slot is self._function_wide.get(name)):
                return Form(None)
        if not isinstance(variable, v.Scalar | v.Vector):
            raise ProgramError(
                f"{name!r} is {v.describe(variable)}, which a branch or loop cannot change; "
                "use another name"
            )
        first, items = _items(variable)[0], _items(value)
        dtype: DType | None = None
        if isinstance(value, v.Vector) == isinstance(variable, v.Vector):
            if value is None:
                dtype = first.dtype
            elif v.is_numeric(value) and len(items) == len(_items(variable)):
                dtype = self._type_for(slot, first.dtype, items)
        if dtype is None:
            raise ProgramError(
                f"{name!r} holds {v.describe(variable)} and cannot take {v.describe(value)} in a "
                "branch or loop; cast the value, or give its first assignment the wider type "
                "(fr.f32(n), fr.i64(n), or a vector)"
            )
        optional = bool(first.present) or v.may_be_none(value)
        unchanged = dtype is first.dtype and optional == bool(first.present)
        return None if unchanged else Form(dtype, optional)

    def _type_for(self, slot: _Slot, dtype: DType, items: tuple[Any, ...]) -> DType | None:
        """`dtype` if it holds the items, or else a type that holds both."""
        plan = self._body.plan
        if all(v.fits(item, dtype) for item in items):
            rounds = is_float(dtype) and not is_float(v.scalar(items[0], dtype).dtype)
            if rounds and plan.can_expand():
                plan.kept_a_type = True
                return dtype if plan.keeps_types else None
            return dtype
        if any(is_float(v.scalar(item).dtype) for item in items):
            return f32 if slot.began_untyped else None
        types = (_variable_type(items[0]), i64) if dtype.itemsize < 8 else ()
        old = v.Scalar(ir.Const(dtype, 0), dtype)
        if not (dtype is bool_ or v.literals(items[0]) or items[0].dtype.itemsize == 8):
            return None  # signed with unsigned
        return next((t for t in types if all(v.fits(x, t) for x in (old, *items))), None)
