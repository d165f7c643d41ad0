"""Prints one thread as a C function that can pause, and that its next call resumes.

A pause returns to the checker, and leaves a label behind it. The function starts with a jump to the
label at which it paused, so the values that must outlive a pause are fields of `saved`. Value `v3`
has its taint, if it needs one, in `taint_v3`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import assert_never

from ferrule._compile.emit.cutting import weight
from ferrule._compile.emit.debug import UNOPTIMISED
from ferrule._compile.emit.debug.plan import Access, Plan, Subject
from ferrule._compile.emit.printer import ScalarPrinter, type_name, value_name
from ferrule._compile.emit.writer import Writer
from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType, bool_, f32, i64
from ferrule.ir import _descriptor as d

_PRELUDES = ("cpu/abi.h", "cpu/prelude.h", "cpu/memory.h", "cpu/math.h", "cpu/debug.h")
# The optimiser's time is superlinear in a function's size, and a thread is one function.
MAX_OPTIMISED = 4000  # the largest `weight` of a kernel that is optimised
_CLEAN = "0"  # the taint of a value that cannot be tainted


def emit(plan: Plan, width: int) -> str:
    """`width` is how many 32-bit lanes a native vector has. The float functions work on vectors."""
    out = Writer()
    if weight(plan.kernel.body) > MAX_OPTIMISED:
        out.line(UNOPTIMISED)
    out.line(f"#define FR_V {width}")
    out.line(f"#define FR_GANG {d.SIMD_WIDTH}")
    out.line(f"#define FR_WIDE_INDEX {int(plan.kernel.offset is i64)}")
    for family in "MASKED", "GATHER", "SERIES":
        out.line(f"#define FR_{family} FR_OUTLINE")
    out.lines += map(kernel_source, _PRELUDES)
    _Thread(plan, out).print()
    return out.text()


def _either(taints: Iterable[str]) -> str:
    distinct = [taint for taint in dict.fromkeys(taints) if taint != _CLEAN]
    return functools.reduce("fr_either({}, {})".format, distinct) if distinct else _CLEAN


def _bare_name(subject: Subject) -> str:
    return f"ok{subject.site}" if isinstance(subject, d.Check) else value_name(subject)


def _c_type(subject: Subject) -> str:
    return type_name(bool_ if isinstance(subject, d.Check) else subject.dtype)


class _Thread(ScalarPrinter):
    def __init__(self, plan: Plan, out: Writer) -> None:
        self._plan, self._kernel, self._out = plan, plan.kernel, out

    def print(self) -> None:
        plan, out = self._plan, self._out
        with out.braces("struct FrSaved", ";"):
            for subject in plan.saved:
                out.line(f"{_c_type(subject)} {_bare_name(subject)};")
                if subject in plan.tainted:
                    out.line(f"FrTaint taint_{_bare_name(subject)};")
        fits = f"sizeof(struct FrSaved) <= {plan.info.saved_words} * sizeof(FrWord)"
        out.line(f'_Static_assert({fits}, "the checker allocates this much");')
        with out.braces("FR_THREAD_ENTRY"):
            out.line("FrChecker* const checker = thread->checker;")
            out.line("struct FrSaved* const saved = thread->saved;")
            out.line("const u32 paused_at = thread->paused_at;")
            out.line("thread->paused_at = 0;")
            with out.braces("switch (paused_at)"):
                for site in plan.pauses.values():
                    out.line(f"case {site}: goto resume_{site};")
            self._block(self._kernel.prologue + self._kernel.body)

    # The dialect of `ScalarPrinter`

    def cast(self, dtype: DType, text: str) -> str:
        return f"({type_name(dtype)})({text})"

    def word(self, position: int) -> str:
        return f"checker->block[{position}]"

    def thread_id(self, op: str, axis: int) -> str:
        if op == "lane_id":
            return f"thread->number % {d.SIMD_WIDTH}"
        if op.startswith("group_"):
            return f"checker->group.{op.removeprefix('group_')}[{axis}]"
        local = f"thread->local_id[{axis}]"
        if op == "local_id":
            return local
        return f"(u64)checker->group.id[{axis}] * checker->group.size[{axis}] + {local}"

    def operand(self, x: d.Operand) -> str:
        return self._name(x) if isinstance(x, d.Value) else super().operand(x)

    # Values and their taints

    def _name(self, subject: Subject, prefix: str = "") -> str:
        return ("saved->" if subject in self._plan.saved else "") + prefix + _bare_name(subject)

    def _taint_name(self, subject: Subject) -> str:
        return self._name(subject, "taint_")

    def _define(self, subject: Subject, text: str, taint: str = _CLEAN) -> None:
        name, is_saved = self._name(subject), subject in self._plan.saved
        self._out.line(f"{'' if is_saved else _c_type(subject) + ' '}{name} = {text};")
        if subject in self._plan.tainted:
            self._out.line(
                f"{'' if is_saved else 'FrTaint '}{self._taint_name(subject)} = {taint};"
            )

    def _taint(self, step: d.Step, x: d.Operand) -> str:
        """The taint of an operand as `step` reads it."""
        if not isinstance(x, d.Value) or x not in self._plan.tainted:
            return _CLEAN
        held, site = self._taint_name(x), self._plan.variable_reads.get((step, x))
        return f"fr_read_variable(thread, {site}, {held})" if site else held

    def _result_taint(self, step: d.Compute) -> str:
        """An operand that cannot affect the result does not taint it."""
        taints, values = [self._taint(step, x) for x in step.operands], step.operands
        if step.op == "select" and taints[1] != taints[2]:
            return _either([taints[0], f"({self.operand(values[0])} ? {taints[1]} : {taints[2]})"])
        if step.op in ("and", "or") and step.result.dtype is bool_:
            negation = "!" if step.op == "and" else ""
            decides = (
                f"({negation}{self.operand(x)} & !{taint})"
                for x, taint in zip(values, taints, strict=True)
            )
            return f"{' | '.join(decides)} ? 0 : {_either(taints)}"
        return _either(taints)

    # Statements

    def _block(self, block: d.Block) -> None:
        for step in block:
            if site := self._plan.uses.get(step):
                taint = _either(self._taint(step, x) for x in self._plan.used_by(step))
                self._out.line(f"fr_use(thread, {site}, {taint});")
            self._step(step)

    def _step(self, step: d.Step) -> None:
        out = self._out
        match step:
            case d.Compute() if step in self._plan.pauses:
                self._simd(step)
            case d.Compute(result):
                self._define(result, self.expression(step), self._result_taint(step))
            case d.Declare(variable, value, unwritten):
                taint = "FR_UNWRITTEN" if unwritten else self._taint(step, value)
                self._define(variable, self.operand(value), taint)
            case d.Set(variable, value):
                out.line(f"{self._name(variable)} = {self.operand(value)};")
                if variable in self._plan.tainted:
                    out.line(f"{self._taint_name(variable)} = {self._taint(step, value)};")
            case d.Check(site, index, limit):
                if self._plan.keeps(step):
                    bounds = f"{self.operand(index)}, {self.operand(limit)}"
                    self._define(step, f"fr_check(thread, {site}, {bounds})")
            case d.Read() | d.Write() | d.Atomic():
                self._access(step)
            case d.Prefetch():
                pass
            case d.Print():
                self._print(step)
            case d.Branch(condition, then, otherwise):
                with out.braces(f"if ({self.operand(condition)})"):
                    self._block(then)
                if otherwise:
                    with out.braces("else"):
                        self._block(otherwise)
            case d.Repeat(counter, count, body):
                self._define(counter, "0")
                i = self._name(counter)
                with out.braces(f"for (; {i} < {self.operand(count)}; ++{i})"):
                    self._block(body)
            case d.Forever(body, ends_on_fault):
                with out.braces("while (!thread->faulted)" if ends_on_fault else "while (true)"):
                    if step in self._plan.pauses:
                        out.line(f"FR_YIELD({self._plan.pauses[step]});")
                    self._block(body)
            case d.Jump(keyword):
                out.line(f"{keyword};")
            case d.Sync():
                out.line(f"FR_PAUSE({self._plan.pauses[step]});")
            case d.TileStep():
                raise AssertionError("the plan has expanded every tile")
            case _:
                assert_never(step)

    def _print(self, step: d.Print) -> None:
        words = [
            f"fr_float_as_word({self.operand(x)})" if x.dtype is f32 else self.operand(x)
            for x in step.values
        ]
        values = f"(const FrWord[]){{{', '.join(words)}}}" if words else "0"
        record = f"{step.format}, {len(words)}, {values}"
        self._out.line(f"fr_print(checker->report, checker->block, {record});")

    def _simd(self, step: d.Compute) -> None:
        (value, *lane), out = step.operands, self._out
        operand = f"thread->operand.as_{value.dtype.name}"
        out.line(f"{operand} = {self.operand(value)};")
        out.line(f"thread->operand_taint = {self._taint(step, value)};")
        if lane:
            out.line(f"thread->source_lane = {self.operand(*lane)};")
        out.line(f"FR_PAUSE({self._plan.pauses[step]});")
        taints = ["thread->operand_taint", *(self._taint(step, x) for x in lane)]
        self._define(step.result, operand, _either(taints))

    def _access(self, step: Access) -> None:
        place, site, out = step.place, self._plan.accesses[step], self._out
        if isinstance(step, d.Write) and place.array.space is d.Space.LOCAL:
            for j, value in enumerate(step.values):
                out.line(f"checker->taints[{j}] = {self._taint(step, value)};")
        in_bounds = " & ".join(map(self._name, place.checks)) or "true"
        where = f"{site}, {in_bounds}, {self.operand(place.index)}, {self._element(place)}"
        pointer = f"p{site}"
        out.line(f"{place.array.storage.name}* {pointer} = checker->access(thread, {where});")
        match step:
            case d.Read(results):
                for j, result in enumerate(results):
                    self._define(result, f"{pointer}[{j}]", f"checker->taints[{j}]")
            case d.Write(_, values):
                for j, value in enumerate(values):
                    out.line(f"{pointer}[{j}] = {self.operand(value)};")
            case d.Atomic(result, op, _, operands):
                arguments = ", ".join(map(self.operand, operands))
                self._define(result, f"fr_atomic_{op.name.lower()}({pointer}, {arguments})")
            case _:
                assert_never(step)

    def _element(self, place: d.Place) -> str:
        """The element's number in C order. In a strided view, that is not its offset."""
        array = place.array
        if array.space is not d.Space.GLOBAL or not self._kernel.parameters[array.id].strides:
            return self.operand(place.index)
        number, *inner = map(self.operand, place.subscripts)
        for axis, subscript in enumerate(inner, 1):
            number = f"({number} * {self.word(array.word + 2 + axis)} + {subscript})"
        return number
