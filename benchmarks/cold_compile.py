"""Times the first call of a tile GEMM on CUDA against Triton's, with empty caches.

Each round is a new process for each side. A process first runs a kernel that adds two tiles, so
that neither side is charged for loading its compiler or, in Triton's case, for building its
driver's stub. The time runs from the Python source to the result being ready.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ferrule as fr
from _torch_graphs import check_close, share

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import tiles


@fr.kernel
def add(a: fr.In[fr.bf16, 2], b: fr.In[fr.bf16, 2], out: fr.Out[fr.bf16, 2]):
    at, shape = (0, 0), (16, 16)
    fr.tile_store(out, at, fr.tile_load(a, at, shape) + fr.tile_load(b, at, shape))


def first_call(side):
    a, b, out = torch.randn(3, 1024, 1024, dtype=torch.bfloat16, device="cuda")
    if side == "triton":
        import _triton_axpy
        import _triton_gemm

        _triton_axpy.launch(out, a, b, 1.0, False)
        torch.cuda.synchronize()
        began = time.perf_counter()
        _triton_gemm.launch(a, b, out, **tiles.GEMM_TILES["cuda"])
        torch.cuda.synchronize()
    else:
        dev = fr.Device("cuda")
        tensors = [share(dev, t) for t in (a, b, out)]
        add[256](*tensors)
        dev.synchronize()
        began = time.perf_counter()
        with dev.command_buffer() as cb:
            tiles.record_gemm(cb, *tensors)
        dev.synchronize()
    seconds = time.perf_counter() - began
    check_close(out, a.float() @ b.float(), 1e-2)
    return seconds


def in_a_new_process(side):
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("FERRULE_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), folder)
        command = sys.executable, __file__, "--side", side
        return float(subprocess.check_output(command, env=os.environ | caches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=("ferrule", "triton"), help="time one side, here")
    args = parser.parse_args()
    if args.side:
        return print(first_call(args.side))
    pairs = [[in_a_new_process(x) for x in ("ferrule", "triton")] for _ in range(args.rounds)]
    ours, theirs = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(f"cold compile of gemm {ours:.0f} ms   Triton {theirs:.0f} ms   ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
