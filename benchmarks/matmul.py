"""Matrix products against the memory's bandwidth, and on CUDA against torch, timed in turn."""

import argparse

import numpy as np

import ferrule as fr
from _timing import HAS_TORCH, bandwidth, compare, timed, timed_in_torch
from ferrule import ops

rng = np.random.default_rng(0)


def matvec(dev, rounds):
    """The matrix is several times any cache, so that each pass reads it from memory."""
    tile, copies = rng.standard_normal((1024, 4096), np.float32), 96
    x = dev.tensor(rng.standard_normal(4096, np.float32))
    out, limit = dev.empty(1024 * copies, fr.f32), bandwidth(dev)

    def repeated(t):
        whole = dev.empty((copies, *t.shape), t.dtype)
        with dev.command_buffer() as cb:
            for i in range(copies):
                cb.copy(t, whole[i])
        return whole.reshape((-1, t.shape[1]))

    for qdtype in None, *fr.QuantDType:
        if qdtype is None:
            w, values = repeated(dev.tensor(tile, fr.bf16)), tile.astype(fr.bf16.dtype)
        else:
            q = dev.quantize(tile, qdtype)
            w, values = (
                fr.QuantTensor(qdtype, repeated(q.data), repeated(q.scales)),
                q.dequantize(),
            )
        repeats = 4 if dev.backend == "cpu" else 20
        ours = timed(dev, lambda cb, w=w: ops.matmul(cb, x, w, out), repeats)
        name = f"GEMV {qdtype.value if qdtype else 'bf16'} {w.shape}"
        compare(name, "GB/s", ours, w.nbytes / 1e9, *limit, rounds)
        want = np.tile(values.astype(np.float64) @ x.numpy(), copies)
        np.testing.assert_allclose(out.numpy(), want, atol=1e-3)


def gemm(dev, rounds):
    import torch

    n, repeats = 4096, 20
    operations = 2 * n**3 / 1e12
    x, w = (dev.tensor(rng.standard_normal((n, n), np.float32), fr.bf16) for _ in range(2))
    a, b = (dev.tensor(rng.integers(-128, 128, (n, n), np.int8)) for _ in range(2))
    scales = dev.tensor(rng.random(n, np.float32))
    narrow, wide = dev.empty((n, n), fr.bf16), dev.empty((n, n), fr.f32)
    tx, tw, ta, tb, t_scales = map(torch.from_dlpack, (x, w, a, b, scales))

    ours = timed(dev, lambda cb: ops.matmul(cb, x, w, narrow), repeats)
    peer = timed_in_torch(lambda: tx @ tw.T, repeats)
    compare(f"bf16 {n}^3", "T/s", ours, operations, "torch", peer, operations, rounds)
    torch.testing.assert_close(torch.from_dlpack(narrow), tx @ tw.T, rtol=2**-7, atol=1e-2)

    # torch is given its best layout, a column-major b, both times.
    peer = timed_in_torch(lambda: torch._int_mm(ta, tb.T) * t_scales, repeats)
    for flip, right in (True, b), (False, dev.tensor(b.numpy().T)):

        def record(cb, flip=flip, right=right):
            ops.gemm_i8_dequant(cb, a, right, wide, 1.0, scales, transpose_b=flip)

        name, ours = (
            f"gemm_i8_dequant {n}^3, b is {'N, K' if flip else 'K, N'}",
            timed(dev, record, repeats),
        )
        wide.write(np.zeros((n, n), np.float32))
        compare(
            name, "T/s", ours, operations, "torch._int_mm and a scale", peer, operations, rounds
        )
        assert torch.equal(torch.from_dlpack(wide), torch._int_mm(ta, tb.T) * t_scales)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        print(f"{dev.name}; medians of {args.rounds} rounds")
        matvec(dev, args.rounds)
        if dev.backend == "cuda" and HAS_TORCH:
            gemm(dev, args.rounds)


if __name__ == "__main__":
    main()
