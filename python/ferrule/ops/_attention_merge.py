"""The dispatch that follows any attention kernel that splits its keys."""

from ferrule._runtime.arrays import Tensor
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import AttentionProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._tile_attention import LONE_ROWS, merge


def merge_dispatch(
    p: AttentionProblem, partials: Tensor, limit: RowLimit, takes: str
) -> GroupDispatch:
    """Combines `partials` into `p.out`."""
    (_, count, heads, dim), (queries, splits, _) = p.q.shape, partials.shape
    each = 8 if splits <= 8 else 32
    kernel = merge.specialize(
        each=each,
        only_lone_rows=takes == LONE_ROWS,
        masked=p.mask is not None,
        limited=limit.limited,
        workgroup_size=32 * ceil_div(splits, each),
    )
    args = [partials, p.out, p.sequences_or_absent(), limit.rows, count, heads]
    return GroupDispatch(kernel, args, (queries, ceil_div(dim, 32)))
