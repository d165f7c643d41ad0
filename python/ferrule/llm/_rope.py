"""Rotary position embeddings: each variant's frequencies, and the tables that the ops read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.llm._settings import Settings

KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


@dataclass(frozen=True, eq=False)
class Rope:
    """How the pairs of a head's elements turn. Pairs beyond the frequencies stay as they are."""

    frequencies: NDArray[Any]  # radians a position
    amplitude: float = 1.0
    reach: int = 0  # positions that the scaling is made for, if max_position_embeddings may not say
    # LongRoPE turns every position of a sequence by `long_frequencies` once it is past this length.
    short_length: int | None = None
    long_frequencies: NDArray[Any] | None = None

    def tables(self, positions: int, head_dim: int, is_long: bool) -> NDArray[np.float32]:
        """The cosines and the sines, as (2, positions, head_dim / 2)."""
        frequencies = self.long_frequencies if is_long else self.frequencies
        assert frequencies is not None
        # The angles are rounded to f32, as they were in training.
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
        tables = np.zeros((2, positions, head_dim // 2), np.float32)
        tables[0] = 1
        tables[0, :, : len(frequencies)] = self.amplitude * np.cos(angles)
        tables[1, :, : len(frequencies)] = self.amplitude * np.sin(angles)
        return tables

    def element_order(self, head_dim: int) -> NDArray[np.intp]:
        """The order of a head's elements in which those that turn together are half a head apart.

        A partial RoPE turns only a head's first elements. Putting queries and keys in the same new
        order leaves their products as they were.
        """
        turned, still = np.split(np.arange(head_dim), [2 * len(self.frequencies)])
        return np.hstack([turned.reshape(2, -1), still.reshape(2, -1)]).reshape(-1)


NO_ROPE = Rope(np.empty(0), long_frequencies=np.empty(0))


def parse_rope(settings: Settings, head_dim: int, max_positions: int) -> Rope:
    """`settings` has the keys of transformers' `rope_parameters`."""
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in KINDS:
        raise ValueError(f"the RoPE type is {kind!r}; use a model with one of {', '.join(KINDS)}")
    turned = int(head_dim * settings.positive("partial_rotary_factor", 1))
    if turned % 2 or not 0 < turned <= head_dim:
        raise ValueError(
            f"partial_rotary_factor selects {turned} of a head's {head_dim} elements; "
            "it must select an even number of them"
        )
    theta = settings.positive("rope_theta")
    plain = theta ** -(np.arange(0, turned, 2) / turned)
    if kind in ("default", "dynamic"):  # "dynamic" differs only past max_position_embeddings
        return Rope(plain)
    if kind == "linear":
        return Rope(plain / settings.positive("factor"))
    original = settings.whole("original_max_position_embeddings", max_positions)
    if kind == "llama3":
        return _llama3(settings, plain, original)
    factor = settings.positive("factor", max_positions / original)
    if kind == "yarn":
        return _yarn(settings, plain, theta, original, factor)
    amplitude = math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1
    return Rope(
        plain / settings.positives("short_factor", len(plain)),
        settings.positive("attention_factor", amplitude),
        short_length=original,
        long_frequencies=plain / settings.positives("long_factor", len(plain)),
    )


def _llama3(settings: Settings, plain: NDArray[Any], original: int) -> Rope:
    """Keeps the high frequencies, divides the low ones by the factor, and blends in between."""
    turns = plain * original / math.tau  # over the original context
    band = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    return Rope(plain * np.interp(turns, band, (1 / settings.positive("factor"), 1)))


def _yarn(
    settings: Settings, plain: NDArray[Any], theta: float, original: int, factor: float
) -> Rope:
    """Like Llama 3's, but the blend is linear in a pair's index, and the scores are sharpened."""

    def pair_that_makes(turns: float) -> float:
        return len(plain) * math.log(original / (turns * math.tau), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_makes(settings.positive("beta_fast", 32))
    last = pair_that_makes(settings.positive("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
    amplitude = gain(1)
    if settings.get("mscale", 0) and settings.get("mscale_all_dim", 0):
        amplitude = gain(settings.positive("mscale")) / gain(settings.positive("mscale_all_dim"))
    return Rope(
        plain * (1 - slowed + slowed / factor),
        settings.positive("attention_factor", amplitude),
        reach=int(original * factor),
    )
