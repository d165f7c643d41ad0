"""What the tests of ferrule.ops share: float64 references, and outputs that show stray writes."""

from math import erf

import numpy as np

import ferrule as fr

DENSE = {"f32": fr.f32, "f16": fr.f16, "bf16": fr.bf16}
QUANTIZED = {qdtype.value: qdtype for qdtype in fr.QuantDType}
FORMATS = [*DENSE, *QUANTIZED]
ROUNDING = {fr.f32: 2.0**-24, fr.f16: 2.0**-11, fr.bf16: 2.0**-8}
SENTINEL = -12288.0  # exact in every float type


def is_slow(dev):
    return "stand-in" in dev.name


def exact(t):
    """The float64 values of a Tensor or a QuantTensor."""
    return (t.dequantize() if isinstance(t, fr.QuantTensor) else t.numpy()).astype(np.float64)


def normal(dev, shape, format="f32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return encode(dev, values, format)


def one_sign(dev, rows, depth, format):
    """Positive rows, whose sums do not cancel. Half are constant, so their roundings add up."""
    values = np.random.default_rng([rows, depth]).uniform(0.5, 1.5, (rows, depth))
    values[::2] = values[::2, :1]
    return encode(dev, values.astype(np.float32), format)


def long_context(rows, length):
    """Queries, keys and values. One head weighs all positions alike, and one value is constant."""
    q, keys = np.zeros((rows, 2, 8), np.float32), np.zeros((1, length, 8), np.float32)
    q[:, 1, 0], keys[0, :, 0] = 1, np.arange(length) // 1000 / 50
    values = np.random.default_rng(0).uniform(0.5, 1.5, keys.shape).astype(np.float32)
    values[..., 0] = 0.7
    return q, keys, values


def encode(dev, values, format):
    if format in QUANTIZED:
        return dev.quantize(values, QUANTIZED[format])
    return dev.tensor(values.astype(DENSE[format].dtype))


def shifted(t):
    """A copy that starts one element into its buffer."""
    view = t.device.empty(t.size + 1, t.dtype)[1:].reshape(t.shape)
    view.write(t.numpy())
    return view


def first_rows(w, count):
    if isinstance(w, fr.QuantTensor):
        return fr.QuantTensor(w.qdtype, w.data[:count], w.scales[:count])
    return w[:count]


def result(dev, op, shape, dtype=fr.f32):
    """Runs `op(cb, out)` on an output full of sentinels, with more of them on both sides."""
    size, margin = int(np.prod(shape)), 64
    whole = dev.tensor(np.full(size + 2 * margin, SENTINEL, dtype.dtype))
    cb = dev.command_buffer()
    op(cb, whole[margin : margin + size].reshape(shape))
    cb.commit().wait()
    values = whole.numpy()
    assert (values[:margin] == SENTINEL).all(), "it wrote before the output"
    assert (values[-margin:] == SENTINEL).all(), "it wrote past the output"
    return values[margin:-margin].reshape(shape).astype(np.float64)


def assert_close(got, want, dtype=fr.f32, tolerance=4e-6):
    """Within `tolerance` of the largest value, and the output's own rounding."""
    slack = tolerance * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=ROUNDING[dtype], atol=slack, equal_nan=False)


def assert_within_bound(got, x, w):
    """The manual's bound on a product: 2^-20 of the product of the two rows' lengths."""
    xs, ws = exact(x), exact(w)
    bound = 2.0**-20 * np.outer(np.linalg.norm(xs, axis=1), np.linalg.norm(ws, axis=1))
    assert (np.abs(got - xs @ ws.T) / bound).max() <= 1


def assert_within_fast_bound(got, x, w):
    """The manual's bound for x in 8 bits: each element is off by 1/250 of its block's largest."""
    xs, ws = exact(x), exact(w)
    largest = np.abs(xs).reshape(len(xs), -1, 32).max(-1).repeat(32, axis=1)
    assert (np.abs(got - xs @ ws.T) <= largest @ np.abs(ws).T / 250).all()


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def activate(x, name):
    if name is None:
        return x
    if name == "relu":
        return np.maximum(x, 0)
    if name == "silu":
        return x * (1 + np.tanh(x / 2)) / 2
    if name == "gelu":
        return x * (1 + np.vectorize(erf)(x / np.sqrt(2))) / 2
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def rope(x, cos, sin):
    """`x` is (rows, heads, head_dim), and the others (rows, head_dim / 2)."""
    (a, b), cos, sin = np.split(x, 2, axis=-1), cos[:, None], sin[:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attention(q, keys, values, position):
    rows, heads, dim = q.shape
    end = position + rows
    keys, values = (np.repeat(t[:, :end], heads // len(t), axis=0) for t in (keys, values))
    scores = q.transpose(1, 0, 2) @ keys.transpose(0, 2, 1) / np.sqrt(dim)
    visible = np.arange(end) <= np.arange(position, end)[:, None]
    return (softmax(np.where(visible, scores, -np.inf)) @ values).transpose(1, 0, 2)


def attention_by_bias(q, keys, values, bias):
    """`bias` is (heads, rows, keys) or less, with -inf for a hidden key, which may hold NaN."""
    (rows, heads, dim), out = q.shape, np.zeros(q.shape)
    bias = np.broadcast_to(bias, (heads, rows, keys.shape[1]))
    for row, head in np.ndindex(rows, heads):
        seen, kv_head = bias[head, row] > -np.inf, head * len(keys) // heads
        if seen.any():
            scores = keys[kv_head, seen] @ q[row, head] / np.sqrt(dim) + bias[head, row, seen]
            out[row, head] = softmax(scores) @ values[kv_head, seen]
    return out


def causal_bias(positions, capacity, window=np.inf):
    age = np.reshape(positions, (-1, 1)) - np.arange(capacity)
    return np.where((age >= 0) & (age < window), 0, -np.inf)


class Paged:
    """Sequences in shuffled pages. What lies past a sequence's length is NaN, or a bad page."""

    def __init__(self, dev, lengths, page_size, per_sequence, dim=24, format="f32"):
        count, capacity = len(lengths), page_size * per_sequence
        self.dense = exact(normal(dev, (count, 2, 2, capacity, dim), format))
        table = np.random.default_rng(0).permutation(count * per_sequence).reshape(count, -1)
        pool = np.empty((2, 2, table.size, page_size, dim), np.float32)
        for s, length in enumerate(lengths):
            self.dense[s, :, :, length:] = np.nan
            pool[:, :, table[s]] = self.dense[s].reshape(2, 2, per_sequence, page_size, dim)
            table[s, -(-length // page_size) :] = 2**30
        self.kv, self.table = encode(dev, pool, format), dev.tensor(table, fr.i32)

    def attention(self, q, sequences, positions, window=np.inf):
        biases = causal_bias(positions, self.dense.shape[3], window)
        rows = zip(exact(q), self.dense[sequences], biases, strict=False)
        return np.concatenate([attention_by_bias(x[None], *kv, b) for x, kv, b in rows])


def llama_logits(c, weight, ids):
    """The logits after each of `ids`. `weight(name)` gives a float64 array."""
    angles = np.outer(np.arange(len(ids)), c.frequencies.astype(np.float64))
    turn = np.cos(angles), np.sin(angles)
    x = weight("model.embed_tokens")[ids]
    for n in range(c.layers):
        layer = f"model.layers.{n}"
        h = rms_norm(x, weight(f"{layer}.input_layernorm"), c.eps)
        q, k, v = (
            (h @ weight(f"{layer}.self_attn.{p}_proj").T).reshape(len(ids), -1, c.head_dim)
            for p in "qkv"
        )
        mixed = attention(rope(q, *turn), rope(k, *turn).swapaxes(0, 1), v.swapaxes(0, 1), 0)
        x = x + mixed.reshape(len(ids), -1) @ weight(f"{layer}.self_attn.o_proj").T
        h = rms_norm(x, weight(f"{layer}.post_attention_layernorm"), c.eps)
        gate, up = (h @ weight(f"{layer}.mlp.{p}_proj").T for p in ("gate", "up"))
        x = x + (activate(gate, "silu") * up) @ weight(f"{layer}.mlp.down_proj").T
    head = weight("model.embed_tokens" if c.tied else "lm_head")
    return rms_norm(x, weight("model.norm"), c.eps) @ head.T


def layer_norm(x, eps):
    return rms_norm(x - x.mean(-1, keepdims=True), 1.0, eps)


def kept_tokens(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """A mask of the tokens of one row that the filters of `sample` keep, found by a full sort."""
    order = np.argsort(-logits, kind="stable")
    scores = logits[order] / temperature
    kept = scores >= scores[min(top_k or len(scores), len(scores)) - 1]
    shares = softmax(np.where(kept, scores, -np.inf))
    kept &= (np.cumsum(shares) - shares < top_p) | (top_p == 1)
    kept &= shares >= min_p * shares[0]
    kept[0] = True
    return kept[np.argsort(order)]


def conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    """PyTorch's `conv1d` or `conv2d`, with no bias."""
    rank = x.ndim - 2
    stride, padding, dilation = (np.broadcast_to(n, rank) for n in (stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)])
    spans = dilation * (np.array(w.shape[2:]) - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, n) for n in (*stride, *dilation)))]
    summed = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, summed) for a, b in parts], -1), -1, 1)
