"""Attention, timed in turn with each of torch's kernels, and checked against float64.

There are 32 query heads and 8 KV heads. Both torch and ferrule get the length as a constant. Each
row has the time of `precision="fast"`, and then each other time with its ratio to that.
"""

import argparse

import ferrule as fr
from _timing import HAS_TORCH, attempt, finish

# The length of a prefill, and the contexts of decode.
LENGTHS = {"cpu": (1024, (128, 2048)), "cuda": (4096, (32768, 128, 512, 2048, 8192))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dtype", choices=["bf16", "f16", "f32"], default="bf16")
    parser.add_argument("--only", default="", help="only the rows whose names contain this")
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        if not HAS_TORCH or dev.backend not in LENGTHS:
            print("left out: attention needs torch, on the CPU or CUDA")
            return
        from _attention_peers import measure

        print(f"{dev.name}; {args.dtype}; µs, as medians of {args.rounds} rounds")
        prompt, contexts = LENGTHS[dev.backend]
        cases = [("prefill of", prompt, prompt), *(("decode at", 1, n) for n in contexts)]
        for work, rows, length in cases:
            for dim in 64, 128:
                if args.only in (name := f"{work} {length}, head_dim {dim}"):
                    with attempt(name):
                        measure(dev, name, rows, length, dim, args.dtype, args.rounds)
    finish()


if __name__ == "__main__":
    main()
