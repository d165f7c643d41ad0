"""The sizes with which each backend runs a model. No choice here changes what is computed."""

from collections.abc import Mapping
from typing import NamedTuple


class Tuning(NamedTuple):
    """Ops choose their kernels by their tensors' sizes, so tensors come in a few *buckets*."""

    ahead: int  # steps kept queued beyond the one that the host is waiting for
    batches: tuple[int, ...]  # the buckets for the rows of a decode step
    # Where a `Param` makes a replay dearer, each count of rows up to this has a tape of its own.
    fixed_rows: int
    chunks: tuple[int, ...]  # the buckets for the tokens of a prefill pass
    narrow: bool  # whether "fast" passes activations between ops in 16 bits
    headroom: float  # the cache's spare room, as a share of the weights' size


TUNINGS: Mapping[str, Tuning] = {
    "cpu": Tuning(1, (1, 8, 32), 1, (32, 512), narrow=False, headroom=1 / 64),
    "cuda": Tuning(3, (1, 8, 16, 32, 64), 64, (64, 512, 4096), narrow=True, headroom=1 / 8),
    "metal": Tuning(3, (1, 8, 16, 32, 64), 1, (64, 512), narrow=True, headroom=1 / 64),
}


def bucket(count: int, buckets: tuple[int, ...]) -> int:
    """The first of `buckets` that holds `count`, or else a multiple of the last."""
    return next((size for size in buckets if size >= count), count + -count % buckets[-1])
