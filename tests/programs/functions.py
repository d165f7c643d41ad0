"""The functions from an f32 to an f32, with their references and tolerances."""

import math

import numpy as np

import ferrule as fr
from ferrule.ir import Op
from programs.values import assert_same_bits, edges

# For each: the intrinsic, a float64 reference, and the error in ULPs that docs/kernels.md allows.
# An error of up to 0.5 means an exact or correctly rounded result, the same on every backend.
FUNCTIONS = {
    "exp": (fr.exp, np.exp, 4),
    "exp2": (fr.exp2, np.exp2, 4),
    "log": (fr.log, np.log, 4),
    "log2": (fr.log2, np.log2, 4),
    "rsqrt": (fr.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "tanh": (fr.tanh, np.tanh, 5),
    "sin": (fr.sin, np.sin, 4),
    "cos": (fr.cos, np.cos, 4),
    "erf": (fr.erf, np.vectorize(math.erf), 4),
    "sqrt": (fr.sqrt, np.sqrt, 0.5),
    "floor": (fr.floor, np.floor, 0),
    "rint": (fr.rint, np.rint, 0),
}
# The operators whose bits differ between backends, each with its reference and ULPs. A generated
# program stores their results in INEXACT_OUTPUT, one row for each, and computes nothing from them.
INEXACT = {
    Op[name.upper()]: [reference, ulps]
    for name, (_, reference, ulps) in FUNCTIONS.items()
    if ulps > 0.5 and name != "rsqrt"
}
INEXACT[Op.POW] = [np.power, 16]
INEXACT_OUTPUT = "inexact"


def assert_within_ulps(got, exact, ulps):
    want = exact.astype(np.float32)
    special = ~np.isfinite(want) | (exact == 0)
    assert_same_bits(got[special], want[special])
    normal = ~special & (abs(want) >= 2.0**-126)
    errors = abs(got[normal] - exact[normal]) / np.spacing(abs(want[normal]))
    assert np.max(errors, initial=0) <= ulps
    assert np.all(abs(got[~special & ~normal]) <= 2.0**-126)


def points():
    rng = np.random.default_rng(0)
    spread = np.exp2(rng.uniform(-120, 127, 8000)) * rng.choice([-1, 1], 8000)
    near = rng.normal(0, 2, 20000), rng.uniform(-110, 110, 8000), np.arange(999) * np.pi / 2
    ends = [100, -100, 88.7, -87.3, 127.99, -125.99], np.arange(-160, 160, 0.5)
    return np.concatenate([edges(fr.f32), *ends, spread, *near]).astype(np.float32)
