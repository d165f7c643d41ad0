"""The products on tiles: batches, precision="fast", and each way to divide the work."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ops import _tilings
from ops_reference import SENTINEL, assert_close, exact, normal, result

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_tuned_kernels(monkeypatch):
    """The CPU's tuned GEMV would take many of these products."""
    monkeypatch.setenv("FERRULE_TUNED", "0")


@pytest.fixture
def retile(dev, monkeypatch):
    """Changes fields of the device's own tilings, to reach what only other sizes would."""

    def change(**fields):
        own = _tilings.TILINGS[dev.backend]
        monkeypatch.setitem(_tilings.TILINGS, dev.backend, lambda p: own(p)._replace(**fields))

    return change


def product(dev, x, w, dtype=fr.f32, **options):
    shape = (exact(x) @ exact(w).swapaxes(-1, -2)).shape
    return result(dev, lambda cb, out: ops.matmul(cb, x, w, out, **options), shape, dtype)


def kernels(dev, record):
    with dev.profile() as profile, dev.command_buffer(barriers="always") as cb:
        record(cb)
    return [timing.name for timing in profile.timings]


DIVISIONS = {
    "bands": {"rows": 16, "columns": 16, "threads": 32, "band": 2, "splits": 1},
    "weights left": {"rows": 16, "columns": 64, "threads": 128, "weights_left": True, "splits": 1},
    "split": {"rows": 16, "columns": 64, "threads": 128, "weights_left": True, "splits": 3},
}


@pytest.mark.parametrize("division", DIVISIONS)
def test_the_epilogue_and_the_row_limit_in_each_division(dev, retile, division):
    retile(depth=32, **DIVISIONS[division])
    x, (w, up) = normal(dev, (37, 160)), (normal(dev, (70, 160), "int4", seed) for seed in (1, 2))
    bias, total = normal(dev, (140,), "bf16")[::2], normal(dev, (37, 70))
    sums, before = exact(x) @ exact(w).T, exact(total)

    cb = dev.command_buffer()
    options = {"bias": bias, "activation": "gelu", "residual": total, "rows": fr.Param("rows")}
    ops.matmul(cb, x, w, total, **options)
    tape = cb.capture()
    for rows in 0, 19, 37:
        total.write(before.astype(np.float32))
        tape.replay(rows=rows)
        want = before + ref.activate(sums + exact(bias), "gelu")
        assert_close(exact(total)[:rows], want[:rows])
        assert (exact(total)[rows:] == before[rows:]).all()
    with pytest.raises(fr.BindError, match=r"rows is -?[0-9]+; it must be 0 to"):
        tape.replay(rows=38).wait()

    got = result(dev, lambda cb, out: ops.gated_matmul(cb, x, w, up, out), (37, 70))
    assert_close(got, ref.activate(sums, "silu") * (exact(x) @ exact(up).T))


@pytest.mark.parametrize("division", ["weights left", "split"])
def test_integer_sums_and_their_scales_in_each_division(dev, retile, division):
    retile(depth=32, **DIVISIONS[division])
    rng = np.random.default_rng(0)
    a, b = (dev.tensor(rng.integers(-128, 128, shape, np.int8)) for shape in ((19, 77), (77, 70)))
    scales = [dev.tensor(np.float32(2.0) ** rng.integers(-4, 4, n), fr.f32) for n in (19, 70)]
    want, out = exact(a) @ exact(b) * np.outer(*map(exact, scales)), dev.zeros((19, 70))
    cb = dev.command_buffer()
    ops.gemm_i8_dequant(cb, a, b, out, *scales, rows=fr.Param("rows"))
    tape = cb.capture()
    for rows in 3, 19:
        tape.replay(rows=rows)
        assert (exact(out)[:rows] == want[:rows]).all() and not exact(out)[rows:].any()


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((3, 9, 32), (3, 5, 32)),
        ((9, 32), (2, 3, 5, 32)),
        ((32,), (3, 5, 32)),
        ((2, 1, 9, 32), (3, 5, 32)),
        ((2, 3, 4, 1, 32), (2, 3, 1, 5, 32)),
        ((2, 1, 2, 9, 32), (1, 3, 1, 5, 32)),
        ((2, 1, 2, 1, 9, 32), (2, 1, 2, 5, 32)),
        ((9, 32), (1, 1, 5, 32)),
        ((0, 9, 32), (1, 5, 32)),
        ((2, 9, 0), (2, 5, 0)),
    ],
)
def test_leading_axes_broadcast_as_in_numpy(dev, x_shape, w_shape):
    x, w = normal(dev, x_shape), normal(dev, w_shape, seed=1)
    assert_close(product(dev, x, w), exact(x) @ exact(w).swapaxes(-1, -2))


def test_a_batch_of_views_is_one_dispatch(dev):
    qkv, weights = normal(dev, (2, 9, 3, 4, 16)), normal(dev, (2, 4, 9, 9))
    values, out = qkv[:, :, 2].permute(0, 2, 3, 1), dev.zeros((2, 9, 4, 16))
    mixed = out.permute(0, 2, 1, 3)
    assert kernels(dev, lambda cb: ops.matmul(cb, weights, values, mixed)) == ["matmul"]
    assert_close(exact(mixed), exact(weights) @ exact(values).swapaxes(-1, -2))


def test_a_row_limit_counts_through_a_batch_of_quantized_weights(dev):
    x, w = normal(dev, (2, 1, 2, 1, 5, 32)), normal(dev, (2, 1, 2, 7, 32), "int8")
    want = (exact(x) @ exact(w).swapaxes(-1, -2)).reshape(-1, 7)
    for rows in 3, 47:
        got = product(dev, x, w, rows=rows).reshape(-1, 7)
        assert_close(got[:rows], want[:rows])
        assert (got[rows:] == SENTINEL).all()


def test_a_broadcast_may_repeat_the_weights_past_the_limit_on_elements(dev):
    x, w, out = (
        dev.empty((2048, 1, 1, 1024)),
        dev.empty((2, 1024, 1024)),
        dev.empty((2048, 2, 1, 1024)),
    )
    cb = dev.command_buffer()
    ops.matmul(cb, x, w, out)
    assert len(cb.capture()) == 1


def test_leading_axes_that_do_not_broadcast_are_refused(dev):
    with pytest.raises(fr.BindError, match=r"\(2, 4, 8\) and w \(3, 5, 8\).*equal or 1"):
        ops.matmul(
            dev.command_buffer(), dev.empty((2, 4, 8)), dev.empty((3, 5, 8)), dev.empty((2, 4, 5))
        )


def test_an_operand_is_packed_only_if_its_loads_would_be_slow_and_many(dev, retile):
    retile(rows=16, columns=16, threads=32, splits=1, alignment=16)
    x, stored = normal(dev, (64, 36)), normal(dev, (36, 68))
    shifted = normal(dev, (1 + 64 * 36,))[1:].reshape(64, 36)
    for a, b, copies in [
        (x, stored.T, 0),
        (stored.T, x, 0),
        (x[:, 1:], x[:48, :35], 0),
        (x[:, 1:], x[:, :35], 1),
        (shifted, shifted, 2),
    ]:
        out = dev.empty((len(a), len(b)))
        names = kernels(dev, lambda cb: ops.matmul(cb, a, b, out, activation="relu"))  # noqa: B023
        assert len(names) == 1 + copies
        assert_close(exact(out), np.maximum(exact(a) @ exact(b).T, 0))


@pytest.mark.parametrize(
    ("activations", "format", "operand"),
    [("f32", "f32", fr.bf16), ("f32", "f16", fr.f16), ("bf16", "int4", fr.bf16)],
)
@pytest.mark.parametrize("rounds", [False, True], ids=["own", "rounding"])
def test_fast_products_are_within_their_bound(dev, retile, activations, format, operand, rounds):
    if rounds:  # as on a device that gains by it
        retile(operand=operand)
    rows, depth = 67, (96 if ref.is_slow(dev) else 1056) - 3 * (format in ref.DENSE)
    for x, w in [
        (normal(dev, (rows, depth), activations), normal(dev, (45, depth), format, seed=1)),
        (ref.one_sign(dev, rows, depth, activations), ref.one_sign(dev, 45, depth, format)),
    ]:
        xs, ws = exact(x), exact(w)
        rounded = (activations != operand.name) + (format != operand.name)
        bound = (rounded * ref.ROUNDING[operand] + depth * 2.0**-23) * (abs(xs) @ abs(ws).T)
        assert (abs(product(dev, x, w, precision="fast") - xs @ ws.T) <= bound).all()
