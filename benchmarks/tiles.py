"""The two kernels of examples/tiles.py, timed in turn with torch, and checked against float64.

The CPU works in f32. CUDA works in bf16, against cuBLAS and SDPA's flash and cuDNN kernels.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import ferrule as fr
from _timing import HAS_TORCH, attempt, compare, finish, forms_of_peer, timed

if HAS_TORCH:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    import _torch_graphs
    from _torch_graphs import check_close, share

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tiles.py"))
# By backend: the type, its tolerance, and the calls that one timing averages.
SETTINGS = {"cpu": ("float32", 1e-5, 1), "cuda": ("bfloat16", 1e-2, 8)}
SIDES = {"cpu": (1024, 2048), "cuda": (4096,)}
HEADS_AND_LENGTHS = {"cpu": ((8, 2048), (4, 4096)), "cuda": ((32, 4096),)}
SDPA_KERNELS = {
    "cpu": {"SDPA": "FLASH_ATTENTION"},
    "cuda": {"SDPA flash": "FLASH_ATTENTION", "SDPA cuDNN": "CUDNN_ATTENTION"},
}


def measure(dev, name, operations, record, inputs, want, peers, rounds):
    """Prints a row for each of `peers`, which are functions of the inputs."""
    _, tolerance, repeats = SETTINGS[dev.backend]
    check = partial(check_close, want=want, tolerance=tolerance)
    out = torch.full_like(want, torch.nan, dtype=inputs[0].dtype)
    tensors = [share(dev, tensor) for tensor in (*inputs, out)]
    ours = timed(dev, lambda cb, _: record(cb, *tensors), repeats)
    ours()
    check(out)
    for peer, work in peers.items():
        make = partial(
            _torch_graphs.timed, lambda _, work=work: work(*inputs), repeats, dev.backend, check
        )
        compare(name, "GFLOP/s", operations / 1e9, ours, forms_of_peer({peer: make}), rounds)


def normal(dev, *shape):
    return torch.randn(shape, dtype=getattr(torch, SETTINGS[dev.backend][0]), device=dev.backend)


def gemm(dev, name, side, rounds):
    a, b, out = normal(dev, 3, side, side)
    peers = {"cuBLAS" if dev.backend == "cuda" else "torch.mm": partial(torch.mm, out=out)}
    want = a.double() @ b.double()
    measure(dev, name, 2 * side**3, EXAMPLE["record_gemm"], (a, b), want, peers, rounds)


def exact_head(q, k, v):
    scores = q.double() @ k.double().T / q.shape[1] ** 0.5
    unseen = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(unseen, -torch.inf).softmax(-1) @ v.double()


def sdpa(kernel, q, k, v):
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        return scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def attention(dev, name, heads, length, dim, rounds):
    inputs = tuple(normal(dev, 3, heads, length, dim))
    want = torch.stack(list(map(exact_head, *inputs)))
    peers = {peer: partial(sdpa, kernel) for peer, kernel in SDPA_KERNELS[dev.backend].items()}
    operations = 2 * heads * length**2 * dim  # the causal half
    measure(dev, name, operations, EXAMPLE["record_attention"], inputs, want, peers, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        if not HAS_TORCH or dev.backend not in SETTINGS:
            print("left out: tiles needs torch, on the CPU or CUDA")
            return
        if dev.backend == "cpu":
            torch.set_num_threads(dev.limits.compute_units)
        print(f"{dev.name}; {SETTINGS[dev.backend][0]}; medians of {args.rounds} rounds")
        for side in SIDES[dev.backend]:
            with attempt(name := f"gemm of {side} cubed"):
                gemm(dev, name, side, args.rounds)
        for heads, length in HEADS_AND_LENGTHS[dev.backend]:
            for dim in 64, 128:
                with attempt(name := f"causal attention of {length}, {heads} heads of {dim}"):
                    attention(dev, name, heads, length, dim, args.rounds)
    finish()


if __name__ == "__main__":
    main()
