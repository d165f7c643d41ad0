"""Uniformity analysis: which values are the same in all threads, or count up with the lane.

Validation uses the result to refuse a barrier, or a SIMD or tile operation, that only some threads
reach. The CPU emitter uses it to keep a uniform value in a scalar, and to make a contiguous access
one vector load or store.

A value's uniformity follows from its operands', starting at the thread ids. A variable also becomes
varying if it is assigned under divergent control flow, and a loop becomes divergent if only some
threads jump out of it. Either can affect earlier steps of a loop, so the analysis starts from the
best case and repeats until nothing changes.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import assert_never

from ferrule._dtypes import is_integer
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir._descriptor import SIMD_WIDTH, Uniformity
from ferrule.ir._nodes import Const, error_at

_CONSECUTIVE = (Uniformity.ALIGNED, Uniformity.CONTIGUOUS)


def analysed(kernel: d.KernelDescriptor) -> d.KernelDescriptor:
    """`kernel` with the analysis's results. Raises `ProgramError` for a divergent collective."""
    group = kernel.workgroup_size if kernel.cooperative else None
    analysis = _Analysis((*kernel.prologue, *kernel.body), group, kernel.lockstep)
    if analysis.divergent:
        raise _divergence_error(kernel, analysis.divergent)
    if analysis.varying:
        raise error_at(
            kernel.locations[analysis.varying],
            "a number that is used with a tile must be the same in every thread of the workgroup, "
            "but this one may differ; compute it from fr.group_id, or use fr.tile_index",
        )
    return replace(
        kernel,
        uniformities=analysis.uniformities,
        partial_sets=frozenset(analysis.partial_sets),
        loop_uniformities=analysis.loop_uniformities,
        divergent_loops=frozenset(analysis.divergent_loops),
    )


def _divergence_error(kernel: d.KernelDescriptor, step: d.Step) -> ProgramError:
    if isinstance(step, d.Sync):
        what, who = "a barrier", "the workgroup"
    elif _is_on_tiles(step):
        what, who = "a tile operation", "the workgroup"
    else:
        what, who = "a SIMD operation", "a SIMD group"
    return error_at(
        kernel.locations[step],
        f"{what} must be reached by every thread of {who}, but here some may skip it; "
        "move it out of the branch or loop, and do not return before it",
    )


def _is_on_tiles(step: d.Step) -> bool:
    """Before fusion, elementwise work on tiles is in the steps that scalars use too."""
    if isinstance(step, d.Compute):
        return isinstance(step.result, d.Tile)
    if isinstance(step, d.Declare | d.Set):
        return isinstance(step.variable, d.Tile)
    return isinstance(step, d.TileStep)


def _combined(uniformities: Iterable[Uniformity]) -> Uniformity:
    """The uniformity of an arbitrary function of values that have these uniformities."""
    worst = max(uniformities, default=Uniformity.GROUP)
    return worst if worst.is_uniform else Uniformity.VARYING


def _join(a: Uniformity, b: Uniformity) -> Uniformity:
    """The uniformity of a variable that holds an `a` at one time and a `b` at another."""
    return max(a, b) if a.is_uniform == b.is_uniform else Uniformity.VARYING


@dataclass
class _Control:
    """An enclosing branch or loop, and the uniformity of the decision to enter or repeat it."""

    uniformity: Uniformity
    loop: d.Repeat | d.Forever | None = None  # None for a branch


class _Analysis:
    """Constructing one runs the analysis. `KernelDescriptor` describes the results."""

    def __init__(self, block: d.Block, group: tuple[int, int, int] | None, lockstep: int) -> None:
        """`group` is the workgroup size, or None if a dispatch may choose another."""
        self.uniformities: dict[d.Value, Uniformity] = {}
        self.loop_uniformities: dict[d.Forever, Uniformity] = {}
        self.partial_sets: set[d.Set] = set()
        self.divergent_loops: set[d.Repeat | d.Forever] = set()
        self.divergent: d.Step | None = None  # a collective step that some threads may skip
        self.varying: d.Step | None = None  # a step on tiles whose scalars may differ by thread
        self._group, self._lockstep = group, lockstep
        self._exits: dict[d.Step, Uniformity] = {}  # by loop: its least uniform jump
        self._multiples_of_width: set[d.Value] = set()
        self._control: list[_Control] = []  # around the current step, outermost first
        self._depths: dict[d.Value, int] = {}  # by variable: `len(_control)` at its declaration
        self._users: dict[d.Operand, list[d.Compute | d.Declare | d.Set]] = {}  # by operand
        self._changed = True
        while self._changed:
            self._changed = False
            self._returned = Uniformity.GROUP  # the least uniform return so far in this pass
            self._block(block)
            if self._changed and not self._users:
                self._find_users(block)

    def _find_users(self, block: d.Block) -> None:
        for step in d.walk(block):
            if isinstance(step, d.Compute | d.Declare | d.Set) and not _is_on_tiles(step):
                for operand in d.inputs_of(step):
                    self._users.setdefault(operand, []).append(step)

    def _of(self, operand: d.Operand) -> Uniformity:
        is_shared = isinstance(operand, Const | d.Tile)
        return Uniformity.GROUP if is_shared else self.uniformities[operand]  # type: ignore[index]

    def _is_multiple(self, operand: d.Operand) -> bool:
        """Whether an operand is known to be a multiple of SIMD_WIDTH."""
        if isinstance(operand, Const):
            return is_integer(operand.dtype) and operand.bits % SIMD_WIDTH == 0
        return operand in self._multiples_of_width

    def _divergence(self, depth: int = 0) -> Uniformity:
        """How uniformly threads get here, from inside the `depth` outermost `_Control`s."""
        return _combined(control.uniformity for control in self._control[depth:])

    def _block(self, block: d.Block) -> None:
        for step in block:
            if _is_on_tiles(step):
                self._require_convergence(step, Uniformity.GROUP)
                if _combined(map(self._of, d.inputs_of(step))) is not Uniformity.GROUP:
                    self.varying = self.varying or step
                continue
            match step:
                case d.Compute(result, op):
                    self.uniformities[result] = self._compute(step)
                    if op.startswith("simd_"):
                        self._require_convergence(step, Uniformity.SIMD)
                case d.Declare(variable, value):
                    self._depths[variable] = len(self._control)
                    self._widen(variable, self._of(value))
                case d.Set():
                    self._set(step)
                case d.Read(results, place):
                    self.uniformities.update(dict.fromkeys(results, self._loaded(place)))
                case d.Atomic(result):
                    self.uniformities[result] = Uniformity.VARYING
                case d.Branch(condition, then, otherwise):
                    self._nested(_Control(_combined([self._of(condition)])), then + otherwise)
                case d.Repeat(counter, count):
                    self.uniformities[counter] = Uniformity.GROUP
                    self._loop(step, self._of(count))
                case d.Forever():
                    self._loop(step, Uniformity.GROUP)
                case d.Jump(keyword):
                    self._jump(keyword)
                case d.Sync():
                    self._require_convergence(step, Uniformity.GROUP)
                case d.Check() | d.Write() | d.Prefetch() | d.Print() | d.TileStep():
                    pass
                case _:
                    assert_never(step)

    def _set(self, step: d.Set) -> None:
        # Only control flow inside the variable's scope matters: a thread that skipped the
        # declaration has no old value to keep.
        control = self._divergence(self._depths[step.variable])
        if control.is_uniform:
            self._widen(step.variable, max(self._of(step.value), control))
        else:
            self._widen(step.variable, Uniformity.VARYING)
            self.partial_sets.add(step)

    def _loaded(self, place: d.Place) -> Uniformity:
        if place.array.space is d.Space.LOCAL:  # each thread has its own copy
            return Uniformity.VARYING
        # The checks count too, since a thread that fails one reads 0.
        indices = (place.index, *(check.index for check in place.checks))
        return _combined(map(self._of, indices))

    def _nested(self, control: _Control, block: d.Block) -> None:
        self._control.append(control)
        self._block(block)
        self._control.pop()

    def _loop(self, loop: d.Repeat | d.Forever, trips: Uniformity) -> None:
        uniformity = _combined([trips, self._exits.get(loop, Uniformity.GROUP)])
        if not uniformity.is_uniform:
            self.divergent_loops.add(loop)
        if isinstance(loop, d.Forever):
            self.loop_uniformities[loop] = max(uniformity, self._divergence(), self._returned)
        self._nested(_Control(uniformity, loop), loop.body)

    def _jump(self, keyword: str) -> None:
        """Notes how uniformly threads jump out of the innermost loop, or all for a return."""
        if keyword == "return":
            self._returned = max(self._returned, self._divergence())
        for depth in reversed(range(len(self._control))):
            loop = self._control[depth].loop
            if loop is None:
                continue
            uniformity = self._divergence(depth + 1)
            if uniformity > self._exits.get(loop, Uniformity.GROUP):
                self._exits[loop] = uniformity
                self._changed = True
            if keyword != "return":
                break

    def _widen(self, variable: d.Value, uniformity: Uniformity) -> None:
        """Notes that `variable` may hold a value of this uniformity."""
        before = self.uniformities.get(variable)
        self.uniformities[variable] = uniformity if before is None else _join(before, uniformity)
        if before is not None and self.uniformities[variable] is not before:
            self._changed = True
            self._propagate(variable)

    def _propagate(self, widened: d.Value) -> None:
        """Updates at once every value that is computed from `widened`, even at an earlier step.

        A loop that shifts n variables, as in `a = b; b = c; ...`, would otherwise take n passes.
        """
        pending = [widened]
        while pending:
            for step in self._users.get(pending.pop(), ()):
                if isinstance(step, d.Compute):
                    target, uniformity = step.result, self._compute(step)
                else:
                    target = step.variable
                    uniformity = _join(self.uniformities[target], self._of(step.value))
                if uniformity is not self.uniformities[target]:
                    self.uniformities[target] = uniformity
                    pending.append(target)

    def _require_convergence(self, step: d.Step, scope: Uniformity) -> None:
        """Reports `step` unless the whole workgroup or SIMD group reaches it together."""
        if max(self._divergence(), self._returned) > scope:
            self.divergent = self.divergent or step

    def _compute(self, step: d.Compute) -> Uniformity:
        op = step.op
        inputs = [self._of(operand) for operand in step.operands]
        if op == "lane_id":
            return Uniformity.ALIGNED
        if op in ("local_id", "global_id"):
            return self._thread_id(op, _last_constant(step) or 0)
        if op == "simd_shuffle":  # uniform if the value is, or if all lanes read the same lane
            return min(_combined(inputs[:1]), max(Uniformity.SIMD, _combined(inputs[1:])))
        if op.startswith("simd_"):
            return min(_combined(inputs), Uniformity.SIMD)
        if op == "copy":
            return inputs[0]
        if op in ("lt", "ge", "gt", "le") and self._splits_between_simd_groups(step, inputs):
            return Uniformity.SIMD
        if is_integer(step.result.dtype):
            return self._integer_arithmetic(step, inputs)
        return _combined(inputs)

    def _splits_between_simd_groups(self, step: d.Compute, inputs: list[Uniformity]) -> bool:
        """Whether a comparison is like `fr.local_id() < 32`, on which a SIMD group agrees."""
        aligned, bound = (0, 1) if step.op in ("lt", "ge") else (1, 0)
        return (
            inputs[aligned] is Uniformity.ALIGNED
            and inputs[bound].is_uniform
            and self._is_multiple(step.operands[bound])
        )

    def _integer_arithmetic(self, step: d.Compute, inputs: list[Uniformity]) -> Uniformity:
        """Follows `base + lane` through the operations that keep that form or remove the lane."""
        op = step.op
        multiples = [self._is_multiple(operand) for operand in step.operands]
        if (op == "mul" and any(multiples)) or (op in ("add", "sub", "convert") and all(multiples)):
            self._multiples_of_width.add(step.result)
        if op == "add" and min(inputs).is_uniform and max(inputs) in _CONSECUTIVE:
            return max(inputs) if any(multiples) else Uniformity.CONTIGUOUS
        if not inputs or inputs[0] not in _CONSECUTIVE:
            return _combined(inputs)

        is_aligned = inputs[0] is Uniformity.ALIGNED
        if op == "sub" and inputs[1].is_uniform:
            return Uniformity.CONTIGUOUS
        if op == "convert":
            # `base + lane` may wrap between two lanes, which are then far apart in a wider type.
            # An aligned value cannot wrap inside a SIMD group.
            widens = step.result.dtype.itemsize > step.operands[0].dtype.itemsize
            if is_aligned or not widens:
                return inputs[0]
        if is_aligned and (constant := _last_constant(step)) is not None:
            # The lane is the low five bits, which a shift or a mask may drop or keep whole.
            if op == "shr" and 1 << constant >= SIMD_WIDTH:
                return Uniformity.SIMD
            if op == "and" and constant % SIMD_WIDTH == 0:
                return Uniformity.SIMD
            if op == "and" and constant % SIMD_WIDTH == SIMD_WIDTH - 1:
                return Uniformity.ALIGNED
        return _combined(inputs)

    def _thread_id(self, op: str, axis: int) -> Uniformity:
        """The uniformity of a local or global id. Threads fill a SIMD group along x first."""
        if self._group is None:
            # The kernel is not cooperative, so it has no barrier or SIMD operation to validate.
            # Only the CPU emitter uses the answer, and its gangs run along x.
            return Uniformity.SIMD if axis else Uniformity.CONTIGUOUS
        x, y, z = self._group
        if self._group[axis] == 1:
            return Uniformity.GROUP
        if x % SIMD_WIDTH == 0:  # a row is a whole number of SIMD groups
            return Uniformity.SIMD if axis else Uniformity.ALIGNED
        if self._lockstep < SIMD_WIDTH:  # a row is a whole number of smaller gangs
            return Uniformity.SIMD if axis else Uniformity.CONTIGUOUS
        if y == z == 1:  # there is one row, but a workgroup may start at any global id
            return Uniformity.ALIGNED if op == "local_id" else Uniformity.CONTIGUOUS
        return Uniformity.VARYING


def _last_constant(step: d.Compute) -> int | None:
    """The bits of a step's last operand, if that is a constant."""
    last = step.operands[-1] if step.operands else None
    return last.bits if isinstance(last, Const) else None
