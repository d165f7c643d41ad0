"""Random strided views, each beside the same view of a NumPy array."""

import math
from dataclasses import dataclass

import numpy as np

import ferrule as fr


@dataclass
class Twin:
    """`tensor` is a view of `base`, and `array` is the same view of `mirror`."""

    base: fr.Tensor
    mirror: np.ndarray
    tensor: fr.Tensor
    array: np.ndarray

    def check(self):
        """The whole base must match, so a write to a gap shows."""
        np.testing.assert_array_equal(self.base.numpy(), self.mirror, strict=True)


def random_shape(rng, rank=None, longest=9):
    rank = rng.integers(0, 4) if rank is None else rank
    return tuple(int(n) for n in rng.choice([0, *[1] * 4, *[*range(2, longest + 1)] * 3], rank))


def random_values(rng, shape, dtype):
    """Small whole numbers, with which every dtype computes exactly."""
    return rng.integers(0, 2 if dtype is fr.bool_ else 100, shape).astype(dtype.dtype)


def random_recipe(rng, shape, broadcasts=False):
    """The shape of a base, and a function that takes a view of `shape` from such a base."""
    repeated = [broadcasts and rng.random() < 0.25 for _ in shape]
    # For each axis of the base: its extent, the index that is applied, and the view's axis or None.
    axes = []
    for axis, extent in enumerate(shape):
        count = 1 if repeated[axis] else extent
        step, before, after = rng.choice([1, 1, 1, 2, 3]), *rng.choice([0, 0, 1, 2], 2)
        axes.append(
            (before + count * step + after, slice(before, before + count * step, step), axis)
        )
    if rng.random() < 0.3:
        axes.append((3, int(rng.integers(-3, 3)), None))
    if rng.random() < 0.6:
        axes = [axes[n] for n in rng.permutation(len(axes))]
    order = np.argsort([axis for *_, axis in axes if axis is not None])

    def take(base):
        view = base[(*(index for _, index, _ in axes), ...)]
        if isinstance(view, fr.Tensor):
            return view.permute(order).broadcast_to(shape) if any(repeated) else view.permute(order)
        return (
            np.broadcast_to(view.transpose(order), shape)
            if any(repeated)
            else view.transpose(order)
        )

    return tuple(int(extent) for extent, *_ in axes), take


def random_view(dev, rng, shape, dtype, broadcasts=False, values=random_values):
    base_shape, take = random_recipe(rng, shape, broadcasts)
    mirror = np.array(values(rng, base_shape, dtype), dtype.dtype)
    base = dev.tensor(mirror, dtype)
    return Twin(base, mirror, take(base), take(mirror))


def random_view_of(rng, base, mirror, shape):
    """A writable view of `shape` somewhere in a flat base, so that two of them may overlap."""
    while math.prod((recipe := random_recipe(rng, shape))[0]) > base.size:
        pass
    base_shape, take = recipe
    size = math.prod(base_shape)
    start = int(rng.integers(0, min(base.size - size, 6) + 1))
    tensor, array = (take(x[start : start + size].reshape(base_shape)) for x in (base, mirror))
    return Twin(base, mirror, tensor, array)
