"""Prints a descriptor as C-family source.

`ScalarPrinter` prints scalar expressions, which every dialect shares. `ThreadPrinter` adds the
statements of one GPU thread. Each dialect's prelude (kernels/BACKEND) defines the `fr_` functions,
and the types `i8` to `u64`, `f32` and `bool`.
"""

from __future__ import annotations

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import assert_never

from ferrule._compile.emit.hoisting import Hoisted, hoist
from ferrule._compile.emit.writer import Writer
from ferrule._dtypes import DType, bool_, f32, i32, integer_range, is_signed, u32, u64
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import unsigned
from ferrule.ir._nodes import Const

ENTRY = d.ENTRY

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
THREAD_IDS = ("global_id", "local_id", "group_id", "group_count", "group_size")
_WRAPPING = ("add", "sub", "mul", "shl", "neg")
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_MAX_NAME = 24  # characters of an author's name in an identifier


def type_name(dtype: DType) -> str:
    return "bool" if dtype is bool_ else dtype.name


@functools.lru_cache(maxsize=1024)
def _suffix(name: str) -> str:
    """What an identifier shows of the author's name, which may be any text: "v[2]" gives "_v_2".

    The number before the suffix makes the identifier unique. C++ reserves any identifier with a
    double underscore, so the suffix has none, and does not end in an underscore.
    """
    words = re.findall(r"[A-Za-z0-9]+", name)
    return "".join(f"_{word}" for word in words)[: 1 + _MAX_NAME].rstrip("_")


def value_name(value: d.Value) -> str:
    return f"v{value.id}{_suffix(value.name)}"


def array_name(array: d.Array) -> str:
    return f"a{array.id}{_suffix(array.name)}"


def has_assertions(kernel: d.KernelDescriptor) -> bool:
    """Only such a kernel reports the thread of a fault, so no other pays for knowing it."""
    return any(site.kind is d.SiteKind.ASSERTION for site in kernel.sites)


class ScalarPrinter(ABC):
    """Scalar expressions. An operation that is not a C operator prints as a call to `fr_<op>`."""

    def cast(self, dtype: DType, text: str) -> str:
        return f"{type_name(dtype)}({text})"

    @abstractmethod
    def word(self, position: int) -> str:
        """The u64 at `position` in the argument block."""

    @abstractmethod
    def thread_id(self, op: str, axis: int) -> str:
        """An expression of any unsigned type for `op`: one of `THREAD_IDS`, or "lane_id"."""

    def operand(self, x: d.Operand) -> str:
        if isinstance(x, d.Value):
            return value_name(x)
        if x.dtype is bool_:
            return "true" if x.bits else "false"
        value = x.value
        if x.dtype is f32:
            # Nine digits round-trip any normal f32. -0, subnormals, infinities and NaN go as bits.
            plain = math.isfinite(value) and (x.bits == 0 or abs(value) >= 2.0**-126)
            return f"{value:.8e}f" if plain else f"fr_from_bits({x.bits:#x}u)"
        if x.dtype is i32 and value != integer_range(i32).start:
            return str(value)
        if x.dtype is u32:
            return f"{value}u"
        return self.cast(x.dtype, f"{x.bits}ul")

    def expression(self, step: d.Compute) -> str:
        op, dtype = step.op, step.result.dtype
        args = [self.operand(x) for x in step.operands]
        if op == "word" or op == "lane_id" or op in THREAD_IDS:
            at = next((x.bits for x in step.operands if isinstance(x, Const)), 0)
            if op != "word":
                return self.cast(dtype, self.thread_id(op, at))
            if dtype is f32:
                return f"fr_from_bits({self.cast(u32, self.word(at))})"
            return self.cast(dtype, self.word(at))
        if op in _WRAPPING and is_signed(dtype):  # signed overflow is undefined in C
            args = [self.cast(unsigned(dtype), arg) for arg in args]
            return self.cast(dtype, f"-{args[0]}" if op == "neg" else f" {INFIX[op]} ".join(args))
        if dtype is bool_ and op in _LOGICAL:
            return f" {_LOGICAL[op]} ".join(args)
        if op in INFIX:
            return f" {INFIX[op]} ".join(args)
        match op:
            case "copy":
                return args[0]
            case "neg":
                return f"-({args[0]})"
            case "not":
                return f"!{args[0]}" if dtype is bool_ else f"~{args[0]}"
            case "select":
                return "{} ? {} : {}".format(*args)
            case "convert":
                return self.cast(dtype, args[0])
            case "bitcast" if dtype is f32:
                return f"fr_from_bits({self.cast(u32, args[0])})"
            case "bitcast":
                return self.cast(dtype, f"fr_to_bits({args[0]})")
        return f"fr_{op}({', '.join(args)})"


class ThreadPrinter(ScalarPrinter):
    """The body of a GPU kernel: scalar code for one thread, with a statement for each step.

    A dialect prints the signature and declares each array under `array_name`, then calls `body`.
    Its prelude supplies, besides the arithmetic:

        FrFault<T>                     {u32 site; T index, limit}, zeroed
        fr_check(fault, site, i, n)    returns i < n, and records the thread's first fault
        fr_stays_below(a, b, count, n) whether a + k * (b - a) < n for each k below count
        fr_load<N>(p, ok)              N elements in `.at[]`, or zeros if !ok; p may be unaligned
        fr_store(p, FrVector<T, N>)
        fr_print(launch, format, n)    where a print's n values go in the log, or null if it is full
        fr_atomic_add, _min, _max, _cas(p, ...), fr_prefetch(p), fr_barrier(), fr_simd_any(b)
    """

    launch: str  # what the prelude's functions take to find the fault record and the print log

    def __init__(self, kernel: d.KernelDescriptor) -> None:
        self.kernel = kernel
        self.reports_thread = has_assertions(kernel)
        self.out = Writer()
        self._proven: set[d.Check] = set()  # the checks that the loop being printed leaves out

    @abstractmethod
    def leave(self) -> None:
        """Prints a thread's last statement, which reports `fault` if the kernel has checks."""

    @abstractmethod
    def any_in_group(self, condition: str) -> str:
        """The OR of `condition` over the workgroup. Every thread must evaluate the result."""

    def body(self) -> None:
        if self.kernel.sites:
            checks = (step for step in d.walk(self.kernel.body) if isinstance(step, d.Check))
            wide = any(check.index.dtype is u64 for check in checks)
            self.out.line(f"FrFault<{'u64' if wide else 'u32'}> fault = {{}};")
        self._outermost((*self.kernel.prologue, *self.kernel.body))
        self.leave()

    def _outermost(self, block: d.Block) -> None:
        self._block(block)

    def _block(self, block: d.Block) -> None:
        # This recurses into blocks that nest up to 200 deep. To stay within Python's recursion
        # limit, dialects override the two hooks below, which add no call to the recursion.
        for step in self._inline_steps(block):
            self._step(step)

    def _inline_steps(self, block: d.Block) -> Iterable[d.Step]:
        """The steps of `block` that are printed in place, and not in a function of their own."""
        return block

    def _before_loop(self, loop: d.Repeat) -> None:
        """Prints any pragma that the loop needs."""

    def _endless_loop(self, stop: str | None) -> str:
        """The head of a loop that only a jump ends, or the condition `stop`."""
        return f"while (!{stop})" if stop else "while (true)"

    def _access_suffix(self, array: d.Array) -> str:
        """If not empty, every access to `array` calls `fr_load` or `fr_store` with this suffix."""
        return ""

    def _tile_step(self, step: d.TileStep) -> None:
        """Only a dialect whose toolchain has `tile_methods` meets such a step."""
        raise NotImplementedError

    def _name(self, subject: d.Value | d.Check) -> str:
        return f"ok{subject.site}" if isinstance(subject, d.Check) else self.operand(subject)

    def _declaration(self, subject: d.Value | d.Check) -> str:
        dtype = bool_ if isinstance(subject, d.Check) else subject.dtype
        return f"{type_name(dtype)} {self._name(subject)}"

    def _define(self, subject: d.Value | d.Check, text: str) -> None:
        qualifier = "" if isinstance(subject, d.Value) and subject.mutable else "const "
        self.out.line(f"{qualifier}{self._declaration(subject)} = {text};")

    def _step(self, step: d.Step) -> None:
        match step:
            case d.Compute(result):
                self._define(result, self.expression(step))
            case d.Declare(variable, value):
                self._define(variable, self.operand(value))
            case d.Set(variable, value):
                self.out.line(f"{self.operand(variable)} = {self.operand(value)};")
            case d.Check() if step in self._proven:
                self._define(step, "true")
            case d.Check(site, index, limit):
                bounds = f"{self.operand(index)}, {self.operand(limit)}"
                self._define(step, f"fr_check(fault, {site}u, {bounds})")
            case d.Read() | d.Write() | d.Atomic() | d.Prefetch():
                self._access(step)
            case d.Print():
                self._print(step)
            case d.Branch(condition, then, otherwise):
                with self.out.braces(f"if ({self.operand(condition)})"):
                    self._block(then)
                if otherwise:
                    with self.out.braces("else"):
                        self._block(otherwise)
            case d.Repeat():
                self._repeat(step)
            case d.Forever(body, ends_on_fault):
                faulted = self._faulted(step) if ends_on_fault and self.kernel.sites else None
                with self.out.braces(self._endless_loop(faulted)):
                    self._block(body)
            case d.Jump(keyword):
                if keyword == "return":
                    self.leave()
                self.out.line(f"{keyword};")
            case d.Sync():
                self.out.line("fr_barrier();")
            case d.TileStep():
                self._tile_step(step)
            case _:
                assert_never(step)

    def _print(self, step: d.Print) -> None:
        claim = f"fr_print({self.launch}, {step.format}u, {len(step.values)}u)"
        if not step.values:
            return self.out.line(f"{claim};")
        with self.out.braces(f"if (const auto record = {claim})"):
            for position, value in enumerate(step.values):
                text = self.operand(value)
                bits = f"fr_to_bits({text})" if value.dtype is f32 else text
                self.out.line(f"record[{position}] = {self.cast(u64, bits)};")

    def _repeat(self, loop: d.Repeat) -> None:
        """Prints an innermost loop twice: without its hoisted checks, and with every check."""
        innermost = not any(isinstance(s, d.Repeat | d.Forever) for s in d.walk(loop.body))
        if not (innermost and (hoisted := hoist(loop.body, [loop.counter])).checks):
            return self._for_loop(loop)
        with self.out.braces(f"if ({self._prove(loop, hoisted)})"):
            self._proven = set(hoisted.checks)
            self._for_loop(loop)
            self._proven = set()
        with self.out.braces("else"):
            self._for_loop(loop)

    def _for_loop(self, loop: d.Repeat) -> None:
        i, n = self.operand(loop.counter), self.operand(loop.count)
        self._before_loop(loop)
        with self.out.braces(f"for ({self._declaration(loop.counter)} = 0; {i} < {n}; ++{i})"):
            self._block(loop.body)

    def _prove(self, loop: d.Repeat, hoisted: Hoisted) -> str:
        """Returns a condition under which the hoisted checks pass in every iteration.

        Prints the indices of the first two iterations, which give each index's start and stride.
        """
        flag = f"proven{loop.counter.id}"
        self.out.line(f"bool {flag} = true;")
        with self.out.braces():
            for check in hoisted.checks:
                self.out.line(f"{type_name(check.index.dtype)} second{check.site};")
            with self.out.braces():
                self._iteration(loop, hoisted, "1")
                for check in hoisted.checks:
                    self.out.line(f"second{check.site} = {self.operand(check.index)};")
            self._iteration(loop, hoisted, "0")
            for check in hoisted.checks:
                first, count, limit = map(self.operand, (check.index, loop.count, check.limit))
                test = f"fr_stays_below({first}, second{check.site}, {count}, {limit})"
                self.out.line(f"{flag} = {flag} && {test};")
        steps = (step for step in d.walk(loop.body) if isinstance(step, d.Compute))
        # A SIMD operation needs the whole SIMD group in the same copy of the loop.
        in_lockstep = any(step.op.startswith("simd_") for step in steps)
        return f"!fr_simd_any(!{flag})" if in_lockstep else flag

    def _iteration(self, loop: d.Repeat, hoisted: Hoisted, number: str) -> None:
        self._define(loop.counter, number)
        for step in hoisted.steps:
            self._step(step)

    def _faulted(self, loop: d.Forever) -> str:
        """The condition that ends a loop after a fault.

        Barriers and SIMD operations rely on a uniform loop staying uniform, so one thread's fault
        ends such a loop for the whole workgroup or SIMD group.
        """
        uniformity, mine = self.kernel.loop_uniformities[loop], "fault.site != 0u"
        if uniformity is d.Uniformity.GROUP and self.kernel.has_barriers:
            return self.any_in_group(mine)
        if uniformity.is_uniform and self.kernel.has_simd:
            return f"fr_simd_any({mine})"
        return f"({mine})"

    def _access(self, step: d.Read | d.Write | d.Atomic | d.Prefetch) -> None:
        place = step.place
        name, storage = array_name(place.array), place.array.storage
        index = self.operand(place.index)
        ok = " && ".join(map(self._name, place.checks))
        guard, suffix = f"if ({ok}) " if ok else "", self._access_suffix(place.array)

        def or_zero(result: d.Value, text: str) -> None:
            zero = self.operand(Const(result.dtype, 0))
            self._define(result, f"{ok} ? {text} : {zero}" if ok else text)

        match step:
            case d.Read((result,)) if not suffix:
                or_zero(result, self.cast(result.dtype, f"{name}[{index}]"))
            case d.Read(results):
                vector = f"w{results[0].id}"
                if ok and place.array.count:
                    # Even forming a pointer beyond a fixed-size array is undefined behaviour.
                    index = f"({ok} ? {index} : 0)"
                load = f"fr_load{suffix}<{len(results)}>({name} + {index}, {ok or 'true'})"
                self.out.line(f"const FrVector<{storage.name}, {len(results)}> {vector} = {load};")
                for j, result in enumerate(results):
                    self._define(result, self.cast(result.dtype, f"{vector}.at[{j}]"))
            case d.Write(_, (value,)) if not suffix:
                self.out.line(
                    f"{guard}{name}[{index}] = {self.cast(storage, self.operand(value))};"
                )
            case d.Write(_, values):
                items = ", ".join(self.cast(storage, self.operand(value)) for value in values)
                vector = f"FrVector<{storage.name}, {len(values)}>{{{{{items}}}}}"
                self.out.line(f"{guard}fr_store{suffix}({name} + {index}, {vector});")
            case d.Atomic(result, op, _, operands):
                args = ", ".join(map(self.operand, operands))
                or_zero(result, f"fr_atomic_{op.name.lower()}({name} + {index}, {args})")
            case d.Prefetch():
                wide = unsigned(place.index.dtype)
                inside = f"{self.cast(wide, index)} < {self.cast(wide, self.operand(place.length))}"
                self.out.line(f"if ({inside}) fr_prefetch({name} + {index});")
            case _:
                assert_never(step)
