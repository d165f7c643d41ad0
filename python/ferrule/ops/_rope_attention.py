"""Self-attention from a joint projection: RoPE, the store to the KV cache, and attention."""

from ferrule._core import CommandBuffer, Param
from ferrule._runtime.arrays import Tensor
from ferrule.ops._attention import check_heads, check_options, launch_checked_attention
from ferrule.ops._choice import FAST_ROPE_ATTENTION, tuned_on
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned
from ferrule.ops._positions import HeadNorms, check_projection, launch_rope_kv_store
from ferrule.ops._tuned_attention import launch_tuned_rope_attention


def rope_attention(
    cb: CommandBuffer,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: int | Param | Tensor = 0,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float | Param = 1e-5,
    scale: float | Param | None = None,
    window: int | None = None,
    page_table: Tensor | None = None,
    sequence: Tensor | None = None,
    rows: int | Param | None = None,
    precision: str = "exact",
) -> None:
    """`rope_kv_store` and then `attention`, which a decode step may run as one dispatch.

    Args:
        cb: The command buffer to record into.
        qkv, cos, sin: As for `rope_kv_store`.
        k_cache, v_cache: As for `attention`, without a batch axis. The new rows are stored there.
        out: Floats of shape (rows, heads, head_dim). No output may overlap another, or an input.
        position: As for `rope_kv_store`.
        q_norm, k_norm: Floats of one type and of shape (head_dim,), both or neither. Each query
            head and key head goes through `rms_norm` with these weights before it is rotated.
        eps: Of those norms.
        scale, window, page_table, rows, precision: As for `attention`.
        sequence: As for `attention`. Where row `r` is sequence `r` by default, no row may see the
            place to which another row is stored.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If `position` is a
            `Param` and out of range, or a position, sequence or page in a tensor is, the submission
            fails with `KernelError`.

    Example:
        One head of each kind. The first token sees only itself, so the result is its value.

        >>> qkv, out = dev.tensor([[[1.0, 0.0], [0.0, 1.0], [5.0, 7.0]]]), dev.empty((1, 1, 2))
        >>> cos, sin = dev.ones((8, 1)), dev.zeros((8, 1))
        >>> k_cache, v_cache = dev.zeros((2, 1, 8, 2))
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.rope_attention(cb, qkv, cos, sin, k_cache, v_cache, out)
        >>> out.tolist(), k_cache[0, 0].tolist()
        ([[[5.0, 7.0]]], [0.0, 1.0])
    """
    _record(
        cb,
        qkv,
        cos,
        sin,
        k_cache,
        v_cache,
        out,
        position,
        q_norm,
        k_norm,
        eps,
        scale,
        page_table,
        sequence,
        rows,
        window=window,
        precision=precision,
    )


@planned("rope_attention")
def _record(
    plan: Plan,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: Scalar | Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: Scalar,
    scale: Scalar | None,
    page_table: Tensor | None,
    sequence: Tensor | None,
    rows: Scalar | None,
    *,
    window: int | None,
    precision: str,
) -> None:
    check, norms = plan.check, None
    if q_norm is not None and k_norm is not None:  # inputs are checked before outputs
        check.input("q_norm", q_norm, "head_dim")
        check.input("k_norm", k_norm, q_norm.shape, [q_norm.dtype])
        norms = HeadNorms(q_norm, k_norm, eps)
    elif q_norm is not k_norm:
        raise check.error("only one of q_norm and k_norm is given; give both or neither")
    check.number("eps", eps, least=0)
    p = check_projection(
        plan, qkv, cos, sin, k_cache, v_cache, position, page_table, sequence, rows
    )._replace(norms=norms)
    _, heads, dim = p.query_shape
    if norms:
        check.input("q_norm", norms.q, (dim,))
    check.input("v_cache", v_cache, None, [k_cache.dtype])
    check_heads(check, heads, len(k_cache), dim)
    check.output("out", out, p.query_shape)
    check_options(check, scale, True, window, precision)
    factor = dim**-0.5 if scale is None else scale
    if launch_tuned_rope_attention(plan, p, out, factor, window):
        return
    fuse = tuned_on(plan, FAST_ROPE_ATTENTION)
    if fuse and precision == "fast" and (fused := fuse(p, out, factor, window)):
        plan.launch(fused)
        return
    # Only "fast" may round the queries, and attention would round them in this way.
    rounds = precision == "fast" and not plan.device._traits.serial_workgroups
    q = plan.scratch(p.query_shape, k_cache.dtype if rounds else cos.dtype)
    launch_rope_kv_store(plan, p, q)
    launch_checked_attention(
        plan, q, k_cache, v_cache, out, p.places, scale=scale, window=window, precision=precision
    )
