"""Control flow: prints a kernel's steps, with its branches, loops and jumps.

A function's steps are printed twice, over the same variables. The *unmasked* copy runs while every
lane is active and none has faulted. Where lanes diverge, or a check would fail, it jumps to the
same point in the *masked* copy, which tracks the active lanes and is correct in every case. The
masked copy jumps back wherever the lanes reconverge.

In a kernel that is cut, the entry has only a masked copy, which calls the pieces.

To add a kind of step, add a case to `_Printer.block`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, assert_never

from ferrule._compile.emit.cpu import barriers, names
from ferrule._compile.emit.cpu.checks import Checks, Proof
from ferrule._compile.emit.cpu.functions import Function, Unit
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.liveness import carried_by
from ferrule._compile.emit.cpu.memory import Memory
from ferrule._compile.emit.cpu.names import ACTIVE, DONE, FAULTED, TAKEN, Copy, Point
from ferrule._compile.emit.cpu.pieces import Piece
from ferrule._compile.emit.cpu.plan import Plan
from ferrule._compile.emit.cpu.tiles.calls import TileCalls
from ferrule.ir import _descriptor as d

_Loop = d.Repeat | d.Forever

# A piece returns 0, or one of these codes for a jump that its caller must make.
_PIECE_EXITS = {"break": 1, "continue": 2}
_MAX_VISIBLE_CARRIED = 32  # see `_hide_start_values`


class Scope(NamedTuple):
    """What surrounds the step that is being printed."""

    proofs: tuple[Proof, ...] = ()  # of the enclosing loops; the unmasked copy needs every flag set
    when_idle: str = DONE  # the label where the masked copy goes once no lane is active
    loop: _Loop | None = None  # the innermost loop
    in_piece: bool = False
    loop_is_in_caller: bool = False  # the step is in a piece, and `loop` is around that piece


def print_body(
    plan: Plan, unit: Unit, code: Function, block: d.Block, scope: Scope, unmasked_if: str | None
) -> None:
    """Prints the copies of a function's steps. They start from `ACTIVE` and `FAULTED`.

    `unmasked_if` is a C condition that holds only if every lane is active, none has faulted, and
    the scope's proofs hold. If it is None, only the masked copy is printed.
    """
    if unmasked_if:
        code.line(f"if (FR_UNLIKELY(!({unmasked_if}))) goto {names.MASKED_START};")
        _Unmasked(plan, unit, code).block(block, scope)
        code.line(f"goto {DONE};")
        code.label(names.MASKED_START)
    _Masked(plan, unit, code, has_unmasked_copy=bool(unmasked_if)).block(block, scope)
    code.label(DONE)


def _has_jump(block: d.Block) -> bool:
    return any(isinstance(step, d.Jump) for step in d.walk(block))


class _Printer(ABC):
    """What the two copies have in common. A `number` is always the step's, from `Plan.numbers`."""

    def __init__(self, plan: Plan, unit: Unit, code: Function, copy: Copy) -> None:
        self._plan, self._unit, self._code, self._copy = plan, unit, code, copy
        self._ref, self._label = code.ref, copy.label
        self._lanes = Lanes(plan, code)
        self._memory = Memory(plan, unit, code, masked=copy is Copy.MASKED)
        self._checks = Checks(plan, code)

    def block(self, block: d.Block, scope: Scope) -> None:
        # This recurses into blocks that nest up to 200 deep. To stay within Python's recursion
        # limit, each level of nesting may take at most four calls.
        for step in self._inline_steps(block, scope):
            number = self._plan.numbers[step]
            match step:
                case d.Compute():
                    self._lanes.compute(step)
                case d.Declare(variable, value):
                    self._lanes.assign(variable, value)
                case d.Set():
                    self._set(step)
                case d.Check():
                    self._check(step, scope)
                case d.Read():
                    self._memory.read(step)
                case d.Write():
                    self._memory.write(step)
                case d.Atomic():
                    self._memory.atomic(step)
                case d.Prefetch():
                    self._memory.prefetch(step)
                case d.Print():
                    self._print(step)
                case d.Branch(condition) if self._plan.values.is_uniform(condition):
                    otherwise = self._label(Point.ELSE, number)
                    self._code.line(f"if (!{self._lanes.operand(condition)}) goto {otherwise};")
                    self._arms(step, number, scope)
                case d.Branch():
                    self._divergent_branch(step, number, scope)
                case d.Repeat() | d.Forever():
                    self._loop(step, number, scope)
                case d.Jump(keyword):
                    self._jump(keyword, scope)
                case d.Sync():
                    if self._plan.gangs > 1:  # a single gang is in lockstep already
                        self._barrier(number, scope)
                case d.TileStep():
                    TileCalls(self._plan, self._unit, self._code).print(step)
                case _:
                    assert_never(step)

    def _inline_steps(self, block: d.Block, scope: Scope) -> Iterable[d.Step]:
        """The steps of `block` that belong in this function, and not in a piece."""
        return block

    @abstractmethod
    def _set(self, step: d.Set) -> None: ...

    @abstractmethod
    def _check(self, check: d.Check, scope: Scope) -> None: ...

    @abstractmethod
    def _divergent_branch(self, branch: d.Branch, number: int, scope: Scope) -> None:
        """A branch whose condition is not uniform."""

    @abstractmethod
    def _loop(self, loop: _Loop, number: int, scope: Scope) -> None: ...

    @abstractmethod
    def _barrier(self, number: int, scope: Scope) -> None: ...

    def _print(self, step: d.Print) -> None:
        """Appends a record to the print log for each active lane, in the order of the lanes."""
        active = self._ref(ACTIVE) if self._copy is Copy.MASKED else "FR_ALL"
        words = [self._lanes.lane_as_word(x, "fr_first_lane(lanes)") for x in step.values]
        values = f"(const FrWord[]){{{', '.join(words)}}}" if words else "0"
        start = f"u32 lanes = fr_printing_lanes(fr_report, {active})"
        with self._code.braces(f"for ({start}; lanes; lanes &= lanes - 1)"):
            self._code.line(
                f"fr_print(fr_report, fr_block, {step.format}, {len(words)}, {values});"
            )

    def _arms(self, branch: d.Branch, number: int, scope: Scope) -> None:
        """Both arms of a branch in which all active lanes go one way. The test comes before."""
        code, end = self._code, self._label(Point.END, number)
        with code.braces():
            self.block(branch.then, scope)
            code.line(f"goto {end};")
        code.label(self._label(Point.ELSE, number))
        if branch.otherwise:
            with code.braces():
                self.block(branch.otherwise, scope)
        code.label(end)

    def _jump(self, keyword: str, scope: Scope) -> None:
        code, loop = self._code, scope.loop
        leaves_piece = scope.in_piece if keyword == "return" else scope.loop_is_in_caller
        # A jump out of a piece lands in the entry's masked copy, so even unmasked code must then
        # update the masks: for a `return`, or a jump in a divergent loop. In any other loop all
        # active lanes jump together, and the piece only returns an exit code.
        updates_masks = self._copy is Copy.MASKED or leaves_piece
        if keyword == "return":
            deactivate = f"{self._ref(ACTIVE)} = 0; " if updates_masks else ""
            code.line(f"{deactivate}goto {scope.when_idle};")
            return
        assert loop is not None
        number, breaks = self._plan.numbers[loop], keyword == "break"
        if updates_masks and loop in self._plan.kernel.divergent_loops:
            parked = self._ref(names.left(number) if breaks else names.skipping(number))
            active = self._ref(ACTIVE)
            code.line(f"{parked} |= {active}, {active} = 0; goto {scope.when_idle};")
        elif leaves_piece:
            code.line(f"return {_PIECE_EXITS[keyword]};")
        else:
            code.line(f"goto {self._label(Point.END if breaks else Point.NEXT, number)};")

    # The sections of a loop

    def _initialise(self, loop: _Loop, number: int) -> None:
        if loop in self._plan.kernel.divergent_loops:
            self._code.assign(self._ref(names.left(number)), "0")
            self._code.assign(self._ref(names.skipping(number)), "0")
        self._hide_start_values(loop)
        if isinstance(loop, d.Repeat):
            self._code.assign(self._lanes.operand(loop.counter), "0")

    def _hide_start_values(self, loop: _Loop) -> None:
        """Hides the initial values of the loop-carried variables from gcc, if there are many.

        gcc assumes that variables which enter a loop equal stay equal, and analyses the loop again
        for each one that does not. For a delay line (a = b; b = c; ...) that takes cubic time. So
        many variables would not fit in registers anyway, so hiding their values costs little.
        """
        carried = carried_by(loop)
        if len(carried) > _MAX_VISIBLE_CARRIED:
            for value in carried:
                variables = self._plan.values.variables(value)
                self._code.line(" ".join(f"FR_HIDE({self._ref(v)});" for v in variables))

    def _prepare_unmasked(self, loop: _Loop, number: int) -> tuple[Proof, ...]:
        """Sets the variables that the unmasked copy of a loop reads. Returns its proof, if any."""
        if isinstance(loop, d.Forever):
            return ()
        if self._plan.values.is_uniform(loop.count):
            trips = self._lanes.operand(loop.count)
        else:
            trips = self._ref(names.fewest(loop, number))
            self._code.assign(trips, self._lanes.reduce("min", loop.count))
        hoisted = self._checks.hoist(loop.body, [loop.counter])
        if not hoisted.checks:
            return ()
        flag, counter = names.proven(number), names.scalar(loop.counter)
        return (self._checks.prove(flag, hoisted, counter, first="0", second="1", trips=trips),)

    @contextmanager
    def _iterating(
        self, loop: _Loop, number: int, scope: Scope, proofs: tuple[Proof, ...]
    ) -> Iterator[Scope]:
        """Surrounds one iteration, from its test to its NEXT label. Yields the scope inside."""
        top = self._label(Point.LOOP, number)
        self._code.label(top)
        yield scope._replace(proofs=scope.proofs + proofs, loop=loop, loop_is_in_caller=False)
        if isinstance(loop, d.Repeat):
            self._code.line(f"++{self._lanes.operand(loop.counter)};")
        self._code.line(f"goto {top};")
        self._code.label(self._label(Point.END, number))

    def _test_uniform_count(self, loop: d.Repeat, number: int) -> None:
        counter, count = self._lanes.operand(loop.counter), self._lanes.operand(loop.count)
        self._code.line(f"if ({counter} >= {count}) goto {self._label(Point.END, number)};")

    def _loop_body(self, loop: _Loop, number: int, scope: Scope) -> None:
        """The body of a loop in which the active lanes stay together."""
        with self._code.braces():
            self.block(loop.body, scope)
        self._code.label(self._label(Point.NEXT, number))


class _Unmasked(_Printer):
    def __init__(self, plan: Plan, unit: Unit, code: Function) -> None:
        super().__init__(plan, unit, code, Copy.UNMASKED)

    def _go_masked_if(self, condition: str, point: Point, number: int) -> None:
        masks = f"{self._ref(ACTIVE)} = FR_ALL; {self._ref(FAULTED)} = 0;"
        self._code.line(f"if ({condition}) {{ {masks} goto {Copy.MASKED.label(point, number)}; }}")

    def _reconvergence_label(self, number: int) -> None:
        self._code.label(self._label(Point.MET, number))

    def _set(self, step: d.Set) -> None:
        self._lanes.assign(step.variable, step.value)

    def _check(self, check: d.Check, scope: Scope) -> None:
        if not any(check in proof.checks for proof in scope.proofs):
            fails = f"FR_RARELY(!({self._checks.all_pass(check)}))"
            self._go_masked_if(fails, Point.CHECK, check.site)
        # The masked copy may take over between the check and an access that reads this mask.
        self._code.assign(self._ref(names.ok(check)), "FR_ALL")

    def _divergent_branch(self, branch: d.Branch, number: int, scope: Scope) -> None:
        """Stays in this copy if all the lanes, or none, take the branch."""
        code, taken = self._code, self._ref(TAKEN)
        code.assign(taken, self._lanes.mask_where(branch.condition))
        # The masked copy may take over inside an arm, and then reads this mask at the arm's end.
        code.assign(self._ref(names.waiting(number)), "0")
        with code.braces(f"if ({taken} != FR_ALL)"):
            self._go_masked_if(f"FR_UNLIKELY({taken})", Point.IF, number)
            code.line(f"goto {self._label(Point.ELSE, number)};")
        self._arms(branch, number, scope)
        self._reconvergence_label(number)

    def _loop(self, loop: _Loop, number: int, scope: Scope) -> None:
        self._initialise(loop, number)
        proofs = self._prepare_unmasked(loop, number)
        for proof in proofs:
            self._go_masked_if(f"FR_RARELY(!{self._ref(proof.flag)})", Point.LOOP, number)
        with self._iterating(loop, number, scope, proofs) as inside:
            if isinstance(loop, d.Repeat):
                self._test_count(loop, number)
            self._loop_body(loop, number, inside)
        self._reconvergence_label(number)

    def _test_count(self, loop: d.Repeat, number: int) -> None:
        """Runs the iterations that every lane has. The masked copy runs any that remain."""
        if self._plan.values.is_uniform(loop.count):
            self._test_uniform_count(loop, number)
            return
        counter, fewest = self._lanes.operand(loop.counter), self._ref(names.fewest(loop, number))
        with self._code.braces(f"if ({counter} >= {fewest})"):
            unfinished = self._lanes.mask_below(loop.counter, loop.count)
            self._go_masked_if(f"FR_UNLIKELY({unfinished})", Point.LOOP, number)
            self._code.line(f"goto {self._label(Point.END, number)};")

    def _barrier(self, number: int, scope: Scope) -> None:
        barriers.go_to_pause(self._code, number)
        self._reconvergence_label(number)


class _Masked(_Printer):
    """At least one lane is active at every step, so uniform code needs no test of the mask."""

    def __init__(self, plan: Plan, unit: Unit, code: Function, *, has_unmasked_copy: bool) -> None:
        super().__init__(plan, unit, code, Copy.MASKED)
        self._has_unmasked_copy = has_unmasked_copy

    def _inline_steps(self, block: d.Block, scope: Scope) -> Iterable[d.Step]:
        """Prints a call in the place of each run of steps that is a piece."""
        for piece, steps in groupby(block, self._plan.piece_of.get):
            if piece and not scope.in_piece:
                self._call(piece, scope)
            else:
                yield from steps

    def _go_unmasked_if_reconverged(self, number: int, scope: Scope) -> None:
        if self._has_unmasked_copy:
            flags = (self._ref(proof.flag) for proof in scope.proofs)
            condition = " && ".join([_reconverged(self._code), *flags])
            self._code.line(f"if ({condition}) goto {Copy.UNMASKED.label(Point.MET, number)};")

    def _skip_if_idle(self, scope: Scope) -> None:
        """Follows code in which every active lane may have jumped away."""
        self._code.line(f"if (!{self._ref(ACTIVE)}) goto {scope.when_idle};")

    def _if_any_active(self, block: d.Block, end: str, scope: Scope) -> None:
        with self._code.braces(f"if ({self._ref(ACTIVE)})"):
            self.block(block, scope._replace(when_idle=end))
        self._code.label(end)

    def _set(self, step: d.Set) -> None:
        if step in self._plan.kernel.partial_sets:
            self._lanes.assign_active(step.variable, step.value)
        else:  # no inactive lane will read the variable
            self._lanes.assign(step.variable, step.value)

    def _check(self, check: d.Check, scope: Scope) -> None:
        self._code.label(self._label(Point.CHECK, check.site))
        self._checks.check_active(check)

    def _divergent_branch(self, branch: d.Branch, number: int, scope: Scope) -> None:
        """Runs each arm in turn, with the lanes that take that arm."""
        code, active, taken = self._code, self._ref(ACTIVE), self._ref(TAKEN)
        code.assign(taken, self._lanes.mask_where(branch.condition))
        code.label(self._label(Point.IF, number))
        waiting = self._ref(names.waiting(number))
        code.assign(waiting, f"{active} & ~{taken}")
        code.line(f"{active} &= {taken};")
        self._if_any_active(branch.then, self._label(Point.ELSE, number), scope)
        if branch.otherwise:
            code.line(f"{taken} = {active}, {active} = {waiting}, {waiting} = {taken};")  # a swap
            self._if_any_active(branch.otherwise, self._label(Point.END, number), scope)
        code.line(f"{active} |= {waiting};")
        self._go_unmasked_if_reconverged(number, scope)
        if _has_jump((branch,)):
            self._skip_if_idle(scope)

    def _loop(self, loop: _Loop, number: int, scope: Scope) -> None:
        self._initialise(loop, number)
        # The lanes may reconverge inside the loop, and go on in the unmasked copy of it.
        proofs = self._prepare_unmasked(loop, number) if self._has_unmasked_copy else ()
        diverges = loop in self._plan.kernel.divergent_loops
        with self._iterating(loop, number, scope, proofs) as inside:
            if diverges:
                self._divergent_iteration(loop, number, inside)
            else:
                self._test_uniform_exit(loop, number)
                self._loop_body(loop, number, inside)
        if diverges:
            self._code.assign(self._ref(ACTIVE), self._ref(names.left(number)))
        self._go_unmasked_if_reconverged(number, scope)
        if diverges and _has_jump(loop.body):
            self._skip_if_idle(scope)

    def _test_uniform_exit(self, loop: _Loop, number: int) -> None:
        if isinstance(loop, d.Repeat):
            self._test_uniform_count(loop, number)
        elif loop.ends_on_fault:
            any_faulted = f"{self._ref(ACTIVE)} & {self._ref(FAULTED)}"
            self._code.line(f"if ({any_faulted}) goto {self._label(Point.END, number)};")

    def _divergent_iteration(self, loop: _Loop, number: int, scope: Scope) -> None:
        code, active = self._code, self._ref(ACTIVE)
        if staying := self._staying(loop):
            taken, left = self._ref(TAKEN), self._ref(names.left(number))
            code.line(f"{taken} = {staying}, {left} |= {active} & ~{taken}, {active} &= {taken};")
        code.line(f"if (!{active}) goto {self._label(Point.END, number)};")
        self._if_any_active(loop.body, self._label(Point.NEXT, number), scope)
        skipping = self._ref(names.skipping(number))
        code.line(f"{active} |= {skipping}, {skipping} = 0;")

    def _staying(self, loop: _Loop) -> str | None:
        """The lanes that may start another iteration, or None if the loop has no test."""
        if isinstance(loop, d.Forever):
            return f"~{self._ref(FAULTED)}" if loop.ends_on_fault else None
        if self._plan.values.is_uniform(loop.count):
            counter, count = self._lanes.operand(loop.counter), self._lanes.operand(loop.count)
            return f"{counter} < {count} ? FR_ALL : 0"
        return self._lanes.mask_below(loop.counter, loop.count)

    def _barrier(self, number: int, scope: Scope) -> None:
        barriers.pause(self._plan, self._code, number)
        self._go_unmasked_if_reconverged(number, scope)

    def _call(self, piece: Piece, scope: Scope) -> None:
        """Prints a piece as a function of its own, and calls it from the entry."""
        callee = self._unit.add_piece()
        inside = Scope(loop=scope.loop, in_piece=True, loop_is_in_caller=True)
        unmasked_if = _reconverged(callee) if piece.has_unmasked_copy else None
        print_body(self._plan, self._unit, callee, piece.steps, inside, unmasked_if)
        callee.line("return 0;")

        exit_code = self._ref(TAKEN)
        self._code.assign(exit_code, names.piece_call(len(self._unit.pieces)))
        if not _has_jump(piece.steps):
            return
        self._skip_if_idle(scope)
        if scope.loop:
            for keyword, value in _PIECE_EXITS.items():
                with self._code.braces(f"if ({exit_code} == {value})"):
                    self._jump(keyword, scope)


def _reconverged(code: Function) -> str:
    return f"{code.ref(ACTIVE)} == FR_ALL && !{code.ref(FAULTED)}"
