"""`fr_main`: the loops that take gangs through a range of workgroups."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ferrule._compile.emit.cpu import pieces
from ferrule._compile.emit.cpu.control import ControlPrinter
from ferrule._compile.emit.cutting import weight
from ferrule._compile.emit.printer import array_name
from ferrule._compile.sources import kernel_source
from ferrule._dtypes import f32, i64, u32
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

PRELUDES = ("cpu/abi.h", "cpu/prelude.h", "cpu/memory.h", "cpu/math.h")
_SERIES = ("exp", "log", "tanh", "sin", "cos", "erf")
_MAX_INLINED = 32  # calls to one family of bulky primitives
_MAX_STACK_BYTES = 1 << 20  # of a worker's 8 MiB, beside shared arrays and the compiler's spills


def emit(kernel: d.KernelDescriptor, width: int) -> str:
    """`width` is how many 32-bit lanes a native vector has: 4, 8 or 16."""
    return _Entry(kernel, width).source()


def emit_native(
    entry: str, source: str, parameters: Sequence[d.Parameter], dynamic_shared: int
) -> str:
    """The user's text under its own line numbers, and an `fr_main` that calls it."""
    values, word = [], d.LAUNCH_WORDS
    for parameter in parameters:
        text = f"fr_block[{word}]"
        word += parameter.words
        if parameter.access is not None:
            values.append(f"(void*){text}")
        elif parameter.dtype is f32:
            values.append(f"fr_word_as_float({text})")
        else:
            sign = "" if parameter.dtype._kind == "i" else "U"
            values.append(f"(__{sign}INT{8 * parameter.dtype.itemsize}_TYPE__){text}")
    values += [f"FR_DYNAMIC_SHARED(fr_block[{word + k}])" for k in range(dynamic_shared)]
    locals_ = "".join(f"  __auto_type fr_{n} = {value};\n" for n, value in enumerate(values))
    arguments = "".join(f"fr_{n}, " for n in range(len(values)))
    return (
        f'{kernel_source("cpu/abi.h")}#line 1 "{entry}.c"\n{source}\n'
        f'#line 1 "the call that ferrule makes"\n'
        f"FR_ENTRY {{\n{locals_}"
        f"  FrGroup fr_group = fr_group_at(fr_block, fr_first);\n"
        f"  for (; fr_first < fr_end; ++fr_first, fr_advance(&fr_group, 1))\n"
        f"    {entry}({arguments}(const FrGroup*)&fr_group);\n}}\n"
    )


def _is_per_gang(step: d.Step) -> bool:
    return isinstance(step, d.Compute) and step.op.endswith(("_id", "_count", "_size"))


def _ids_along_x(kernel: d.KernelDescriptor, *ops: str) -> list[d.Value]:
    return [
        step.result
        for step in kernel.prologue
        if isinstance(step, d.Compute) and step.op in ops and step.operands[0] == Const(u32, 0)
    ]


def _sees_group_edges(kernel: d.KernelDescriptor) -> bool:
    """If not, the groups of a row run as one."""
    return bool(_ids_along_x(kernel, "local_id", "group_id"))


def _gang(kernel: d.KernelDescriptor, width: int) -> int:
    if kernel.cooperative:
        return kernel.lockstep
    widest = max(2 * width, 16)  # enough parts to hide latency, and few enough to stay in registers
    if weight(kernel.body) * widest > pieces.MAX_WHOLE * width:
        widest //= 2  # and no further: with fewer parts, latency would bound the kernel
    if not _sees_group_edges(kernel):
        return widest
    return min(max(1 << (kernel.workgroup_size[0] - 1).bit_length(), width), widest)


class _Entry(ControlPrinter):
    def __init__(self, kernel: d.KernelDescriptor, width: int) -> None:
        gang, self._threads = _gang(kernel, width), math.prod(kernel.workgroup_size)
        self._gangs = -(-self._threads // gang) if kernel.has_barriers else 1
        super().__init__(kernel, min(width, gang), gang, self._gangs)

    def source(self) -> str:
        # Declarations come first in the text, but are known only once the body is printed.
        self._depth = 1
        self._arrays()
        self._prologue(per_gang=False)
        self.line("FrGroup group = fr_group_at(fr_block, fr_first);")
        (self._cooperative if self.kernel.cooperative else self._independent)()
        body, self._lines, self._depth = self._lines, [], 0

        self.line(f"#define FR_V {self.width}\n#define FR_GANG {self.gang}")
        self.line(f"#define FR_WIDE_INDEX {int(self.kernel.index is i64)}")
        for family, calls in self._bulky_calls().items():
            inlined = not self.masked_only and calls * len(self.parts) <= _MAX_INLINED
            self.line(f"#define FR_{family} {'FR_INLINE' if inlined else 'FR_OUTLINE'}")
        self._lines += [*map(kernel_source, PRELUDES), *self.instances, ""]
        self._functions(body)
        return self.text()

    def _bulky_calls(self) -> dict[str, int]:
        steps = list(d.walk(self.kernel.body))
        return {
            "MASKED": 0,  # small enough, unless the kernel is huge
            "GATHER": sum(
                isinstance(s, d.Read | d.Write) and self.varies(s.place.index) for s in steps
            ),
            "SERIES": sum(isinstance(s, d.Compute) and s.op in _SERIES for s in steps),
        }

    def _functions(self, body: list[str]) -> None:
        frame = pieces.Frame(
            [body, *self.pieces], {"m": "u32", "taken": "u32", "faulted": "u32", **self.variables}
        )
        if self.pieces:
            with self.braces("struct FrFrame", ";"):
                self._declare(frame.shared)
        for number, lines in enumerate(self.pieces, 1):
            parameters = (
                "struct FrFrame* restrict frame, const FrWord* fr_block, FrFault* fr_faults"
            )
            with self.braces(f"FR_OUTLINE int fr_piece{number}({parameters})"):
                self._declare(frame.locals_of(lines))
                self._lines += frame.rewrite(lines)
        if self._gangs > 1:
            self._declare_gang()
        with self.braces("FR_ENTRY"):
            self._reserve_state(frame)
            self._declare(frame.locals_of(body))
            self._lines += frame.rewrite(body)

    def _reserve_state(self, frame: pieces.Frame) -> None:
        """Declares the local arrays, the paused gangs and the frame: on the stack if they fit."""
        locals_ = [array for array in self.kernel.arrays if array.space is d.Space.LOCAL]
        # Each gang that can pause at a barrier has its own local arrays.
        state = [
            (a.storage.name, f"{array_name(a)}_elements", a.count * self.gang * self._gangs)
            for a in locals_
        ]
        state += [("struct FrGang", "gangs", self._gangs)] * (self._gangs > 1)
        state += [("struct FrFrame", "frame", 1)] * bool(self.pieces)

        paused = max(map(len, self.saved.values()), default=0) * self._gangs
        variable_bytes = (paused + len(frame.shared)) * self.width * i64.itemsize
        array_bytes = sum(a.count * a.storage.itemsize for a in locals_) * self.gang * self._gangs
        fits = variable_bytes + array_bytes <= _MAX_STACK_BYTES
        for kind, name, count in state:
            self.line(f"{'FR_ON_STACK' if fits else 'FR_ON_HEAP'}({kind}, {name}, {count});")

    def _declare(self, variables: Mapping[str, str]) -> None:
        by_type: dict[str, list[str]] = {}
        for name, kind in variables.items():
            by_type.setdefault(kind.rstrip("*"), []).append("*" * kind.count("*") + name)
        for kind, names in by_type.items():
            for start in range(0, len(names), 10):
                self.line(f"{kind} {', '.join(names[start : start + 10])};")

    def _declare_gang(self) -> None:
        with self.braces("struct FrGang", ";"):
            with self.braces("union", ";"):
                for number, names in self.saved.items():
                    fields = "".join(f"{self.variables[name]} {name}; " for name in names)
                    self.line(f"struct {{ {fields}}} at{number};")
            self.line("int resume;")

    def _arrays(self) -> None:
        for array in self.kernel.arrays:
            name, storage, word = array_name(array), array.storage.name, self.word(array.word)
            if array.space is d.Space.GLOBAL:
                self.let(name, f"{storage}*", f"({storage}*){word}")
            elif array.is_dynamic:
                self.let(name, f"{storage}*", f"FR_DYNAMIC_SHARED({word})")
                self.line(f'__asm__("" : "+r"({name}));')
            elif array.space is d.Space.SHARED:
                self.line(f"FR_ON_STACK({storage}, {name}_elements, {array.count});")
                self.let(name, f"{storage}*", f"{name}_elements")

    def _local_arrays(self) -> None:
        for array in self.kernel.arrays:
            if array.space is d.Space.LOCAL:
                name, start = array_name(array), f"thread * {array.count}" if self._gangs > 1 else 0
                self.let(name, f"{array.storage.name}*", f"{name}_elements + {start}")

    def _prologue(self, *, per_gang: bool) -> None:
        for step in self.kernel.prologue:
            assert isinstance(step, d.Compute)
            if _is_per_gang(step) == per_gang:
                self.compute(step)

    def _run_gang(self, active: str, whole: str = "m == FR_ALL") -> None:
        self.line(f"m = {active};")
        self._local_arrays()
        self._prologue(per_gang=True)
        if self._gangs > 1:
            self.line("if (saved->resume) goto resume;")
        self.line("faulted = 0;")
        self.body(self.kernel.body, whole)

    def _independent(self) -> None:
        """Any group size, and partial groups. Lanes lie along x."""
        rest_of_row = "fr_min(fr_end - fr_first, group.count[0] - group.id[0])"
        with ExitStack() as loops:
            step = "fr_first += n, fr_advance(&group, n)"
            loops.enter_context(self.braces(f"for (u64 n; fr_first < fr_end; {step})"))
            self.line(f"n = {'1' if _sees_group_edges(self.kernel) else rest_of_row};")
            for axis, at in (2, "z"), (1, "y"):
                bounds = (
                    f"{at} = (u64)group.id[{axis}] * group.size[{axis}], "
                    f"{at}_stop = fr_stop(fr_block, &group, {axis}, 1)"
                )
                loops.enter_context(self.braces(f"for (u64 {bounds}; {at} < {at}_stop; ++{at})"))
            self.line(
                "const u64 x_start = (u64)group.id[0] * group.size[0], "
                "x_stop = fr_stop(fr_block, &group, 0, n);"
            )
            self.let("x", "u64", "x_start")
            counters = _ids_along_x(self.kernel, "global_id", "local_id")
            per_gang = tuple(step for step in self.kernel.prologue if _is_per_gang(step))
            if (
                self.doubled
                and (hoisted := self.hoist(per_gang + self.kernel.body, counters)).checks
            ):
                self.prove(
                    "proven",
                    hoisted,
                    "x",
                    ("x_start", "x_start + FR_GANG"),
                    "(x_stop - x_start) / FR_GANG",
                )
            # The loop repeats the gang's own test, so that a whole gang takes a single branch.
            proofs = "".join(f"!{proof} ? 0 : " for proof in self.proofs)
            self.line(f"const u64 x_whole = {proofs}x_stop - (x_stop - x_start) % FR_GANG;")
            whole = "FR_LIKELY(x < x_whole)"
            with self.braces(f"for (; {whole} || x < x_stop; x += FR_GANG)"):
                self._run_gang(f"{whole} ? FR_ALL : fr_first_lanes(x_stop - x)", whole)

    def _cooperative(self) -> None:
        """Whole groups of a fixed size. Each gang is a SIMD group."""
        ragged = self._threads % self.gang
        active = f"fr_first_lanes({self._threads} - thread)" if ragged else "FR_ALL"
        each_gang = f"for (u32 thread = 0; thread < {self._threads}; thread += FR_GANG)"
        with self.braces("for (; fr_first < fr_end; ++fr_first, fr_advance(&group, 1))"):
            if self._gangs == 1:
                with self.braces(each_gang):
                    self._run_gang(active)
                return
            self.line(f"for (int g = 0; g < {self._gangs}; ++g) gangs[g].resume = 0;")
            self.line("u32 any_faulted = 0;")
            with self.braces("for (bool waiting = true; waiting;)"):
                self.line("waiting = false;")
                with self.braces(each_gang):
                    self.line("struct FrGang* const saved = gangs + thread / FR_GANG;")
                    self._run_gang(active)
                    self._take_turns()

    def _take_turns(self) -> None:
        self.line("saved->resume = -1, any_faulted |= faulted; continue;")
        self.label("paused")
        self.line("waiting = true, any_faulted |= faulted; continue;")
        # After a fault in one gang, the others must not wait in a loop for what it would have done.
        self.label("resume")
        self.line("faulted = any_faulted ? FR_ALL : 0;")
        with self.braces("switch (saved->resume)"):
            for number in self.saved:
                self.line(f"case {number + 1}: goto resume{number};")
