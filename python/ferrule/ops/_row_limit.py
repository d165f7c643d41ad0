"""`rows=`, which limits an op to its first rows, so that one tape serves any count.

To give an op a limit:

1. The public function takes `rows: int | Param | None = None`, keyword-only, and passes it to its
   planner *by position*. So the count is a `Scalar`, and no part of the plan's key.
2. The planner calls `limit = row_limit(plan, rows, count)`, where `count` is the tensors' rows.
   It checks a start position against `limit.certain` rows, and leaves the rest to a kernel.
3. A kernel takes the parameter `rows: i32` and the constant `limited: bool`. It is dispatched for
   all `count` rows, as `limit.applied_to(kernel)`, with `limit.rows` as that argument. It starts:

       live = live_rows(rows, out.shape[0], limited)
       if limited and fr.group_id() >= live:
           return

   From row `live` on it writes nothing, and loads no id or position. With `rows=None`, `limited` is
   False and the test leaves no code. `is_past_limit` is that test for a workgroup to each row.
4. `packed`, `packed_output`, `launch_rms_norm` and `cast_dispatch` take the limit too.

A Param outside 0 to `count` selects no rows, and fails an `assert`. Only a checked kernel keeps
that, so `applied_to` turns the checks on for a Param. One such kernel in an op is enough, and any
other can stay unchecked with `reports=False`. An op that has no such kernel, as when its kernel is
hand-written, launches `limit.checks()`.
"""

from dataclasses import dataclass
from typing import Any

from ferrule._dtypes import i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.kernel import Kernel, func, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan

_LEAST_SHARE = 256  # a workgroup's share of the elements is a multiple of this


@dataclass(frozen=True)
class RowLimit:
    """How many of an op's `count` rows are in use."""

    rows: Scalar | int  # a kernel's argument, which is `count` if the call gave no limit
    count: int

    @property
    def limited(self) -> bool:
        return isinstance(self.rows, Scalar)

    @property
    def is_param(self) -> bool:
        return isinstance(self.rows, Scalar) and self.rows.is_param

    @property
    def certain(self) -> int:
        """The rows that every call uses. Only these can be checked against a start position."""
        return 0 if self.limited else self.count

    def applied_to(self, kernel: Kernel, *, reports: bool = True) -> Kernel:
        """`kernel` with its constant `limited` set, and checked if it must report a bad Param."""
        if reports and self.is_param:
            return kernel.specialize(limited=True, checked=True)
        return kernel.specialize(limited=self.limited)

    def checks(self) -> list[GroupDispatch]:
        """A dispatch that only reports a bad Param, or nothing for a number."""
        return [GroupDispatch(_check_rows, [self.rows, self.count], 1)] if self.is_param else []

    def over_elements(self, kernel: Kernel, tensors: list[Tensor]) -> GroupDispatch:
        """Dispatches a kernel that loops over `own_elements`, of the last of `tensors`.

        The kernel's parameters are the tensors, and then `rows`, `count` and `width`.
        """
        out = tensors[-1]
        size, most_groups = (32, 128) if out.device._traits.serial_workgroups else (256, 1024)
        args = [*tensors, self.rows, self.count, out.size // max(self.count, 1)]
        groups = min(ceil_div(out.size, _LEAST_SHARE), most_groups)
        kernel = kernel.specialize(workgroup_size=size, checked=self.is_param)
        return GroupDispatch(kernel, args, max(groups, 1))


def row_limit(plan: Plan, rows: Scalar | None, count: int) -> RowLimit:
    """Checks an op's `rows` against the `count` rows that its tensors have."""
    if rows is None:
        return RowLimit(count, count)
    plan.check.integer("rows", rows, 0, count, f"0 to {count}, the rows that the tensors have")
    limit = RowLimit(rows, count)
    if not count:  # the op's own grids are empty
        plan.launch(*limit.checks())
    return limit


@func
def live_rows(rows: Any, count: Any, limited: bool) -> Any:
    """The number of rows to compute, from 0 to `count`. It is uniform."""
    if not limited:
        return count
    fits = rows >= 0 and rows <= count
    assert fits, "rows must be from 0 to the number of rows that the op's tensors have"
    return rows if fits else 0


@func
def is_past_limit(rows: Any, limited: bool) -> Any:
    """Whether this workgroup has nothing to do, in a grid whose first axis counts the rows."""
    return limited and fr.group_id() >= live_rows(rows, fr.group_count(), limited)


@func
def own_elements(rows: Any, count: Any, width: Any) -> Any:
    """This thread's first flat index, and the end of its workgroup's share of the live rows.

    The shares follow the limit, so a grid of a fixed size has few idle workgroups.
    """
    size = live_rows(rows, count, True) * width
    share = (size // (fr.group_count() * _LEAST_SHARE) + 1) * _LEAST_SHARE
    first = fr.group_id() * share
    return first + fr.local_id(), min(first + share, size)


@op_kernel(workgroup_size=32)
def _check_rows(rows: i32, count: i32) -> None:
    live_rows(rows, count, True)
