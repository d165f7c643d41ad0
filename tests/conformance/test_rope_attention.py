"""ops.rope_attention, on the shapes that take a fused kernel and on those that do not."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import SENTINEL, assert_close, exact, normal

PAGE = 16


class Case:
    """Sequences in shuffled pages. Each place that no row may see holds NaN."""

    def __init__(self, dev, at, *, heads=(6, 2), dim=64, cache="bf16", x="bf16", window=None):
        rng, (query_heads, kv_heads) = np.random.default_rng(0), heads
        self.dev, self.at, self.heads, self.window = dev, at, heads, window
        self.capacity = (max(at) // PAGE + 2) * PAGE
        self.qkv = normal(dev, (len(at), query_heads + 2 * kv_heads, dim), x)
        angles = rng.uniform(0, 7, (self.capacity, dim // 2))
        self.cos, self.sin = dev.tensor(np.cos(angles)), dev.tensor(np.sin(angles))
        self.table = rng.permutation(len(at) * self.capacity // PAGE).reshape(len(at), -1)
        stored = np.full((2, kv_heads, self.table.size, PAGE, dim), np.nan, np.float32)
        for row, position in enumerate(at):
            old = np.arange(max(position - (window or position + 1) + 1, 0), position)
            places = np.s_[:, :, self.table[row, old // PAGE], old % PAGE]
            stored[places] = rng.standard_normal(stored[places].shape)
        self.caches = ref.encode(dev, stored, cache)
        self.before = exact(self.caches)
        self.out = dev.full((len(at), query_heads, dim), SENTINEL, fr.f32)

    def record(self, cb, **options):
        position, table = (self.dev.tensor(np.int32(t)) for t in (self.at, self.table))
        tensors = self.qkv, self.cos, self.sin, *self.caches, self.out, position
        ops.rope_attention(cb, *tensors, page_table=table, window=self.window, **options)

    def check(self, precision, rows=None, norms=None, scale=None):
        (query_heads, kv_heads), at = self.heads, self.at[:rows]
        q, k, v = np.split(exact(self.qkv)[:rows], [query_heads, query_heads + kv_heads], axis=1)
        if norms:
            q, k = (ref.rms_norm(x, exact(w), 1e-5) for x, w in zip((q, k), norms, strict=True))
        q, k = (ref.rope(x, exact(self.cos)[at], exact(self.sin)[at]) for x in (q, k))
        q = q if scale is None else q * scale * np.sqrt(q.shape[-1])
        after, got = exact(self.caches), exact(self.out)
        for row, position in enumerate(at):
            place = np.s_[:, :, self.table[row, position // PAGE], position % PAGE]
            assert_close(after[place], np.stack([k[row], v[row]]), self.caches.dtype)
            self.before[place] = after[place]
            keys, values = after[:, :, self.table[row]].reshape(2, kv_heads, self.capacity, -1)
            bias = ref.causal_bias(position, self.capacity, self.window or np.inf)
            want = ref.attention_by_bias(q[row : row + 1], keys, values, bias)[0]
            assert_close(got[row], want, tolerance=4e-6 if precision == "exact" else 2**-6)
        np.testing.assert_array_equal(after, self.before)
        assert (got[len(at) :] == SENTINEL).all()


@pytest.mark.parametrize(
    ("precision", "at", "options"),
    [
        ("exact", [0, 16, 37], {"cache": "f32", "x": "f32", "dim": 6}),
        ("fast", [0, 1, 15, 16, 17, 255, 256, 300], {}),
        ("fast", [90, 3, 47, 48], {"window": 33, "cache": "f16", "x": "f32"}),
        ("fast", [70, 5], {"heads": (2, 2), "dim": 96}),
        ("fast", [130], {"heads": (11, 1), "dim": 128}),
        ("fast", [150, 20], {"heads": (4, 1), "dim": 256}),
    ],
)
def test_a_row_of_each_sequence(dev, precision, at, options):
    case = Case(dev, at, **options)
    with dev.command_buffer() as cb:
        case.record(cb, precision=precision)
    case.check(precision)


@pytest.mark.parametrize("at", [[2500], [600, 2, 1100], [200 + n for n in range(70)]])
def test_keys_that_are_split_or_take_many_rounds(dev, at):
    case = Case(dev, at[:3] if ref.is_slow(dev) else at)
    with dev.command_buffer() as cb:
        case.record(cb, precision="fast")
    case.check("fast")


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_norms_a_scale_and_a_row_limit(dev, precision):
    case, norms = Case(dev, [40, 7, 21]), list(normal(dev, (2, 64)))
    cb, options = dev.command_buffer(), {"q_norm": norms[0], "k_norm": norms[1], "scale": -0.05}
    case.record(cb, **options, rows=fr.Param("rows"), precision=precision)
    cb.capture().replay(rows=2).wait()
    case.check(precision, 2, norms, -0.05)


def test_norms_for_many_rows(dev):
    case, norms = Case(dev, list(range(19)), heads=(3, 1), dim=48), list(normal(dev, (2, 48)))
    with dev.command_buffer() as cb:
        case.record(cb, q_norm=norms[0], k_norm=norms[1], rows=18)
    case.check("exact", 18, norms)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("taped", [False, True])
def test_a_prefill_and_then_decode_steps_in_one_submission(dev, paged, taped):
    """Each step reads the keys that the commands just before it have stored."""
    length, prompt = 110, 70
    qkv, out = normal(dev, (length, 4, 64), "bf16"), dev.zeros((length, 2, 64))
    angles = np.random.default_rng(0).uniform(0, 7, (112, 32))
    cos, sin = dev.tensor(np.cos(angles)), dev.tensor(np.sin(angles))
    caches = dev.full((2, 1, 7, PAGE, 64) if paged else (2, 1, 112, 64), np.nan, fr.bf16)
    table = dev.tensor([[3, 0, 6, 1, 5, 2, 4]], fr.i32) if paged else None
    cb = dev.command_buffer()
    for first, end in (0, prompt), *((n, n + 1) for n in range(prompt, length)):
        tensors = qkv[first:end], cos, sin, *caches, out[first:end]
        ops.rope_attention(cb, *tensors, first, page_table=table, precision="fast")
    (cb.capture().replay() if taped else cb.commit()).wait()
    x = exact(qkv)
    turned = ref.rope(x, exact(cos)[:length], exact(sin)[:length])
    want = ref.attention(turned[:, :2], turned[None, :, 2], x[None, :, 3], 0)
    assert_close(exact(out), want, tolerance=2**-6)


@pytest.mark.parametrize(
    ("position", "column", "page", "message"),
    [
        (-1, 0, 0, "-1"),
        (64, 0, 0, "64|index 4"),
        (2**31 - 1, 0, 0, "2147483647|134217727"),
        (40, 0, 77, "77"),
        (40, 2, -3, "-3"),
    ],
)
def test_a_bad_place_fails_and_harms_no_page(dev, position, column, page, message):
    case = Case(dev, [40])
    case.at, case.table[0, column] = [position], page
    cb = dev.command_buffer()
    case.record(cb, precision="fast")
    with pytest.raises(fr.KernelError, match=message):
        cb.commit().wait()
    if page != 77:  # there the row's own place is good
        np.testing.assert_array_equal(exact(case.caches), case.before)


def test_refusals(dev):
    case, cb, weights = Case(dev, [3]), dev.command_buffer(), dev.ones(64)
    for message, options in {
        "give both or neither": {"q_norm": weights},
        r"q_norm has shape \(8,\); it must be \(64,\)": dict.fromkeys(
            ["q_norm", "k_norm"], weights[:8]
        ),
        "precision is 'quick'": {"precision": "quick"},
    }.items():
        with pytest.raises(fr.BindError, match=message):
            case.record(cb, **options)
