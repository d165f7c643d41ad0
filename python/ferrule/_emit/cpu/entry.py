"""`fr_main`: the loops that take gangs through a range of workgroups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from ferrule._dtypes import f32, i64
from ferrule._emit.cpu.control import ControlPrinter
from ferrule._emit.printer import array_name
from ferrule._resources import kernel_source
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

PRELUDES = ("cpu/abi.h", "cpu/prelude.h", "cpu/memory.h", "cpu/math.h")


def emit(kernel: d.KernelDescriptor, width: int) -> str:
    """`width` is how many 32-bit lanes a native vector has: 4, 8 or 16."""
    return _Entry(kernel, width).source()


def emit_native(entry: str, source: str, parameters: Sequence[d.Parameter], dynamic_shared: int) -> str:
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


def _sees_group_edges(kernel: d.KernelDescriptor) -> bool:
    """If not, the groups of a row run as one."""
    return any(
        isinstance(step, d.Compute)
        and step.op in ("local_id", "group_id")
        and isinstance(axis := step.operands[0], Const)
        and axis.bits == 0
        for step in kernel.prologue
    )


def _gang(kernel: d.KernelDescriptor, width: int) -> int:
    if kernel.cooperative:
        return d.SIMD_WIDTH
    widest = max(2 * width, 16)  # enough parts to hide latency, and few enough to stay in registers
    if not _sees_group_edges(kernel):
        return widest
    return min(max(1 << (kernel.workgroup_size[0] - 1).bit_length(), width), widest)


class _Entry(ControlPrinter):
    def __init__(self, kernel: d.KernelDescriptor, width: int) -> None:
        self._threads = math.prod(kernel.workgroup_size)
        self._gangs = -(-self._threads // d.SIMD_WIDTH) if kernel.has_barriers else 1
        super().__init__(kernel, width, _gang(kernel, width), self._gangs)

    def source(self) -> str:
        # Declarations come first in the text, but are known only once the body is printed.
        self._depth = 1
        self._arrays()
        self._prologue(per_gang=False)
        self.line("FrGroup group = fr_group_at(fr_block, fr_first);")
        (self._cooperative if self.kernel.cooperative else self._independent)()
        body, self._lines, self._depth = self._lines, [], 0

        self.line(f"#define FR_V {self.width}\n#define FR_GANG {self.gang}")
        self.line(f"#define FR_WIDE_INDEX {int(self.kernel.index is i64)}\n")
        self._lines += [*map(kernel_source, PRELUDES), *self.instances, ""]
        with self.braces("FR_ENTRY"):
            self._declarations()
            self._lines += body
        return self.text()

    def _declarations(self) -> None:
        by_type: dict[str, list[str]] = {}
        for name, kind in {"m": "u32", "taken": "u32", "faulted": "u32", **self.variables}.items():
            by_type.setdefault(kind, []).append(name)
        for kind, names in by_type.items():
            for start in range(0, len(names), 10):
                self.line(f"{kind} {', '.join(names[start : start + 10])};")
        if self._gangs > 1:
            with self.braces("struct", f" gangs[{self._gangs}], *saved;"):
                with self.braces("union", ";"):
                    for number, names in self.saved.items():
                        fields = "".join(f"{self.variables[name]} {name}; " for name in names)
                        self.line(f"struct {{ {fields}}} at{number};")
                self.line("int resume;")

    def _arrays(self) -> None:
        for array in self.kernel.arrays:
            name, storage, word = array_name(array), array.storage.name, self.word(array.word)
            if array.space is d.Space.GLOBAL:
                self.line(f"{storage}* const {name} = ({storage}*){word};")
            elif array.is_dynamic:
                self.line(f"{storage}* {name} = FR_DYNAMIC_SHARED({word});")
                self.line(f'__asm__("" : "+r"({name}));')
            else:
                count = array.count * (self.gang if array.space is d.Space.LOCAL else 1)
                self.line(f"{storage} {name}[{count}] __attribute__((aligned(64)));")
                self.line(f"FR_UNSPECIFIED({name});")

    def _prologue(self, *, per_gang: bool) -> None:
        for step in self.kernel.prologue:
            assert isinstance(step, d.Compute)
            if step.op.endswith(("_id", "_count", "_size")) == per_gang:
                self.compute(step)

    def _run_gang(self, active: str) -> None:
        self.line(f"m = {active};")
        self._prologue(per_gang=True)
        if self._gangs > 1:
            self.line("if (saved->resume) goto resume;")
        self.line("faulted = 0;")
        self.body()

    def _independent(self) -> None:
        """Any group size, and partial groups. Lanes lie along x."""
        rest_of_row = "fr_min(fr_end - fr_first, group.count[0] - group.id[0])"
        with ExitStack() as loops:
            step = "fr_first += n, fr_advance(&group, n)"
            loops.enter_context(self.braces(f"for (u64 n; fr_first < fr_end; {step})"))
            self.line(f"n = {'1' if _sees_group_edges(self.kernel) else rest_of_row};")
            for axis, at in (2, "z"), (1, "y"), (0, "x"):
                start = f"(u64)group.id[{axis}] * group.size[{axis}]"
                stop = f"fr_stop(fr_block, &group, {axis}, {1 if axis else 'n'})"
                head = f"for (u64 {at} = {start}, {at}_stop = {stop}; {at} < {at}_stop; "
                loops.enter_context(self.braces(f"{head}{at} += {1 if axis else 'FR_GANG'})"))
            self._run_gang("FR_LIKELY(x + FR_GANG <= x_stop) ? FR_ALL : fr_first_lanes(x_stop - x)")

    def _cooperative(self) -> None:
        """Whole groups of a fixed size. Each gang is a SIMD group."""
        ragged = self._threads % d.SIMD_WIDTH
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
                    self.line("saved = gangs + thread / FR_GANG;")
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
