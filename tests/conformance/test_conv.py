"""`ops.conv` against float64 NumPy. The cases share kernels, as compiles take most of the time."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ops import _conv, _conv_launches, _conv_tilings
from ops_reference import SENTINEL, assert_close, exact, normal


def channels_last(t):
    return t.permute(0, *range(2, t.ndim), 1).contiguous().permute(0, -1, *range(1, t.ndim - 1))


def as_it_is(t):
    return t


def guarded(dev, shape, dtype, is_channels_last):
    """An output, and the memory that holds it between two runs of sentinels."""
    batch, channels, *rest = shape
    whole = dev.tensor(np.full(int(np.prod(shape)) + 128, SENTINEL, dtype.dtype))
    if not is_channels_last:
        return whole[64:-64].reshape(shape), whole
    return whole[64:-64].reshape(batch, *rest, channels).permute(
        0, -1, *range(1, len(rest) + 1)
    ), whole


def check(
    dev,
    x_shape,
    w_shape,
    *,
    x_layout=channels_last,
    w_layout=channels_last,
    out_layout=channels_last,
    formats=("f32", "f32", "f32"),
    fused=True,
    activation="relu",
    precision="exact",
    tolerance=4e-6,
    **window,
):
    """Runs one convolution, with the whole epilogue if `fused`. Returns the kernels that ran."""
    x, w = normal(dev, x_shape, formats[0]), normal(dev, w_shape, formats[1], seed=1)
    want, options = ref.conv(exact(x), exact(w), **window), {}
    if fused:
        bias, mean, weight, shift = (normal(dev, w_shape[:1], seed=seed) for seed in range(4))
        variance = dev.tensor(np.linspace(0.5, 3, len(w)))
        shortcut = out_layout(normal(dev, want.shape, formats[2], seed=2))
        b, m, v, g, s = (exact(t) for t in (bias, mean, variance, weight, shift))
        want = (np.moveaxis(want, 1, -1) + b - m) / np.sqrt(v + 0.25) * g + s
        want = ref.activate(np.moveaxis(want, -1, 1) + exact(shortcut), activation)
        options = {"bias": bias, "batch_norm": (mean, variance, weight, shift), "eps": 0.25}
        options |= {"shortcut": shortcut, "activation": activation}
    dtype = ref.DENSE[formats[2]]
    out, whole = guarded(dev, want.shape, dtype, out_layout is channels_last)
    x, w = x_layout(x), w_layout(w)
    with dev.profile() as profile, dev.command_buffer() as cb:
        ops.conv(cb, x, w, out, precision=precision, **window, **options)
    assert_close(exact(out), want, dtype, tolerance)
    assert (exact(whole)[:64] == SENTINEL).all() and (exact(whole)[-64:] == SENTINEL).all()
    return [timing.name for timing in profile.timings]


WINDOWS = {
    "pointwise": ((1, 64, 7, 8), (70, 64, 1, 1), {}),
    "pointwise with a stride": ((2, 64, 9, 9), (20, 64, 1, 1), {"stride": 2}),
    "padded": ((2, 64, 5, 6), (20, 64, 3, 3), {"padding": 1}),
    "several tiles": ((3, 64, 9, 9), (70, 64, 2, 2), {"padding": 1}),
    "each axis its own": (
        (2, 64, 9, 8),
        (20, 64, 2, 3),
        {"stride": (2, 1), "padding": (0, 3), "dilation": (3, 2)},
    ),
    "windows of only padding": ((1, 64, 2, 2), (20, 64, 1, 1), {"padding": 2}),
    "one window": ((1, 64, 3, 3), (1, 64, 3, 3), {"stride": 2**30}),
    "one axis": ((2, 64, 40), (20, 64, 3), {"stride": 2, "padding": (1,), "dilation": [2]}),
    "part of a step": ((1, 72, 6, 6), (20, 72, 3, 2), {"padding": 1}),
    "groups": ((2, 128, 5, 5), (40, 64, 2, 2), {"groups": 2}),
}


@pytest.mark.parametrize("case", WINDOWS)
def test_channels_last_needs_no_copy(dev, case):
    x_shape, w_shape, window = WINDOWS[case]
    assert set(check(dev, x_shape, w_shape, **window)) <= {"conv", "conv_add_splits"}


def test_no_epilogue(dev):
    check(dev, (1, 64, 5, 6), (20, 64, 3, 3), fused=False)


@pytest.mark.parametrize("x_layout", [as_it_is, channels_last])
@pytest.mark.parametrize("w_layout", [as_it_is, channels_last])
def test_few_channels_are_unfolded(dev, x_layout, w_layout):
    layouts = {"x_layout": x_layout, "w_layout": w_layout}
    kernels = check(dev, (2, 3, 11, 9), (20, 3, 7, 5), stride=2, padding=(3, 2), **layouts)
    assert set(kernels) == {"unfold", "conv"}
    check(dev, (2, 4, 50), (20, 4, 4), stride=3, dilation=2, padding=5, **layouts)


def test_groups_of_few_channels_are_unfolded(dev):
    assert "unfold" in check(dev, (2, 6, 6, 5), (40, 3, 3, 3), groups=2, padding=1)


def test_patches_are_unfolded_a_part_at_a_time(dev, monkeypatch):
    monkeypatch.setattr(_conv_launches, "MAX_PATCH_BYTES", 5000)
    assert check(dev, (3, 3, 5, 7), (21, 3, 3, 3), padding=1).count("conv") == 3


@pytest.mark.parametrize("side", [3, 7])
def test_contiguous_weights(dev, side):
    """The weights are repacked, unless the patches are smaller than they are."""
    kernels = check(dev, (1, 64, side, side), (20, 64, 3, 3), padding=1, w_layout=as_it_is)
    assert kernels[:2] == ["unfold", "conv"]


@pytest.mark.parametrize("batch", [1, 2])
def test_all_contiguous(dev, batch):
    layouts = dict.fromkeys(("x_layout", "w_layout", "out_layout"), as_it_is)
    check(dev, (batch, 64, 5, 5), (20, 64, 3, 3), padding=1, **layouts)


def test_a_misaligned_input(dev):
    def shifted(t):
        return ref.shifted(t.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)

    check(dev, (1, 64, 5, 5), (20, 64, 3, 3), x_layout=shifted, w_layout=shifted)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "window"),
    [
        ((2, 40, 7, 9), (40, 1, 3, 3), {"groups": 40, "padding": 1}),
        ((1, 40, 12, 13), (40, 1, 7, 5), {"groups": 40, "stride": (2, 3), "dilation": (1, 2)}),
        ((2, 40, 30), (40, 1, 4), {"groups": 40, "padding": 3}),
        ((2, 5, 6, 7), (15, 1, 3, 3), {"groups": 5, "stride": 2}),
        ((1, 36, 6, 7), (36, 4, 3, 3), {"groups": 9, "padding": 2}),
    ],
)
def test_depthwise_and_small_groups(dev, x_shape, w_shape, window):
    assert check(dev, x_shape, w_shape, **window) == ["conv_direct"]


@pytest.mark.parametrize("groups", [1, 2])
def test_split_sums(dev, monkeypatch, groups):
    choose = _conv_tilings.TILINGS[dev.backend]
    monkeypatch.setitem(
        _conv_tilings.TILINGS, dev.backend, lambda *given: choose(*given)._replace(splits=4)
    )
    kernels = check(dev, (1, 64 * groups, 4, 5), (22, 64, 3, 3), padding=1, groups=groups)
    assert kernels == ["conv", "conv_add_splits"]


@pytest.mark.parametrize(
    ("formats", "precision", "activation", "tolerance"),
    [
        (("bf16", "bf16", "bf16"), "fast", "gelu", 576 * 2**-23),
        (("f16", "f16", "f32"), "exact", "silu", 4e-6),
        (("f32", "bf16", "f16"), "fast", "gelu_tanh", 2**-8),
    ],
)
def test_types_and_activations(dev, formats, precision, activation, tolerance):
    options = {"formats": formats, "precision": precision, "activation": activation}
    check(dev, (1, 64, 6, 6), (20, 64, 3, 3), padding=1, tolerance=tolerance, **options)


@pytest.mark.parametrize("side", [1, 3])
def test_a_deep_layer_of_a_small_image(dev, side):
    """A GPU takes long steps for it, and splits the longer sum."""
    options = {"formats": ("bf16",) * 3, "precision": "fast", "tolerance": 256 * side**2 * 2**-23}
    check(dev, (1, 256, 5, 5), (20, 256, side, side), padding=side // 2, **options)


def test_enough_tiles_to_fill_a_gpu(dev):
    if ref.is_slow(dev):
        pytest.skip("too much work for the stand-in")
    options = {"formats": ("bf16",) * 3, "precision": "fast", "tolerance": 256 * 2**-23}
    check(dev, (4, 64, 48, 48), (250, 64, 2, 2), padding=1, **options)


def test_narrow_types_off_the_tiles(dev):
    options = {"formats": ("bf16", "f16", "bf16"), "activation": "silu"}
    check(dev, (1, 40, 6, 6), (40, 1, 3, 3), groups=40, **options)
    check(dev, (1, 3, 6, 6), (20, 3, 3, 3), formats=("f16", "f16", "f32"), activation="silu")


@pytest.mark.parametrize("groups", [1, 2])
def test_a_long_sum_of_one_sign_keeps_the_bound_of_a_product(dev, groups):
    depth = 64 * (32 if ref.is_slow(dev) else 512)
    x, w = ref.one_sign(dev, 3, depth, "f32"), ref.one_sign(dev, 4, depth, "f32")
    images = dev.tensor(np.tile(exact(x).reshape(3, -1, 64), groups)).permute(0, 2, 1)
    out = dev.empty((3, 4))
    with dev.command_buffer() as cb:
        ops.conv(cb, images, w.reshape(4, -1, 64).permute(0, 2, 1), out[:, :, None], groups=groups)
    ref.assert_within_bound(exact(out), x, w)


@pytest.mark.parametrize("w_shape", [(20, 64, 3, 3), (20, 3, 3, 3), (40, 1, 3, 3)])
def test_a_nan_reaches_only_its_own_windows(dev, w_shape):
    groups = 40 if w_shape[1] == 1 else 1
    values = np.ones((2, w_shape[1] * groups, 5, 5))
    values[0, 0, 0, 0] = values[1, -1, 0, 4] = np.nan
    x, w = channels_last(dev.tensor(values)), channels_last(dev.ones(w_shape))
    out = channels_last(dev.zeros((2, len(w), 5, 5)))
    with dev.command_buffer() as cb:
        ops.conv(cb, x, w, out, padding=1, groups=groups, activation="relu")
    np.testing.assert_array_equal(exact(out), ref.conv(values, exact(w), padding=1, groups=groups))


def test_a_tape_reads_the_weights_anew_and_can_be_rebound(dev):
    x, other = (channels_last(normal(dev, (1, 64, 6, 6), seed=seed)) for seed in (0, 1))
    w, (out, moved) = (
        normal(dev, (20, 64, 3, 3)),
        dev.empty((2, 1, 6, 6, 20)).permute(0, 1, 4, 2, 3),
    )
    mean, variance, cb = normal(dev, (20,)), dev.ones(20), dev.command_buffer()
    ops.conv(cb, x, w, out, padding=1, batch_norm=(mean, variance, None, None), eps=fr.Param("eps"))
    tape = cb.capture()
    tape.replay(eps=0.0).wait()
    w.write(-w.numpy())
    tape.rebind([(x, other), (out, moved)])
    tape.replay(eps=3.0).wait()
    want = ref.conv(exact(other), exact(w), padding=1) - exact(mean)[:, None, None]
    assert_close(exact(moved), want / 2)


@pytest.mark.parametrize("groups", [1, 64])
def test_the_shortcut_may_be_the_output(dev, groups):
    x, out = (channels_last(normal(dev, (1, 64, 5, 5), seed=seed)) for seed in (0, 1))
    w = channels_last(normal(dev, (64, 64 // groups, 3, 3)))
    want = ref.conv(exact(x), exact(w), padding=1, groups=groups) + exact(out)
    with dev.command_buffer() as cb:
        ops.conv(cb, x, w, out, padding=1, groups=groups, shortcut=out)
    assert_close(exact(out), want)


def test_empty_tensors(dev):
    bias = dev.tensor([1.0, 2.0])
    with dev.profile() as profile, dev.command_buffer() as cb:
        ops.conv(cb, dev.empty((0, 3, 5)), dev.empty((2, 3, 3)), dev.empty((0, 2, 3)))
        ops.conv(cb, dev.empty((1, 3, 5)), dev.empty((0, 3, 3)), dev.empty((1, 0, 3)))
    assert not profile.timings
    for channels, width, padding in (0, 4, 0), (3, 0, 2):
        x, w, out = (
            dev.empty((1, channels, width)),
            dev.ones((2, channels, 3)),
            dev.empty((1, 2, 2)),
        )
        with dev.command_buffer() as cb:
            ops.conv(cb, x, w, out, padding=padding, bias=bias)
        assert out.tolist() == [[[1, 1], [2, 2]]]


def test_equal_settings_share_a_plan(dev):
    x, w = channels_last(dev.zeros((1, 64, 4, 4))), channels_last(dev.zeros((20, 64, 1, 1)))
    out, cb = channels_last(dev.zeros((1, 20, 2, 4))), dev.command_buffer()
    plans = _conv._record_conv.__self__
    ops.conv(cb, x, w, out, stride=(2, 1))
    before = len(plans)
    ops.conv(cb, x, w, out, stride=[np.int64(2), 1])
    assert len(plans) == before
    cb.abandon()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": (4, 8)}, r"x has shape \(4, 8\); it must be \(batch, channels, width\) or"),
        ({"w": (6, 4, 3)}, r"w has shape .* \(out_channels, channels / groups, window_height,"),
        ({"w": (6, 2, 3, 3)}, "with groups=1, x must have 2 channels"),
        ({"w": (6, 4, 0, 3)}, "each side of its window must be at least 1"),
        ({"w": (6, 4, 3, 9)}, "the window's width is 9 .* only 8 .* use more padding"),
        ({"out": (1, 6, 8, 8)}, r"out has shape \(1, 6, 8, 8\); it must be \(1, 6, 6, 6\)"),
        ({"bias": (4,)}, r"bias has shape \(4,\); it must be \(6,\)"),
        ({"shortcut": (6, 6, 6)}, r"shortcut has shape .* it must be \(1, 6, 6, 6\)"),
        ({"groups": 0}, "groups is 0; it must be at least 1"),
        ({"groups": 4}, "groups is 4; it must divide the 6 output channels"),
        ({"stride": 0}, "stride is 0; it must be from 1 to"),
        ({"stride": [1]}, r"stride is \(1,\); .* each of the 2 spatial axes"),
        ({"padding": [0, -1]}, r"padding is \(0, -1\); it must be from 0 to"),
        ({"padding": 2**30}, "the height of x is 2147483656 with its padding, and the limit"),
        ({"dilation": 4}, "the window's height is 9 with its dilation"),
        ({"dilation": 2**70}, "dilation is .* it must be from 1 to"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"precision": "low"}, "precision is 'low'"),
    ],
)
def test_refusals(dev, changes, message):
    given = {"x": (1, 4, 8, 8), "w": (6, 4, 3, 3), "out": (1, 6, 6, 6)} | changes
    arguments = {k: dev.empty(v) if isinstance(v, tuple) else v for k, v in given.items()}
    with pytest.raises(fr.BindError, match=f"ops.conv: .*{message}"):
        ops.conv(dev.command_buffer(), **arguments)


def test_too_many_pixels_of_few_channels_are_refused(dev, monkeypatch):
    monkeypatch.setattr(_conv_launches, "MAX_ELEMENTS", 1000)
    x, w, out = dev.empty((1, 2, 40, 1)), dev.empty((2, 1, 1, 1)), dev.empty((1, 2, 40, 1))
    with pytest.raises(fr.BindError, match="need 1280 threads, and the limit is 1000; work on"):
        ops.conv(dev.command_buffer(), x, w, out, groups=2)


def test_refused_types_and_overlaps(dev):
    memory, w, vector = dev.empty((1, 2, 9)), dev.empty((2, 2, 1)), dev.empty(2)
    x, out, cb = dev.empty((1, 2, 8)), memory[..., :8], dev.command_buffer()
    for options in (
        {"stride": 1.0},
        {"padding": "same"},
        {"dilation": (None,)},
        {"groups": (1,)},
        {"batch_norm": (vector, vector)},
        {"batch_norm": (None, vector, None, None)},
    ):
        with pytest.raises(TypeError, match=f"ops.conv: .*{next(iter(options))} must be"):
            ops.conv(cb, x, w, out, **options)
    with pytest.raises(fr.BindError, match=r"batch_norm's variance has shape \(1,\)"):
        ops.conv(cb, x, w, out, batch_norm=(vector, vector[:1], None, None))
    with pytest.raises(fr.BindError, match="out overlaps x"):
        ops.conv(cb, x, w, x)
    with pytest.raises(fr.BindError, match="out partly overlaps shortcut"):
        ops.conv(cb, x, w, out, shortcut=memory[..., 1:])
