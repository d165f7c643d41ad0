"""A gang's branches, loops, checks and barriers.

The body is printed twice, over the same variables. The *full* copy runs while every lane is active
and none has faulted, so it has no masks and no guards. Where lanes would part, or a check would
fail, it jumps to the same place in the *masked* copy, which keeps the active lanes in `m` and is
always right. That copy jumps back wherever the lanes have all met again.

A large kernel is cut into pieces, each a function with both copies. The entry then holds only what
joins the pieces, as a masked copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from ferrule._compile.emit.cpu import pieces
from ferrule._compile.emit.cpu.lanes import compare
from ferrule._compile.emit.cpu.liveness import carried_by, live_at_barriers
from ferrule._compile.emit.cpu.memory import MemoryPrinter
from ferrule._compile.emit.cutting import weight
from ferrule._compile.emit.hoisting import Hoisted, hoist
from ferrule._dtypes import DType
from ferrule.ir import _descriptor as d

_PIECE_EXITS = {"break": 1, "continue": 2}  # what a piece returns to steer a loop outside it
_MAX_TRANSPARENT = 32  # loop-carried variables


@dataclass(frozen=True)
class _Loop:
    number: int
    diverges: bool
    in_piece: bool


class ControlPrinter(MemoryPrinter):
    def __init__(self, kernel: d.KernelDescriptor, width: int, gang: int, gangs: int) -> None:
        """`gangs` is how many take turns between barriers."""
        super().__init__(kernel, width, gang)
        self._numbers = {step: number for number, step in enumerate(d.walk(kernel.body))}
        # Whether the function that is being printed has a full copy.
        self.doubled = weight(kernel.body) * len(self.parts) <= pieces.MAX_WHOLE
        self.masked_only = (
            set() if self.doubled else pieces.masked_only(kernel.body, len(self.parts))
        )
        self._live = live_at_barriers(kernel.body) if gangs > 1 else {}
        self.saved: dict[int, list[str]] = {}  # by barrier, the variables that outlast it
        self.pieces: list[list[str]] = []
        self.proofs: list[str] = []  # flags of the open loops; the full copy needs all of them set
        self._proven: set[d.Check] = set()
        self._masked = self._in_piece = False
        self._loops: list[_Loop] = []
        self._meeting = "done"  # where the masked copy goes on once `m` is empty

    def body(self, block: d.Block, whole: str) -> None:
        """Starts from `m` and `faulted`, and ends at `done`, or at `paused` for a barrier.

        `whole` is true only if `m` has every lane and the proofs so far hold.
        """
        if self.doubled:
            self._masked = False
            self.line(f"if (FR_UNLIKELY(!({whole}))) goto masked;")
            self._block(block)
            self.line("goto done;")
            self.label("masked")
        self._masked = True
        self._block(block)
        self.label("done")

    def label(self, name: str) -> None:
        self.line(f"{name}:;")

    def _here(self, name: str, number: int) -> str:
        """A label in the copy that is being printed."""
        return f"{'masked' if self._masked else 'full'}_{name}{number}"

    def _leave_full(self, condition: str, name: str, number: int) -> None:
        self.line(f"if ({condition}) {{ m = FR_ALL; faulted = 0; goto masked_{name}{number}; }}")

    def _met(self, number: int) -> None:
        if not self._masked:
            self.label(f"full_met{number}")
        elif self.doubled:
            self.line(
                f"if ({' && '.join(['m == FR_ALL', '!faulted', *self.proofs])}) goto "
                f"full_met{number};"
            )

    def _block(self, block: d.Block) -> None:
        whole = self.doubled or self._in_piece
        for run, is_piece in [(block, False)] if whole else pieces.cut(block, len(self.parts)):
            (self._piece if is_piece else self._steps)(run)

    def _piece(self, run: d.Block) -> None:
        outer = self._lines, self._depth, self._meeting
        self._lines, self._depth, self._meeting, self._in_piece = [], 1, "done", True
        self.doubled = run[0] not in self.masked_only
        self.body(run, "m == FR_ALL && !faulted")
        self.line("return 0;")
        self.pieces.append(self._lines)
        self._lines, self._depth, self._meeting = outer
        self.doubled = self._in_piece = False

        self.line(f"taken = fr_piece{len(self.pieces)}(frame, fr_block, fr_faults);")
        if any(isinstance(step, d.Jump) for step in d.walk(run)):
            self.line(f"if (!m) goto {self._meeting};")
            for keyword, code in _PIECE_EXITS.items() if self._loops else ():
                with self.braces(f"if (taken == {code})"):
                    self._jump(keyword)

    def _steps(self, block: d.Block) -> None:
        for step in block:
            number = self._numbers[step]
            match step:
                case d.Compute():
                    self.compute(step)
                case d.Declare(variable, value):
                    self.assign(variable, value)
                case d.Set(variable, value):
                    self.assign(
                        variable,
                        value,
                        "m" if self._masked and step in self.kernel.partial_sets else None,
                    )
                case d.Check():
                    self._check(step)
                case d.Read(_, place):
                    self.read(step, self._lanes(place))
                case d.Write(place):
                    self.write(step, self._lanes(place))
                case d.Atomic(_, _, place):
                    self.update(step, self._lanes(place))
                case d.Prefetch():
                    self.prefetch(step)
                case d.Branch(condition) if self._masked and not self.is_uniform(condition):
                    self._part_ways(step, number)
                case d.Branch():
                    self._branch(step, number)
                case d.Repeat() | d.Forever():
                    self._loop(step, number)
                case d.Jump(keyword):
                    self._jump(keyword)
                case d.Sync():
                    if step in self._live:  # a group of one gang has no one to wait for
                        self._barrier(step, number)
                case _:
                    assert_never(step)

    # Checks

    def _lanes(self, place: d.Place) -> str | None:
        if not self._masked:
            return None
        return f"({' & '.join(['m', *(f'ok{check.site}' for check in place.checks)])})"

    def _below(self, dtype: DType, a: d.Operand, b: d.Operand) -> str:
        return self.bits_of(
            lambda part: compare("lt", dtype, self.part(a, part), self.part(b, part))
        )

    def _check(self, check: d.Check) -> None:
        index, ok, kind = check.index, f"ok{check.site}", check.index.dtype.name
        base, limit = self.operand(index), self.operand(check.limit)
        if self.varies(index):
            inside = self._below(index.dtype, index, check.limit)
            passes = f"{inside} == FR_ALL"
        else:
            passes = f"{base} < {self._limit(check)}"
        if not self._masked:
            if check not in self._proven:
                self._leave_full(f"FR_RARELY(!({passes}))", "check", check.site)
            self.let(ok, "u32", "FR_ALL")
            return
        self.label(f"masked_check{check.site}")
        self.let(ok, "u32", inside if self.varies(index) else "FR_ALL")
        fault = f"fr_faults, fr_block, {check.site}"
        with self.braces(
            f"if (FR_RARELY(m & ~{ok}))" if self.varies(index) else f"if (FR_RARELY(!({passes})))"
        ):
            if self.varies(index):
                self.line(
                    f"fr_fault({fault}, {self.lane(index, f'fr_first_lane(m & ~{ok})')}, {limit});"
                )
            elif self.counts(index):
                self.line(f"{ok} = fr_check_lanes_{kind}({fault}, {base}, {limit}, m);")
            else:
                self.line(f"fr_fault({fault}, {base}, {limit}), {ok} = 0;")
            self.line(f"faulted |= m & ~{ok};")

    def _limit(self, check: d.Check) -> str:
        """What lane 0's index must be below, for every lane's to pass."""
        limit = self.operand(check.limit)
        return f"fr_room_{check.limit.dtype}({limit})" if self.counts(check.index) else limit

    def hoist(self, body: d.Block, counters: Sequence[d.Value]) -> Hoisted:
        """A proof is made from lane 0, so it says nothing of a value that varies."""
        return hoist(body, counters, lambda x: self.kernel.uniformity(x) is d.Uniformity.VARYING)

    def prove(
        self, flag: str, hoisted: Hoisted, counter: str, values: tuple[str, str], trips: str
    ) -> None:
        """Sets `flag` if the checks pass `trips` times. `values` are the first two of `counter`."""
        for value in reversed(values):
            self.line(f"{counter} = {value};")
            for step in hoisted.steps:
                self.compute(step)
            for check in hoisted.checks if value is values[1] else ():
                self.let(f"second{check.site}", check.index.dtype.name, self.operand(check.index))
        tests = (
            f"fr_stays_below_{c.index.dtype}({self.operand(c.index)}, second{c.site}, {trips}, "
            f"{self._limit(c)})"
            for c in hoisted.checks
        )
        self.let(flag, "bool", " & ".join(tests))
        self._proven.update(hoisted.checks)
        self.proofs.append(flag)

    # Branches

    def _branch(self, branch: d.Branch, number: int) -> None:
        """All active lanes go one way."""
        otherwise, end = self._here("else", number), self._here("end", number)
        diverges = not self.is_uniform(branch.condition)
        if diverges:
            self.let("taken", "u32", self.bits(branch.condition))
            self.let(f"waiting{number}", "u32", "0")
            with self.braces("if (taken != FR_ALL)"):
                self._leave_full("FR_UNLIKELY(taken)", "if", number)
                self.line(f"goto {otherwise};")
        else:
            self.line(f"if (!{self.operand(branch.condition)}) goto {otherwise};")
        with self.braces():
            self._block(branch.then)
            self.line(f"goto {end};")
        self.label(otherwise)
        if branch.otherwise:
            with self.braces():
                self._block(branch.otherwise)
        self.label(end)
        if diverges:
            self._met(number)

    def _part_ways(self, branch: d.Branch, number: int) -> None:
        waiting = f"waiting{number}"
        self.let("taken", "u32", self.bits(branch.condition))
        self.label(f"masked_if{number}")
        self.let(waiting, "u32", "m & ~taken")
        self.line("m &= taken;")
        self._while_active(branch.then, f"masked_else{number}")
        if branch.otherwise:
            self.line(f"taken = m, m = {waiting}, {waiting} = taken;")
            self._while_active(branch.otherwise, f"masked_end{number}")
        self.line(f"m |= {waiting};")
        self._go_on(branch, number)

    def _while_active(self, block: d.Block, end: str) -> None:
        outer, self._meeting = self._meeting, end
        with self.braces("if (m)"):
            self._block(block)
        self._meeting = outer
        self.label(end)

    def _go_on(self, finished: d.Step, number: int) -> None:
        self._met(number)
        if any(isinstance(step, d.Jump) for step in d.walk([finished])):
            self.line(f"if (!m) goto {self._meeting};")

    # Loops. In one that diverges, `left` has the lanes that are past its end, and `skipping` those
    # that wait for its next iteration.

    def _loop(self, loop: d.Repeat | d.Forever, number: int) -> None:
        top, next_, end = (self._here(name, number) for name in ("loop", "next", "end"))
        diverges = loop in self.kernel.divergent_loops
        left, skipping = f"left{number}", f"skipping{number}"
        proofs = len(self.proofs)
        if diverges:
            self.let(left, "u32", "0")
            self.let(skipping, "u32", "0")
        self._hide_start_values(loop)
        if isinstance(loop, d.Repeat):
            self._start_counting(loop, number)
        self.label(top)
        self._loops.append(_Loop(number, diverges, self._in_piece))
        if self._masked and diverges:
            if staying := self._staying(loop):
                self.line(f"taken = {staying}, {left} |= m & ~taken, m &= taken;")
            self.line(f"if (!m) goto {end};")
            self._while_active(loop.body, next_)
            self.line(f"m |= {skipping}, {skipping} = 0;")
        else:
            self._test_together(loop, number)
            with self.braces():
                self._block(loop.body)
            self.label(next_)
        self._loops.pop()
        del self.proofs[proofs:]
        if isinstance(loop, d.Repeat):
            self.line(f"++{self.operand(loop.counter)};")
        self.line(f"goto {top};")
        self.label(end)
        if self._masked and diverges:
            self.line(f"m = {left};")
            self._go_on(loop, number)
        else:
            self._met(number)

    def _hide_start_values(self, loop: d.Repeat | d.Forever) -> None:
        """gcc assumes that variables which enter a loop equal stay equal, and analyses the loop
        again for each one that does not. Along a delay line that takes cubic time. So many
        variables would not fit in registers anyway, so hiding their values costs little."""
        if len(carried := carried_by(loop)) > _MAX_TRANSPARENT:
            for variable in carried:
                self.line(" ".join(f"FR_HIDE({name});" for name in self.names(variable)))

    def _start_counting(self, loop: d.Repeat, number: int) -> None:
        self.define(loop.counter, "0")
        if not self.doubled:
            return
        trips = self.operand(loop.count)
        if not self.is_uniform(loop.count):
            self.let(
                trips := f"fewest{number}", loop.count.dtype.name, self.fold("min", loop.count)
            )
        if (hoisted := self.hoist(loop.body, [loop.counter])).checks:
            self.prove(
                flag := f"proven{number}", hoisted, self.operand(loop.counter), ("0", "1"), trips
            )
            if not self._masked:
                self._leave_full(f"FR_RARELY(!{flag})", "loop", number)

    def _staying(self, loop: d.Repeat | d.Forever) -> str | None:
        if isinstance(loop, d.Forever):
            return "~faulted" if loop.ends_on_fault else None
        if self.is_uniform(loop.count):
            return f"{self.operand(loop.counter)} < {self.operand(loop.count)} ? FR_ALL : 0"
        return self._below(loop.count.dtype, loop.counter, loop.count)

    def _test_together(self, loop: d.Repeat | d.Forever, number: int) -> None:
        end = self._here("end", number)
        if isinstance(loop, d.Forever):
            if self._masked and loop.ends_on_fault:
                self.line(f"if (m & faulted) goto {end};")
        elif self.is_uniform(loop.count):
            self.line(
                f"if ({self.operand(loop.counter)} >= {self.operand(loop.count)}) goto {end};"
            )
        else:
            with self.braces(f"if ({self.operand(loop.counter)} >= fewest{number})"):
                self._leave_full(f"FR_UNLIKELY({self._staying(loop)})", "loop", number)
                self.line(f"goto {end};")

    def _jump(self, keyword: str) -> None:
        if keyword == "return":
            tells_lanes = self._masked or self._in_piece
            self.line(f"m = 0; goto {self._meeting};" if tells_lanes else "goto done;")
            return
        loop = self._loops[-1]
        leaves_piece = self._in_piece and not loop.in_piece
        if loop.diverges and (self._masked or leaves_piece):
            lanes = f"{'left' if keyword == 'break' else 'skipping'}{loop.number}"
            self.line(f"{lanes} |= m, m = 0; goto {self._meeting};")
        elif leaves_piece:
            self.line(f"return {_PIECE_EXITS[keyword]};")
        else:
            self.line(f"goto {self._here('end' if keyword == 'break' else 'next', loop.number)};")

    # Barriers. A gang saves what it will need and gives way; `entry` resumes it after the others.

    def _barrier(self, barrier: d.Sync, number: int) -> None:
        if not self._masked:
            self.line(f"faulted = 0; goto pause{number};")
            self._met(number)
            return
        self.saved[number] = names = [
            name
            for live in self._live[barrier]
            for name in ([f"ok{live.site}"] if isinstance(live, d.Check) else self.names(live))
        ]
        self.label(f"pause{number}")
        for name in names:
            self.line(f"saved->at{number}.{name} = {name};")
        self.line(f"saved->resume = {number + 1}; goto paused;")
        self.label(f"resume{number}")
        for name in names:
            self.line(f"{name} = saved->at{number}.{name};")
        self._met(number)
