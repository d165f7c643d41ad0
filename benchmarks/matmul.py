"""Matrix products against the memory's bandwidth, and against torch, timed in turn."""

import argparse
import re

import numpy as np

import ferrule as fr
from _timing import HAS_TORCH, attempt, bandwidth, compare, finish, timed
from ferrule import ops

rng = np.random.default_rng(0)


def matvec(dev, rounds):
    """GEMV on a matrix several times larger than any cache, so each pass reads it from memory."""
    tile, copies = rng.standard_normal((1024, 4096), np.float32), 96
    x = dev.tensor(rng.standard_normal(4096, np.float32))
    out, (limit, one_pass, gigabytes) = dev.empty(1024 * copies, fr.f32), bandwidth(dev)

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
        with attempt(name := f"GEMV {qdtype.value if qdtype else 'bf16'} {w.shape}"):
            ours = timed(dev, lambda cb, _, w=w: ops.matmul(cb, x, w, out), repeats)
            ours()
            want = np.tile(values.astype(np.float64) @ x.numpy(), copies)
            np.testing.assert_allclose(out.numpy(), want, atol=1e-3)
            amount = w.nbytes / 1e9
            same_bytes = {limit: lambda amount=amount: one_pass() * amount / gigabytes}
            compare(name, "GB/s", amount, ours, same_bytes, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the rows' names")
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        print(f"{dev.name}; medians of {args.rounds} rounds")
        if args.only.search("GEMV"):
            matvec(dev, args.rounds)
        if dev.backend != "metal" and HAS_TORCH:
            from _matmul_peers import against_torch

            against_torch(dev, args.rounds, args.only)
    finish()


if __name__ == "__main__":
    main()
