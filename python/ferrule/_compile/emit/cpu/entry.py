"""The body of `fr_main`: the loops that take gangs through workgroups `fr_first` to `fr_end`."""

from __future__ import annotations

from contextlib import ExitStack

from ferrule._compile.emit.cpu import barriers, names
from ferrule._compile.emit.cpu.checks import Checks, Proof
from ferrule._compile.emit.cpu.control import Scope, print_body
from ferrule._compile.emit.cpu.functions import Unit
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.memory import forget_rows
from ferrule._compile.emit.cpu.names import GROUP, THREAD
from ferrule._compile.emit.cpu.plan import Plan, ids_along_x, sees_group_edges
from ferrule._compile.emit.printer import has_assertions
from ferrule.ir import _descriptor as d


def print_entry(plan: Plan, unit: Unit) -> None:
    """Fills in `unit.entry`, and adds the pieces that the entry calls."""
    _Entry(plan, unit).print()


def _prologue(kernel: d.KernelDescriptor, *, per_gang: bool) -> tuple[d.Compute, ...]:
    """With `per_gang`, the steps that read ids or the workgroups' count or size, which each gang
    runs. Otherwise the steps that read the arguments, which run once."""
    steps = []
    for step in kernel.prologue:
        assert isinstance(step, d.Compute)
        if step.op.endswith(("_id", "_count", "_size")) == per_gang:
            steps.append(step)
    return tuple(steps)


class _Entry:
    def __init__(self, plan: Plan, unit: Unit) -> None:
        self._plan, self._kernel, self._unit, self._code = plan, plan.kernel, unit, unit.entry
        self._lanes, self._checks = Lanes(plan, unit.entry), Checks(plan, unit.entry)

    def print(self) -> None:
        self._global_and_shared_arrays()
        forget_rows(self._plan, self._code)
        for step in _prologue(self._kernel, per_gang=False):
            self._lanes.compute(step)
        self._code.line(f"FrGroup {GROUP} = fr_group_at(fr_block, fr_first);")
        if tiles := self._plan.tiles:
            self._code.assign(self._code.ref(names.TILES), names.TILE_BYTES)
            if tiles.uses_amx:
                self._code.line("fr_amx_configure();")
            self._cooperative()
            if tiles.uses_amx:
                self._code.line("fr_amx_release();")
        elif self._kernel.cooperative:
            self._cooperative()
        else:
            self._independent()

    def _global_and_shared_arrays(self) -> None:
        code = self._code
        for array in self._kernel.arrays:
            if array.space is d.Space.LOCAL:
                continue
            pointer, storage = code.ref(names.pointer(array)), array.storage.name
            if array.space is d.Space.GLOBAL:
                code.assign(pointer, f"({storage}*){self._lanes.word(array.word)}")
            elif array.is_dynamic:
                code.assign(pointer, f"FR_DYNAMIC_SHARED({self._lanes.word(array.word)})")
                # Like FR_ON_STACK's asm, this hides that the elements are uninitialised.
                code.line(f'__asm__("" : "+r"({pointer}));')
            else:
                code.line(f"FR_ON_STACK({storage}, {names.elements(array)}, {array.count});")
                code.assign(pointer, names.elements(array))

    def _run_gang(self, active: str, all_active: str, proofs: tuple[Proof, ...] = ()) -> None:
        """Runs the kernel's body with the mask `active`.

        The condition `all_active` holds only if that mask has every lane and the proofs hold.
        """
        plan, code = self._plan, self._code
        code.assign(code.ref(names.ACTIVE), active)
        for array in self._kernel.arrays:
            if array.space is d.Space.LOCAL:
                start = f"{THREAD} * {array.count}" if plan.gangs > 1 else "0"
                code.assign(code.ref(names.pointer(array)), f"{names.elements(array)} + {start}")
        for step in _prologue(self._kernel, per_gang=True):
            self._lanes.compute(step)
        if has_assertions(self._kernel):
            self._note_position()
        elif plan.tiles:
            code.assign(code.ref(names.FIRST_THREAD), THREAD)
        if plan.gangs > 1:
            barriers.resume_if_started(code)
        code.assign(code.ref(names.FAULTED), "0")
        unmasked_if = None if plan.is_cut else all_active
        print_body(plan, self._unit, code, self._kernel.body, Scope(proofs), unmasked_if)

    def _note_position(self) -> None:
        """Copies the gang's position for a failed assertion. Unless a piece reads the copies, the C
        compiler makes them only on the way to a failure."""
        code = self._code
        if self._kernel.cooperative:
            origin = [f"(u64){GROUP}.id[{axis}] * {GROUP}.size[{axis}]" for axis in range(3)]
            code.assign(code.ref(names.FIRST_THREAD), THREAD)
        else:
            origin = [code.ref(names.X), names.Y, names.Z]
        for variable, value in zip(names.ORIGIN, origin, strict=True):
            code.assign(code.ref(variable), value)

    def _cooperative(self) -> None:
        """A kernel whose threads cooperate runs in whole workgroups of a fixed size."""
        plan, code = self._plan, self._code
        last_is_partial = plan.threads % plan.gang != 0
        active = f"fr_first_lanes({plan.threads} - {THREAD})" if last_is_partial else "FR_ALL"
        each_gang = f"for (u32 {THREAD} = 0; {THREAD} < {plan.threads}; {THREAD} += FR_GANG)"
        with (
            code.braces(f"for (; fr_first < fr_end; ++fr_first, fr_advance(&{GROUP}, 1))"),
            barriers.taking_turns(plan, code, each_gang)
            if plan.gangs > 1
            else code.braces(each_gang),
        ):
            self._run_gang(active, f"{code.ref(names.ACTIVE)} == FR_ALL")

    def _independent(self) -> None:
        """Any other kernel runs at any workgroup size, and the grid may end inside a workgroup.

        Each pass of the outer loop takes `n` workgroups that adjoin along x, row by row.
        """
        code = self._code
        rest_of_row = f"fr_min(fr_end - fr_first, {GROUP}.count[0] - {GROUP}.id[0])"
        with ExitStack() as loops:
            advance = f"fr_first += n, fr_advance(&{GROUP}, n)"
            loops.enter_context(code.braces(f"for (u64 n; fr_first < fr_end; {advance})"))
            code.assign("n", "1" if sees_group_edges(self._kernel) else rest_of_row)
            for axis, at in (2, names.Z), (1, names.Y):
                bounds = (
                    f"{at} = (u64){GROUP}.id[{axis}] * {GROUP}.size[{axis}], "
                    f"{at}_stop = fr_stop(fr_block, &{GROUP}, {axis}, 1)"
                )
                loops.enter_context(code.braces(f"for (u64 {bounds}; {at} < {at}_stop; ++{at})"))
            self._row()

    def _row(self) -> None:
        """Runs gangs along x. Those below `x_whole` have every lane, and start unmasked."""
        code, x = self._code, self._code.ref(names.X)
        code.line(
            f"const u64 x_start = (u64){GROUP}.id[0] * {GROUP}.size[0], "
            f"x_stop = fr_stop(fr_block, &{GROUP}, 0, n);"
        )
        code.assign(x, "x_start")
        proofs = () if self._plan.is_cut else self._prove_row()
        unless_unproven = "".join(f"!{code.ref(proof.flag)} ? 0 : " for proof in proofs)
        code.line(f"const u64 x_whole = {unless_unproven}x_stop - (x_stop - x_start) % FR_GANG;")
        # The loop's test starts with the same condition as the choice of a copy, so the compiler
        # merges the two, and a whole gang takes a single branch.
        whole = f"FR_LIKELY({x} < x_whole)"
        with code.braces(f"for (; {whole} || {x} < x_stop; {x} += FR_GANG)"):
            self._run_gang(f"{whole} ? FR_ALL : fr_first_lanes(x_stop - {x})", whole, proofs)

    def _prove_row(self) -> tuple[Proof, ...]:
        """Hoists checks such as that of `a[global_id()]` out of the loop along x."""
        kernel = self._kernel
        steps = _prologue(kernel, per_gang=True) + kernel.body
        hoisted = self._checks.hoist(steps, ids_along_x(kernel, "global_id", "local_id"))
        if not hoisted.checks:
            return ()
        proof = self._checks.prove(
            names.ROW_PROVEN,
            hoisted,
            names.X,
            first="x_start",
            second="x_start + FR_GANG",
            trips="(x_stop - x_start) / FR_GANG",
        )
        return (proof,)
