"""Rotary position embedding (RoPE), and stores to a dense or a paged KV cache."""

from typing import Any, NamedTuple

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32
from ferrule._lang.kernel import Kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _position_kernels as kernels
from ferrule.ops._checks import Checker
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned
from ferrule.ops._row_limit import RowLimit, row_limit

CACHE_AXES = "kv_heads, capacity, head_dim"
PAGED_CACHE_AXES = "kv_heads, pages, page_size, head_dim"
HEAD_AXES = "rows, heads, head_dim"
_FEW_ROWS = 16  # with more, a GPU is bound by its instructions, and so loads vectors


def rope(
    cb: CommandBuffer,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    out: Tensor,
    position: int | Param | Tensor = 0,
    *,
    rows: int | Param | None = None,
) -> None:
    """Rotary position embedding: rotates each row of `x` by the angles of its position.

    Element `i` of a head is paired with element `i + head_dim / 2`, as in transformers' Llama.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (rows, heads, head_dim). `head_dim` is even.
        cos, sin: f32 tensors of shape (positions, head_dim / 2).
        out: Floats with the shape of `x`. It may not overlap an input.
        position: Row `r` has the position `position + r`, which must be less than `positions`. Or
            an i32 tensor of shape (rows,), with each row's position.
        rows: Limits the op to its first rows.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If a `Param` or a
            tensor's element is out of range, the submission fails with `KernelError`.
    """
    _record_rope(cb, x, cos, sin, out, position, rows)


def kv_store(
    cb: CommandBuffer,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: int | Param | Tensor = 0,
    *,
    page_table: Tensor | None = None,
    sequence: Tensor | None = None,
    rows: int | Param | None = None,
) -> None:
    """Stores keys and values in a KV cache: `k_cache[:, position + r] = k[r]`, and so for `v`.

    Args:
        cb: The command buffer to record into.
        k, v: Floats, each of shape (rows, kv_heads, head_dim).
        k_cache, v_cache: Floats, each of shape (kv_heads, capacity, head_dim), or with a
            `page_table` (kv_heads, pages, page_size, head_dim). They may not overlap each other or
            an input.
        position: Row `r` has the position `position + r`, which must lie in the cache. Or an i32
            tensor of shape (rows,), with each row's position. No two rows may go to one place.
        page_table: i32 page numbers, of shape (sequences, pages_per_sequence). Position `p` of
            sequence `s` lies in the page `page_table[s, p // page_size]`, at `p % page_size`.
        sequence: With a `page_table`, an i32 tensor of shape (rows,), with each row's sequence. By
            default row `r` is sequence `r`, or all rows are of the table's only sequence.
        rows: Limits the op to its first rows.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If a `Param`, or a
            position, sequence or page in a tensor, is out of range, the submission fails with
            `KernelError`.
    """
    _record_kv_store(cb, k, v, k_cache, v_cache, position, page_table, sequence, rows)


def rope_kv_store(
    cb: CommandBuffer,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: int | Param | Tensor = 0,
    *,
    page_table: Tensor | None = None,
    sequence: Tensor | None = None,
    rows: int | Param | None = None,
) -> None:
    """`rope` and `kv_store` in one dispatch, on the result of a joint QKV projection.

    The rotated queries go to `q`. The rotated keys and the unchanged values go to the caches.

    Args:
        cb: The command buffer to record into.
        qkv: Floats of shape (rows, heads + 2 * kv_heads, head_dim): the queries, then the keys,
            then the values. `head_dim` is even.
        cos, sin: f32 tensors of shape (positions, head_dim / 2).
        q: Floats of shape (rows, heads, head_dim).
        k_cache, v_cache: As for `kv_store`. None of the three outputs may overlap another or an
            input.
        position: As for `kv_store`. Each row's position must also be less than `positions`.
        page_table, sequence: As for `kv_store`.
        rows: Limits the op to its first rows.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If a `Param`, or a
            position, sequence or page in a tensor, is out of range, the submission fails with
            `KernelError`.
    """
    _record_rope_kv_store(
        cb, qkv, cos, sin, q, k_cache, v_cache, position, page_table, sequence, rows
    )


class Places(NamedTuple):
    """The checked arguments that say where each row belongs."""

    position: Scalar | Tensor
    page_table: Tensor | None
    sequence: Tensor | None
    limit: RowLimit

    def check_within(self, check: Checker, of: str, length: int) -> None:
        if not isinstance(self.position, Tensor):
            check.span("position", self.position, self.limit.certain, of, length)

    @property
    def has_own_sequences(self) -> bool:
        """Whether it is known, without reading a tensor, that no two rows share a sequence."""
        has_several = self.page_table is not None and len(self.page_table) > 1
        return self.sequence is None and (self.limit.count == 1 or has_several)

    def arguments(self, absent: Tensor) -> list[Scalar | Tensor | int]:
        """A kernel's `start`, `positions`, `page_table` and `sequence`."""
        position, table, sequence, _ = self
        return [
            *((0, position) if isinstance(position, Tensor) else (position, absent)),
            absent[None] if table is None else table,
            absent if sequence is None else sequence,
        ]


class HeadNorms(NamedTuple):
    """The weights of the RMS norms that each query head and each key head go through."""

    q: Tensor
    k: Tensor
    eps: Scalar


class Projection(NamedTuple):
    """A checked joint projection, with what turns it into queries and cached keys and values."""

    qkv: Tensor
    cos: Tensor
    sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    places: Places
    norms: HeadNorms | None = None

    @property
    def query_shape(self) -> tuple[int, int, int]:
        count, all_heads, dim = self.qkv.shape
        return count, all_heads - 2 * len(self.k_cache), dim

    def can_fuse_attention(self, out: Tensor) -> bool:
        """Whether no row sees another's new key, and the tensors are contiguous and not empty."""
        _, table, *_ = self.places
        tensors = self.qkv, self.cos, self.sin, self.k_cache, self.v_cache, out, table
        given = (t for t in (*tensors, *(self.norms or ())) if isinstance(t, Tensor))
        return self.places.has_own_sequences and all(t.size and t.is_contiguous for t in given)


@planned("rope")
def _record_rope(
    plan: Plan,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    out: Tensor,
    position: Scalar | Tensor,
    rows: Scalar | None,
) -> None:
    check = plan.check
    count, heads, dim = check.input("x", x, HEAD_AXES)
    limit = row_limit(plan, rows, count)
    places = _check_places(check, position, None, None, limit)
    _check_angles(check, cos, sin, places, dim)
    check.output("out", out, x.shape)
    kernel = limit.applied_to(kernels.rope.specialize(by_row=isinstance(position, Tensor)))
    args = [x, cos, sin, out, *places.arguments(_absent(cos))[:2], limit.rows]
    plan.launch(GroupDispatch(kernel, args, (count, heads)))


@planned("kv_store")
def _record_kv_store(
    plan: Plan,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: Scalar | Tensor,
    page_table: Tensor | None,
    sequence: Tensor | None,
    rows: Scalar | None,
) -> None:
    check = plan.check
    count, kv_heads, dim = check.input("k", k, "rows, kv_heads, head_dim")
    check.input("v", v, k.shape)
    places = _check_places(check, position, page_table, sequence, row_limit(plan, rows, count))
    _check_caches(check, k_cache, v_cache, places)
    check.input("k_cache", k_cache, (kv_heads, *k_cache.shape[1:-1], dim))
    kernel = places.limit.applied_to(kernels.kv_store)
    _launch_store(plan, kernel, [k, v], [k_cache, v_cache], places, (count, kv_heads))


@planned("rope_kv_store")
def _record_rope_kv_store(
    plan: Plan,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: Scalar | Tensor,
    page_table: Tensor | None,
    sequence: Tensor | None,
    rows: Scalar | None,
) -> None:
    p = check_projection(
        plan, qkv, cos, sin, k_cache, v_cache, position, page_table, sequence, rows
    )
    plan.check.output("q", q, p.query_shape)
    launch_rope_kv_store(plan, p, q)


def check_projection(
    plan: Plan,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: Scalar | Tensor,
    page_table: Tensor | None,
    sequence: Tensor | None,
    rows: Scalar | None,
) -> Projection:
    check = plan.check
    count, all_heads, dim = check.input("qkv", qkv, "rows, heads + 2 * kv_heads, head_dim")
    places = _check_places(check, position, page_table, sequence, row_limit(plan, rows, count))
    _check_angles(check, cos, sin, places, dim)
    _check_caches(check, k_cache, v_cache, places)
    kv_heads, *_ = check.input("k_cache", k_cache, (*k_cache.shape[:-1], dim))
    if all_heads < 2 * kv_heads:
        raise check.error(f"qkv has {all_heads} heads; keys and values alone take {2 * kv_heads}")
    return Projection(qkv, cos, sin, k_cache, v_cache, places)


def launch_rope_kv_store(plan: Plan, p: Projection, q: Tensor) -> None:
    count, all_heads, dim = p.qkv.shape
    team_size, width, size = 32, 1, 32
    if count > _FEW_ROWS and dim % 16 == 0 and not plan.device._traits.serial_workgroups:
        team_size, width, size = 4 if dim <= 96 else 8, 8, 256
    kernel = kernels.rope_kv_store.specialize(
        team_size=team_size, width=width, normed=p.norms is not None, workgroup_size=size
    )
    norms = p.norms or (_absent(p.cos), _absent(p.cos), 0.0)
    args, grid = [p.qkv, p.cos, p.sin, *norms, q], ceil_div(count * all_heads, size // team_size)
    _launch_store(plan, kernel, args, [p.k_cache, p.v_cache], p.places, grid)


def _check_places(
    check: Checker,
    position: Scalar | Tensor,
    page_table: Tensor | None,
    sequence: Tensor | None,
    limit: RowLimit,
) -> Places:
    if isinstance(position, Tensor):
        check.input("position", position, (limit.count,), [i32])
    else:
        check.not_on_host("position", position)
    check_page_table(check, page_table, sequence, limit)
    return Places(position, page_table, sequence, limit)


def check_page_table(
    check: Checker, page_table: Tensor | None, sequence: Tensor | None, limit: RowLimit
) -> None:
    if page_table is not None:
        sequences, _ = check.input("page_table", page_table, "sequences, pages_per_sequence", [i32])
        if sequence is not None:
            check.input("sequence", sequence, (limit.count,), [i32])
        elif sequences != 1 and sequences < limit.certain:
            raise check.error(
                f"page_table has {sequences} sequences for {limit.count} rows; "
                "pass `sequence`, with each row's sequence"
            )
    elif sequence is not None:
        raise check.error("sequence needs a page_table, since a dense cache holds one sequence")


def _check_angles(check: Checker, cos: Tensor, sin: Tensor, places: Places, dim: int) -> None:
    if dim % 2:
        raise check.error(f"head_dim is {dim}; it must be even")
    positions, _ = check.input("cos", cos, "positions, head_dim / 2", [f32])
    check.input("cos", cos, (positions, dim // 2))
    check.input("sin", sin, cos.shape, [f32])
    places.check_within(check, "cos and sin", positions)


def _check_caches(check: Checker, k_cache: Tensor, v_cache: Tensor, places: Places) -> None:
    table = places.page_table
    shape = check.output("k_cache", k_cache, CACHE_AXES if table is None else PAGED_CACHE_AXES)
    check.output("v_cache", v_cache, shape)
    if table is None:
        places.check_within(check, "the cache", shape[1])
    else:
        places.check_within(check, "a row of page_table", table.shape[1] * shape[2])


def _launch_store(
    plan: Plan,
    kernel: Kernel,
    first_args: list[Any],
    caches: list[Tensor],
    places: Places,
    grid: int | tuple[int, int],
) -> None:
    paged, limit = places.page_table is not None, places.limit
    kernel = kernel.specialize(by_row=isinstance(places.position, Tensor), paged=paged)
    caches = caches if paged else [cache[:, None] for cache in caches]
    args = [*first_args, *caches, *places.arguments(_absent(first_args[0])), limit.rows]
    plan.launch(GroupDispatch(kernel, args, grid))


def _absent(t: Tensor) -> Tensor:
    """An empty array, which stands in for one that was not given."""
    return t[:0].reshape(0)
