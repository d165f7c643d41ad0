"""The rows of matmul.py that compare ferrule's products with torch's, in a CUDA graph on a GPU."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

import _torch_graphs
import ferrule as fr
from _timing import attempt, compare, forms_of_peer, microseconds, timed
from _torch_graphs import check_close, share
from ferrule import ops

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class Row(NamedTuple):
    """A product of `rows` of x. The result has x's type, and the peer multiplies in `peer`."""

    rows: int
    x: str
    w: str
    precision: str
    peer: str


class Suite(NamedTuple):
    columns: int
    depth: int
    rotated_bytes: int  # products cycle through copies of the weights, which defeats the cache
    least_repeats: int
    rows: list[Row]
    int_side: int


GPU = Suite(
    8192,
    4096,
    420 << 20,
    24,
    [
        *(
            Row(m, "bf16", "bf16", "exact", "bf16")
            for m in (1, 2, 3, 4, 8, 16, 17, 32, 48, 64, 256, 2048)
        ),
        *(
            Row(m, "bf16", w, "fast", "bf16")
            for w in ("int4", "int8")
            for m in (1, 2, 4, 8, 9, 16, 32, 64, 2048)
        ),
        *(Row(m, "f32", w, "exact", "f32") for w in ("bf16", "int4") for m in (16, 2048)),
        *(Row(m, "bf16", "bf16", "fast", "bf16") for m in (16, 256, 2048)),
        *(Row(m, "f32", "bf16", "fast", "bf16") for m in (16, 2048)),
    ],
    4096,
)
CPU = Suite(
    3072,
    1024,
    0,
    2,
    [
        *(Row(m, "f32", "f32", p, "f32") for p in ("exact", "fast") for m in (64, 512)),
        *(Row(512, "f32", w, p, "f32") for w in ("int4", "int8") for p in ("exact", "fast")),
        *(Row(m, "bf16", "bf16", "fast", "bf16") for m in (16, 64, 256, 512, 2048)),
    ],
    1024,
)


class Weights:
    """One random matrix in each format, with its copies."""

    def __init__(self, dev, suite):
        values = torch.randn(suite.columns, suite.depth, device=dev.backend).bfloat16() / 50

        def copies(t, nbytes):
            return [t.clone() for _ in range(max(1, math.ceil(suite.rotated_bytes / nbytes)))]

        self.dense = {name: copies(values.to(t), values.to(t).nbytes) for name, t in TYPES.items()}
        self.ours = {name: [share(dev, t) for t in ts] for name, ts in self.dense.items()}
        self.exact = dict.fromkeys(TYPES, values.double())
        for name in "int4", "int8":
            q = dev.quantize(values.float().cpu().numpy(), fr.QuantDType(name))
            planes = (torch.from_numpy(t.numpy()).to(dev.backend) for t in (q.data, q.scales))
            self.ours[name] = [
                fr.QuantTensor(q.qdtype, share(dev, data), share(dev, scales))
                for data, scales in zip(*(copies(t, q.nbytes) for t in planes), strict=True)
            ]
            self.exact[name] = torch.from_numpy(q.dequantize()).to(dev.backend).double()


def packed_products(x, w):
    """How torch.compile may multiply frozen weights on the CPU. Each way packs `w` once."""
    mkldnn, mkl, rows = torch.ops.mkldnn, torch.ops.mkl, len(x)

    def by_onednn():
        packed = mkldnn._reorder_linear_weight(w, rows)
        return lambda _: mkldnn._linear_pointwise(x, packed, None, "none", [], "")

    def by_mkl():
        packed = mkl._mkl_reorder_linear_weight(w, rows)
        return lambda _: mkl._mkl_linear(x, packed, w, None, rows)

    if w.dtype == torch.bfloat16:
        return {"oneDNN": by_onednn} if mkldnn._is_mkldnn_bf16_supported() else {}
    return {"oneDNN": by_onednn} | ({"MKL": by_mkl} if torch.backends.mkl.is_available() else {})


def float_product(dev, suite, weights, row):
    """Returns a function that compiles our side, and one that checks and times both sides."""
    x = torch.randn(row.rows, suite.depth, device=dev.backend).to(TYPES[row.x])
    out = x.new_full((row.rows, suite.columns), torch.nan)
    our_x, our_out, ours = share(dev, x), share(dev, out), weights.ours[row.w]
    # A short product is repeated more, so that the cost of starting the tape does not show.
    repeats = suite.least_repeats * (4 if row.rows <= 64 else 1)

    def record(cb, turn):
        ops.matmul(cb, our_x, ours[turn % len(ours)], our_out, precision=row.precision)

    def measure(timer, rounds):
        peer_x, copies = x.to(TYPES[row.peer]), weights.dense[row.peer]
        timer()
        exact = row.x == "f32" and row.precision == "exact"
        check_close(out, x.double() @ weights.exact[row.w].T, 1e-6 if exact else 2**-7)
        want = x.double() @ weights.exact[row.peer].T
        check = partial(check_close, want=want, tolerance=1e-5 if row.peer == "f32" else 2**-7)

        def work(turn):
            return torch.nn.functional.linear(peer_x, copies[turn % len(copies)])

        slow = row.peer == "f32" and row.rows > 256
        timing = 2 if slow else repeats, dev.backend, check
        makers = {f"torch {row.peer}": partial(_torch_graphs.timed, work, *timing)}
        packings = packed_products(peer_x, copies[0]) if dev.backend == "cpu" else {}
        for library, pack in packings.items():
            makers[f"packed by {library}"] = lambda pack=pack: _torch_graphs.timed(pack(), *timing)
        peers = forms_of_peer(makers)
        amount = 2 * out.numel() * suite.depth / 1e9
        compare(name, "G op/s", amount, timer, peers, rounds, microseconds)

    name = f"{row.x} x {row.w}, {row.precision}, M={row.rows}"
    return name, partial(timed, dev, record, repeats), measure


def scaled_int_product(a, b, scales):
    return torch._int_mm(a, b.T) * scales


def int_product(dev, suite, transpose_b):
    """As `float_product`, for one layout of `b`. torch always gets its best one, column-major."""
    n = suite.int_side
    a, b = torch.randint(-128, 128, (2, n, n), dtype=torch.int8, device=dev.backend)
    scales, out = (
        torch.rand(n, device=dev.backend),
        a.new_full((n, n), torch.nan, dtype=torch.float),
    )
    args = [share(dev, t) for t in (a, b if transpose_b else b.T.contiguous(), out)]
    args += [1.0, share(dev, scales), transpose_b]

    def peer(product, want):
        timing = suite.least_repeats, dev.backend, partial(check_close, want=want, tolerance=0)
        return _torch_graphs.timed(lambda _: product(a, b, scales), *timing)

    def measure(timer, rounds):
        sums = a.double() @ b.double().T
        timer()
        assert torch.equal(out, sums.float() * scales)
        bare = partial(peer, lambda a, b, _: torch._int_mm(a, b.T), sums)
        makers = {"torch._int_mm, with no scale": bare}
        if dev.backend == "cuda":  # Inductor's own product, which fuses the scale
            options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
            fused = torch.compile(scaled_int_product, dynamic=False, options=options)
            makers["max-autotune"] = partial(peer, fused, sums.float() * scales)
        peers = forms_of_peer(makers)
        compare(name, "G op/s", 2 * n**3 / 1e9, timer, peers, rounds, microseconds)

    def record(cb, _):
        ops.gemm_i8_dequant(cb, *args)

    name = f"gemm_i8_dequant {n}^3, b of {'N by K' if transpose_b else 'K by N'}"
    return name, partial(timed, dev, record, suite.least_repeats), measure


def against_torch(dev, rounds, only):
    suite = CPU if dev.backend == "cpu" else GPU
    if dev.backend == "cpu":
        torch.set_num_threads(dev.limits.compute_units)
    print(f"N={suite.columns}, K={suite.depth}")
    weights = Weights(dev, suite)
    cases = [float_product(dev, suite, weights, row) for row in suite.rows]
    cases += [int_product(dev, suite, transpose_b) for transpose_b in (True, False)]
    cases = [case for case in cases if only.search(case[0])]
    with ThreadPoolExecutor() as pool:  # the kernels compile side by side
        timers = [pool.submit(prepare) for _, prepare, _ in cases]
    for (name, _, measure), timer in zip(cases, timers, strict=True):
        with attempt(name):
            measure(timer.result(), rounds)
