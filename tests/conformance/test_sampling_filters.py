"""The filters of `ops.sample`, and its settings for each row."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ops._truncation import cutoff, score_of
from ops_reference import exact, normal


@fr.kernel(checked=False)
def cutoffs(
    logits: fr.In[fr.f32],
    settings: fr.In[fr.f32, 2],
    out: fr.Out[fr.f32, 2],
    *,
    workgroup_size,
    batch,
):
    row, width = fr.group_id(), len(logits) // fr.group_count()
    filters = fr.i32(settings[row, 1]), settings[row, 2], settings[row, 3]
    rank, last = cutoff(logits, width, settings[row, 0], *filters, workgroup_size, batch)
    if fr.local_id() == 0:
        out[row, 0], out[row, 1] = score_of(rank), last


SETTINGS = [  # temperature, top_k, top_p, min_p
    (1.0, 1, 1.0, 0.0),
    (0.7, 50, 0.9071, 0.0),
    (1.0, 0, 0.9071, 0.0),
    (2.0, 3000, 0.313, 0.05),
    (1.0, 1000, 1.0, 0.0),
    (0.01, 0, 0.0, 0.0),
    (1.5, 0, 1.0, 0.2),
    (1.0, 7, 0.9913, 1.0),
]


@pytest.mark.parametrize("width", [1, 37, 5003, 50_257])
def test_the_kept_tokens_are_those_of_a_full_sort(dev, width):
    noise = np.random.default_rng(width).standard_normal(width, np.float32)
    masked = np.where(np.arange(width) % 200 == 0, noise, -np.inf)
    kinds = [np.rint(noise * 2), noise, 4 * noise - 50, 3 * noise + 1e7, masked, np.sort(3 * noise)]
    logits = np.repeat(np.float32(kinds), len(SETTINGS), axis=0)
    settings = np.float32(SETTINGS * len(kinds))
    size, batch = (32, 1) if dev._traits.serial_workgroups else (1024, 8)
    out = dev.empty((len(logits), 2))
    kernel = cutoffs.specialize(workgroup_size=size, batch=batch)
    kernel[size * len(logits)](dev.tensor(logits), dev.tensor(settings), out)
    for row, setting, (least, last) in zip(logits, settings.tolist(), out.numpy(), strict=True):
        got = np.isfinite(row) & ~((row < least) | ((row == least) & (np.arange(width) > last)))
        temperature, top_k, top_p, min_p = setting
        # The manual's bound on top_p, which is narrower than one token of the shorter rows.
        slack = 2.0**-20 + width * 2.0**-32 if 0 < top_p < 1 else 0
        fewest, most = (
            ref.kept_tokens(np.float64(row), temperature, int(top_k), p, min_p) & np.isfinite(row)
            for p in (top_p - slack, top_p + slack)
        )
        assert (fewest <= got).all() and (got <= most).all(), setting


def draw(dev, logits, start=0, **settings):
    out = dev.zeros(start + len(logits), fr.i32)
    with dev.command_buffer() as cb:
        ops.sample(cb, logits, out, start, **settings)
    return out.tolist()[start:]


def test_a_filter_is_a_mask_on_the_logits(dev):
    logits = normal(dev, (20, 20_011))
    for filters in {"top_k": 3}, {"top_k": 40, "top_p": 0.3}, {"min_p": 0.6}:
        kept = [ref.kept_tokens(row, 0.8, **filters) for row in exact(logits)]
        masked = dev.tensor(np.where(kept, logits.numpy(), -np.inf))
        got = draw(dev, logits, 2, temperature=0.8, seed=5, **filters)
        assert got == draw(dev, masked, 2, temperature=0.8, seed=5)
        assert got != draw(dev, logits, 2, temperature=0.8, seed=5)


def test_top_k_keeps_ties_and_top_p_takes_the_first_of_them(dev):
    logits = dev.tensor(np.tile([0.0, 1.0, 1.0, 1.5, 1.0], (100, 1)))
    assert {*draw(dev, logits, seed=1, top_k=2)} == {1, 2, 3, 4}
    assert {*draw(dev, logits, seed=1, top_k=2, top_p=0.6)} == {1, 2, 3}
    assert {*draw(dev, logits, seed=1, top_p=0.0)} == {3}


def test_filters_leave_rows_with_no_distribution_to_argmax(dev):
    inf = np.inf
    logits = dev.tensor([[0, np.nan, inf], [0, 1, inf], [-inf, -inf, -inf], [-3e38, 3e38, 0]])
    got = draw(dev, logits, seed=1, top_k=2, top_p=0.5, min_p=0.1)
    assert got == draw(dev, logits, seed=1)
    assert [got[0], got[1], got[3]] == [1, 2, 1]


def test_a_row_depends_only_on_its_own_settings(dev):
    logits = normal(dev, (4, 301))
    settings = {
        "temperature": np.float32([0.0, 0.9, 3.0, 1.0]),
        "seed": np.uint64([1, 2**64 - 1, 3, 4]),
        "counter": np.uint32([0, 7, 2**32 - 1, 5]),
        "top_k": np.int32([5, 0, 20, 400]),
        "top_p": np.float32([0.5, 0.8, 1.0, 1.0]),
        "min_p": np.float32([0.0, 0.0, 0.5, 0.0]),
    }
    got = draw(dev, logits, **{name: dev.tensor(x) for name, x in settings.items()})
    assert got[0] == exact(logits)[0].argmax()
    assert got[3:] == draw(dev, logits[3:], 5, seed=4)

    row, out, cb = dev.empty((1, 301)), dev.zeros(1, fr.i32), dev.command_buffer()
    ops.sample(cb, row, out, **{name: fr.Param(name) for name in settings})
    tape = cb.capture()
    for r, token in enumerate(got):
        tape.rebind(row, row := dev.tensor(logits.numpy()[r : r + 1]))
        tape.replay(**{name: x[r].item() for name, x in settings.items()})
        assert out.item() == token


def test_filters_that_are_off_add_no_dispatch(dev):
    logits, out, cb = dev.zeros((2, 5)), dev.zeros(2, fr.i32), dev.command_buffer()
    ops.sample(cb, logits, out, seed=1, top_k=0, top_p=1.0, min_p=0.0)
    assert len(cb.capture()) == 2


def test_refusals(dev):
    logits, out, cb = dev.zeros((2, 5)), dev.zeros(2, fr.i32), dev.command_buffer()
    ops.sample(cb, logits, out, seed=1, top_p=0.5)  # so that a known plan refuses the next
    for message, settings in {
        "top_p is 1.5; it must be a finite f32 from 0 to 1": {"top_p": 1.5},
        "min_p is -0.1": {"min_p": -0.1},
        r"top_k is -1; it must be 0 to 2\^31 - 1": {"top_k": -1},
        "counter is 4294967296": {"counter": 2**32},
        r"temperature has shape \(3,\); it must be \(2,\)": {"temperature": dev.ones(3)},
        "top_k is f32": {"top_k": dev.ones(2)},
        "out overlaps counter": {"counter": out},
    }.items():
        with pytest.raises(fr.BindError, match=message):
            ops.sample(cb, logits, out, seed=1, **settings)
    with pytest.raises(TypeError, match="top_k must be an int"):
        ops.sample(cb, logits, out, seed=1, top_k=2.5)
