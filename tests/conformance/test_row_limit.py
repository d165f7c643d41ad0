"""`rows=` on the ops that are not products or attention."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import SENTINEL, assert_close, exact, normal

COUNT, WIDTH = 12, 70


def cases(dev):
    """For each op: its inputs, its options, and its result for all rows."""
    a, b = normal(dev, (2, 2, 3, WIDTH)), normal(dev, (WIDTH,))
    x, y = exact(a), exact(b)
    heads, cos, sin = a.reshape(COUNT, 1, WIDTH), *normal(dev, (2, COUNT, WIDTH // 2))
    rows, ids = a.reshape(COUNT, WIDTH), dev.tensor(np.arange(COUNT)[::-1], fr.i32)
    return {
        "add": ((a, b), x + y),
        "mul": ((a, a), x * x),
        "cast": ((a,), x),
        "silu_mul": ((a, a), ref.activate(x, "silu") * x),
        "gelu_mul": ((a, a), ref.activate(x, "gelu") * x),
        "rms_norm": ((a, b), ref.rms_norm(x, y, 1e-5)),
        "layer_norm": ((a, b, b), ref.layer_norm(x, 1e-5) * y + y),
        "softmax": ((a,), ref.softmax(x)),
        "embedding": ((ids, rows), exact(rows)[::-1]),
        "rope": ((heads, cos, sin), ref.rope(exact(heads), exact(cos), exact(sin))),
        "argmax": ((a,), x.argmax(-1).ravel()),
        "sample": ((a[..., 1:],), x[..., 1:].argmax(-1).ravel()),
    }


@pytest.mark.parametrize(
    "op",
    [
        "add",
        "mul",
        "cast",
        "silu_mul",
        "gelu_mul",
        "rms_norm",
        "layer_norm",
        "softmax",
        "embedding",
        "rope",
        "argmax",
        "sample",
    ],
)
def test_one_tape_serves_every_count(dev, op):
    inputs, want = cases(dev)[op]
    options = {"seed": 1, "top_k": 1} if op == "sample" else {}
    out, cb = dev.empty(want.shape, fr.i32 if want.ndim == 1 else fr.f32), dev.command_buffer()
    if op in ("add", "softmax"):  # three strides lie between the rows, so softmax uses scratch
        out = dev.empty((3, 2, 2, WIDTH)).permute(2, 1, 0, 3)
    getattr(ops, op)(cb, *inputs, out, rows=fr.Param("rows"), **options)
    tape = cb.capture()
    for rows in COUNT, 5, 0, -1, COUNT + 1, 2**31 - 1:
        out.write(np.full(want.shape, SENTINEL, out.dtype.dtype))
        if 0 <= rows <= COUNT:
            tape.replay(rows=rows).wait()
        else:
            with pytest.raises(fr.BindError, match=r"rows is -?[0-9]+; it must be 0 to"):
                tape.replay(rows=rows).wait()
        got, live = exact(out).reshape(COUNT, -1), rows if 0 <= rows <= COUNT else 0
        assert_close(got[:live], want.reshape(COUNT, -1)[:live])
        assert (got[live:] == SENTINEL).all()


def test_a_number_of_rows_in_place_and_with_more_than_one_step_for_a_thread(dev):
    x = normal(dev, (700, 513))
    want, cb = exact(x), dev.command_buffer()
    for rows in 1, 699:
        ops.add(cb, x, x, x, rows=rows)
        want[:rows] *= 2
    for rows in -1, 701:
        with pytest.raises(fr.BindError, match=f"rows is {rows}; it must be 0 to 700"):
            ops.add(cb, x, x, x, rows=rows)
    cb.commit()
    assert (exact(x) == want).all()


def test_a_stale_id_is_not_read_and_only_live_rows_must_fit(dev):
    table, ids = normal(dev, (4, WIDTH)), dev.tensor([0, 3, 99], fr.i32)
    out, cb = dev.zeros((5, WIDTH)), dev.command_buffer()
    ops.embedding(cb, ids, table, out, 1, rows=fr.Param("rows"))
    tape = cb.capture()
    tape.replay(rows=1).wait()
    assert (exact(out)[0] == exact(table)[3]).all() and not exact(out)[1:].any()
    with pytest.raises(fr.KernelError, match="99"):
        tape.replay(rows=2).wait()


def test_a_param_keeps_its_bound_inside_another_tape(dev):
    x, inner, outer = dev.ones((3, 2)), dev.command_buffer(), dev.command_buffer()
    ops.add(inner, x, x, x, rows=fr.Param("rows") - 1)
    tape = inner.capture()
    with pytest.raises(fr.BindError, match=r"ops\.add: rows is 4; it must be 0 to 3"):
        outer.execute(tape, rows=5)
    outer.execute(tape, rows=2 * fr.Param("half"))
    tape = outer.capture()
    with pytest.raises(fr.BindError, match=r"rows is -1; it must be 0 to 3"):
        tape.replay(half=0)
    tape.replay(half=1)
    assert x[:, 0].tolist() == [2, 1, 1]
