"""A seeded generator of small PyTorch functions, with views, broadcasts, mutation and mixed types.

Values are small multiples of a half, and the ops are those that round only once. So a compiled
function must give eager's very bits, and one wrong element cannot hide in a tolerance.
"""

import math
import random

import torch

from torch_cases import same_layout

DTYPES = (
    *[torch.float32] * 3,
    *(torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)


def make_inputs(seed):
    """Tensors of related shapes, some strided, and some views of one another."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sides = [draw.choice((1, 2, 3, 4, 6, 9, 16, 33, 40)) for _ in range(draw.randint(1, 3))]
    inputs = []
    for _ in range(draw.randint(2, 4)):
        if inputs and draw.random() < 0.15:
            other = draw.choice(inputs)
            inputs.append(other[draw.randrange(len(other)) :].view(-1, *other.shape[1:]))
            continue
        shape = [draw.choice((n, n, n, 1)) for n in sides[draw.choice((0, 0, len(sides) - 1)) :]]
        order, step = draw.sample(range(len(shape)), len(shape)), draw.choice((1, 1, 1, 2))
        stored = [shape[axis] * step for axis in order]
        values = (torch.randint(-6, 7, stored, generator=generator) / 2).to(torch.float32)
        dtype = draw.choice(DTYPES)
        values = (values.abs() if dtype is torch.uint8 else values).to(dtype)
        values = values.permute([order.index(axis) for axis in range(len(shape))])
        inputs.append(values[(slice(step - 1, None, step),) * len(shape)])
    return inputs


def _axis(draw, t):
    return draw.randrange(t.ndim)


def _slice(draw, t):
    axis = _axis(draw, t)
    start = draw.randrange(t.shape[axis])
    end = draw.randint(start + 1, t.shape[axis])
    return f"[{':, ' * axis}{start}:{end}:{draw.choice((1, 1, 2, 3))}]"


def _view(draw, a, t):
    axis, n = _axis(draw, t), t.numel()
    factor = draw.choice([d for d in range(1, n + 1) if n % d == 0])
    return draw.choice(
        [
            f"{a}{_slice(draw, t)}",
            f"{a}{_slice(draw, t)}",
            f"{a}.transpose({axis}, {_axis(draw, t)})",
            f"{a}.reshape({factor}, -1)",
            f"{a}.flatten()",
            f"{a}.unsqueeze({axis})",
            f"{a}.select({axis}, {draw.randrange(t.shape[axis])})",
            f"{a}.expand(2, {', '.join(['-1'] * t.ndim)})",
            f"{a}.chunk(2, {axis})[-1]",
            f"{a}.diagonal(0, 0, -1)",
            f"{a}.unfold({axis}, 2, {draw.choice((1, 2))})",
            f"{a}.contiguous()",
            f"{a}.clone()",
        ]
    )


def _indices(draw, t, axis, distinct):
    extent = t.shape[axis]
    count = draw.randint(1, min(extent, 4))
    picked = draw.sample(range(extent), count) if distinct else draw.choices(range(extent), k=count)
    return f"torch.tensor({picked}, device=where)", count


def _value(draw, a, t, b, c):
    axis, number = _axis(draw, t), draw.choice((2, -1, 3, 0.5, -1.5, True))
    indices, _ = _indices(draw, t, axis, distinct=False)
    keep = draw.random() < 0.5
    return draw.choice(
        [
            *(f"{a} {op} {b}" for op in ("+", "-", "*", "+", "<", "==", "&")),
            f"{a} {draw.choice('+-*>')} {number}",
            f"torch.{draw.choice(('maximum', 'minimum', 'logical_xor'))}({a}, {b})",
            f"torch.where({a} > 0, {b}, {c})",
            f"{a}.{draw.choice(('abs', 'neg', 'relu', 'floor', 'sign', 'tril'))}()",
            f"{a}.clamp(0, 100).to({draw.choice(DTYPES)})",
            f"{a}.masked_fill({b} > 0, 2)",
            f"{a}.{draw.choice(('amax', 'amin', 'argmax', 'any'))}({axis}, keepdim={keep})",
            f"{a}.float().sum({axis}, keepdim={keep})",
            f"{a} - {a}.amax({axis}, keepdim=True)",
            f"{a}.float().cumsum({axis})",
            f"{a}.float() @ {b}.float().transpose(0, -1)",
            f"torch.cat([{a}, {b}, {a}][:{draw.randint(2, 3)}] * {draw.randint(1, 2)}, {axis})",
            f"torch.nn.functional.pad({a}, ({draw.randint(-1, 2)}, {draw.randint(0, 2)}), value=1)",
            f"{a}.flip({axis})",
            f"{a}.roll(1, {axis})",
            f"{a}.index_select({axis}, {indices})",
            f"{a}[{':, ' * axis}{indices} - {t.shape[axis]}]",
            f"{a} + torch.arange({a}.shape[-1], device=where)",
        ]
    )


def _mutation(draw, a, t, b):
    axis = _axis(draw, t)
    distinct, count = _indices(draw, t, axis, distinct=True)
    repeated, repeats = _indices(draw, t, axis, distinct=False)
    return draw.choice(
        [
            f"{a}.add_({b})",
            f"{a}.mul_(2)",
            f"{a}.copy_({b})",
            f"{a}.copy_({a}.flip({axis}))",
            f"{a}{_slice(draw, t)}.fill_(1)",
            f"{a}{_slice(draw, t)}.sub_(1)",
            f"{a}.masked_fill_({b} > 0, 3)",
            f"{a}.relu_()",
            f"{a}.index_copy_({axis}, {distinct}, {b}.narrow({axis}, 0, {count}) + 1)",
            f"{a}.index_add_({axis}, {repeated}, {b}.narrow({axis}, 0, {repeats}).clone())",
        ]
    )


def _is_exact(t):
    """Whether no later sum or product of such values can depend on its order or its type."""
    values = t.double()
    is_coarse = bool((values * 8 == (values * 8).round()).all())
    return 0 < t.numel() <= 5000 and t.ndim <= 5 and is_coarse and values.abs().max() < 30


def _overlaps_itself(t):
    offsets = torch.arange(math.prod(t.shape) and t.untyped_storage().nbytes())
    return offsets.as_strided(t.shape, t.stride()).unique().numel() < t.numel()


def _shares(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def copied(tensors, where=None):
    """Copies that share memory as the tensors do."""
    copies = []
    for t in tensors:
        earlier = (copy for other, copy in zip(tensors, copies, strict=False) if _shares(t, other))
        base = next(earlier, None)
        is_new = base is None
        copies.append(
            same_layout(t, where)
            if is_new
            else base.as_strided(t.shape, t.stride(), t.storage_offset())
        )
    return copies


def make_function(seed, inputs, length=14):
    """Returns the function, which takes a device and the inputs, and its source."""
    draw, lines = random.Random(seed), []
    values = {f"x{n}": t for n, t in enumerate(copied(inputs))}
    parameters = ", ".join(values)
    while len(lines) < length:
        recent = [name for name in values if values[name].ndim]
        a, (b, c) = draw.choice(recent[-4:] + recent), draw.choices(list(values), k=2)
        t, kind = values[a], draw.random()
        if kind < 0.25:
            # PyTorch leaves undefined a write that overlaps itself, or what it reads.
            if _overlaps_itself(t) or (b != a and _shares(t, values[b])):
                continue
            expression = _mutation(draw, a, t, b)
        else:
            expression = _view(draw, a, t) if kind < 0.5 else _value(draw, a, t, b, c)
        trial = dict(zip(values, copied(list(values.values())), strict=True))
        try:
            result = eval(expression, {"torch": torch, "where": "cpu"}, trial)
        except (RuntimeError, IndexError, TypeError):
            continue
        if _is_exact(result):
            values = trial | {(name := f"v{len(lines)}"): result}
            lines.append(f"    {name} = {expression}\n")
    returned = [*list(values)[-2:], *draw.sample(list(values), 3)]
    source = f"def function(where, {parameters}):\n{''.join(lines)}    return {', '.join(returned)}"
    exec(source, namespace := {"torch": torch})
    return namespace["function"], source
