"""What a call of `ferrule.torch.op` costs, against a `torch.library` custom op that does nothing.

The empty op only allocates its result. Ours also runs a kernel, and on the CPU waits for it.
"""

import argparse
import time

import torch

import ferrule as fr
import ferrule.torch
from _timing import attempt, compare, finish, microseconds

CALLS = 200


@fr.kernel
def scale(x: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
    i = fr.global_id()
    out[i] = a * x[i]


@fr.kernel
def scale_in_place(x: fr.InOut[fr.f32], a: fr.f32):
    x[fr.global_id()] *= a


@torch.library.custom_op("benchmark::empty", mutates_args=())
def empty(x: torch.Tensor, a: float) -> torch.Tensor:
    return torch.empty_like(x)


def save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


empty.register_autograd(lambda ctx, grad: (grad, None), setup_context=save)


def timer(function, x):
    def run():
        began = time.perf_counter()
        for _ in range(CALLS):
            function(x, 2.0)
        if x.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / CALLS

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=101)
    args = parser.parse_args()
    scaled = ferrule.torch.op(scale, backward=lambda grad, x, a: a * grad)
    with_rules = ferrule.torch.op(scale, lambda x, a: torch.empty_like(x), lambda x, a: x.numel())
    print(f"{args.device}, torch {torch.__version__}; medians of {args.rounds} rounds")
    x = torch.randn(16, 16, device=args.device)
    for name, function, given, mode in [
        ("contiguous", scaled, x, torch.enable_grad),
        ("transposed", scaled, x.T, torch.enable_grad),
        ("with outputs= and threads=", with_rules, x, torch.enable_grad),
        ("in place", ferrule.torch.op(scale_in_place), torch.zeros_like(x), torch.enable_grad),
        ("tracked by autograd", scaled, x.clone().requires_grad_(), torch.enable_grad),
        ("in inference mode", scaled, x, torch.inference_mode),
    ]:
        with attempt(name), mode():
            given = given.clone() if torch.is_inference_mode_enabled() else given
            expected, result = 2 * given, function(given, 2.0)
            torch.testing.assert_close(given if result is None else result, expected)
            ours, peers = timer(function, given), {"empty op": timer(empty, given)}
            compare(f"256 f32, {name}", "calls/ms", 1e-3, ours, peers, args.rounds, microseconds)
    finish()


if __name__ == "__main__":
    main()
