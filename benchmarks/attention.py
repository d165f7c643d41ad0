"""Attention in bf16, timed in turn with each of torch's kernels, and checked against float64.

There are 32 query heads and 8 KV heads. Both torch and ferrule get the length as a constant.
"""

import argparse

import ferrule as fr
from _timing import HAS_TORCH, attempt, finish


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        if not HAS_TORCH or dev.backend == "metal":
            print("left out: attention needs torch, on the CPU or CUDA")
            return
        from _attention_peers import measure

        print(f"{dev.name}; medians of {args.rounds} rounds")
        prompt, context = (256, 2048) if dev.backend == "cpu" else (4096, 32768)
        for work, rows, length in ("prefill of", prompt, prompt), ("decode at", 1, context):
            for dim in 64, 128:
                with attempt(name := f"{work} {length}, head_dim {dim}"):
                    measure(dev, name, rows, length, dim, args.rounds)
    finish()


if __name__ == "__main__":
    main()
