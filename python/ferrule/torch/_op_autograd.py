"""What autograd does with the custom op of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Backward = Callable[..., Any]


def _raise_missing(
    grad: torch.Tensor, size: Sequence[int], dtype: torch.dtype, kernel: str
) -> torch.Tensor:
    raise RuntimeError(
        f"the op of the kernel '{kernel}' has no gradient; "
        "give ferrule.torch.op a backward=, or detach the op's inputs"
    )


# An op, so that a graph that is compiled with gradients enabled fails only if its backward runs.
_missing_gradient = torch.library.custom_op(
    "ferrule::missing_gradient", _raise_missing, mutates_args=()
)
_missing_gradient.register_fake(lambda grad, size, dtype, kernel: grad.new_empty(size, dtype=dtype))


def register_backward(op: torch.library.CustomOpDef, kernel: str, backward: Backward) -> None:
    """Makes `backward(*grads, *args)` give the gradients of `op`, which mutates nothing."""

    def save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.numbers = [None if isinstance(arg, torch.Tensor) else arg for arg in inputs]
        ctx.save_for_backward(*(arg for arg in inputs if isinstance(arg, torch.Tensor)))

    def differentiate(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = backward(*grads, *_merged(ctx.numbers, tensors))
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(tensors):
            raise TypeError(
                f"the backward of '{kernel}' gave {len(found)} gradients for {len(tensors)} tensor "
                "arguments; return one for each, or None, and nothing for a scalar"
            )
        gradients = iter(found)
        return tuple(next(gradients) if number is None else None for number in ctx.numbers)

    op.register_autograd(differentiate, setup_context=save)


def _merged(numbers: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if number is None else number for number in numbers]


def refuse_backward(op: torch.library.CustomOpDef, kernel: str) -> None:
    """Makes a backward pass through `op`, which mutates nothing, raise `RuntimeError`."""

    def save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.likes = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]

    def differentiate(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        grad = next(grad for grad in grads if grad is not None)
        return tuple(
            _missing_gradient(grad, *like, kernel) if is_needed else None
            for like, is_needed in zip(ctx.likes, ctx.needs_input_grad, strict=True)
        )

    op.register_autograd(differentiate, setup_context=save)
