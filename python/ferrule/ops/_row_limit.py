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

A kernel may trust `rows` to be from 0 to `count`. The host checks a Param when it is given a value.
"""

from dataclasses import dataclass
from typing import Any

from ferrule._lang import intrinsics as fr
from ferrule._lang.kernel import Kernel, func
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
    def certain(self) -> int:
        """The rows that every call uses. Only these can be checked against a start position."""
        return 0 if self.limited else self.count

    def applied_to(self, kernel: Kernel) -> Kernel:
        """`kernel` with its constant `limited` set."""
        return kernel.specialize(limited=self.limited)

    def over_elements(self, kernel: Kernel, tensors: list[Tensor]) -> GroupDispatch:
        """Dispatches a kernel that loops over `own_elements`, of the last of `tensors`.

        The kernel's parameters are the tensors, and then `rows` and `width`.
        """
        out = tensors[-1]
        size, most_groups = (32, 128) if out.device._traits.serial_workgroups else (256, 1024)
        args = [*tensors, self.rows, out.size // max(self.count, 1)]
        groups = min(ceil_div(out.size, _LEAST_SHARE), most_groups)
        kernel = kernel.specialize(workgroup_size=size, checked=False)
        return GroupDispatch(kernel, args, max(groups, 1))


def row_limit(plan: Plan, rows: Scalar | None, count: int) -> RowLimit:
    """Checks an op's `rows` against the `count` rows that its tensors have."""
    if rows is None:
        return RowLimit(count, count)
    rule = f"0 to {count}, the rows that the tensors have"
    plan.check.integer_at_replay("rows", rows, 0, count, rule)
    return RowLimit(rows, count)


@func
def live_rows(rows: Any, count: Any, limited: bool) -> Any:
    """The number of rows to compute. It is uniform."""
    return rows if limited else count


@func
def is_past_limit(rows: Any, limited: bool) -> Any:
    """Whether this workgroup has nothing to do, in a grid whose first axis counts the rows."""
    return limited and fr.group_id() >= rows


@func
def own_elements(rows: Any, width: Any) -> Any:
    """This thread's first flat index, and the end of its workgroup's share of the live rows.

    The shares follow the limit, so a grid of a fixed size has few idle workgroups.
    """
    size = rows * width
    share = (size // (fr.group_count() * _LEAST_SHARE) + 1) * _LEAST_SHARE
    first = fr.group_id() * share
    return first + fr.local_id(), min(first + share, size)
