"""The rows of matmul.py that compare ferrule's products with torch's, run in a CUDA graph."""

from functools import partial

import torch

import _torch_graphs
from _timing import attempt, compare, forms_of_peer, microseconds, timed
from _torch_graphs import check_close, share
from ferrule import ops

REPEATS = 24


def float_product(dev, rounds, rows, columns, depth, result=torch.bfloat16, copies=1):
    """A product of bf16 operands. Cycling through `copies` of the weights defeats the cache."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device=dev.backend)
    x, w = normal(rows, depth), normal(columns, depth)
    weights = [w.clone() for _ in range(copies)]
    out = x.new_full((rows, columns), torch.nan, dtype=result)
    tolerance = 1e-4 if result is torch.float32 else 2**-8
    check = partial(check_close, want=x.double() @ w.double().T, tolerance=tolerance)
    our_x, our_out, *our_weights = (share(dev, t) for t in (x, out, *weights))

    def record(cb, turn):
        ops.matmul(cb, our_x, our_weights[turn % copies], our_out)

    def work(turn):
        widened = {"out_dtype": result} if result is not x.dtype else {}
        return torch.mm(x, weights[turn % copies].T, **widened)

    with attempt(name := f"bf16 {rows} x {columns} x {depth} to {result}"):
        ours = timed(dev, record, REPEATS * copies)
        ours()
        check(out)
        make = partial(_torch_graphs.timed, work, REPEATS * copies, dev.backend, check)
        peers = forms_of_peer({"torch.mm": make})
        compare(name, "T op/s", 2 * out.numel() * depth / 1e12, ours, peers, rounds, microseconds)


def int_products(dev, rounds, n):
    """int8 products with `b` in both layouts. torch always gets its best one, column-major."""
    a, b = torch.randint(-128, 128, (2, n, n), dtype=torch.int8, device=dev.backend)
    scales = torch.rand(n, device=dev.backend)
    want = (a.double() @ b.double().T).float() * scales
    check = partial(check_close, want=want, tolerance=2**-23)

    def scaled_product(a, b, scales):
        return torch._int_mm(a, b.T) * scales

    def peer(options):
        compiled = torch.compile(scaled_product, fullgraph=True, dynamic=False, options=options)
        return _torch_graphs.timed(lambda _: compiled(a, b, scales), REPEATS, dev.backend, check)

    # Inductor's own matmul fuses the scale into its epilogue. cuBLAS needs a second kernel for it.
    own_product = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    peers = forms_of_peer(
        {
            "torch._int_mm and a compiled scale": partial(peer, {}),
            "torch._int_mm fused by max-autotune": partial(peer, own_product),
        }
    )
    for layout, right in ("N by K", b), ("K by N", b.T.contiguous()):
        with attempt(name := f"gemm_i8_dequant {n}^3, b of {layout}"):
            out = torch.full_like(want, torch.nan)
            args = [share(dev, t) for t in (a, right, out)]
            args += [1.0, share(dev, scales), right is b]
            ours = timed(dev, lambda cb, _, args=args: ops.gemm_i8_dequant(cb, *args), REPEATS)
            ours()
            assert torch.equal(out, want)
            compare(name, "T op/s", 2 * n**3 / 1e12, ours, peers, rounds, microseconds)


def against_torch(dev, rounds):
    for result in torch.bfloat16, torch.float32:
        float_product(dev, rounds, 4096, 4096, 4096, result)
    for rows in 1, 4, 16, 64, 256:
        float_product(dev, rounds, rows, 8192, 4096, copies=8)
    int_products(dev, rounds, 4096)
