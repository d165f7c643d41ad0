"""Checks that cannot fail are left out, and no others."""

import itertools
import operator
import random

import pytest

import ferrule as fr
from ferrule import ir
from ferrule.ir import _descriptor as d
from ferrule.ir._intervals import Intervals

PRIMITIVES = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << b if 0 <= b < 32 else None,
    "shr": lambda a, b: a >> b if 0 <= b < 32 else None,
    "div": lambda a, b: int(a / b) if b else None,
    "rem": lambda a, b: a - int(a / b) * b if b else None,
}


@pytest.mark.parametrize("op", PRIMITIVES)
@pytest.mark.parametrize(("dtype", "least"), [(fr.i32, -(2**31)), (fr.u32, 0)])
def test_every_result_lies_in_its_interval(op, dtype, least):
    chooser, (a, b, result) = random.Random(0), (d.Value(id_, dtype) for id_ in range(3))
    starts = [x for x in (least, -9, -2, 0, 1, 3, 25, 2**16, least + 2**32 - 8) if x >= least]
    for lows in itertools.product(starts, repeat=2):
        intervals, spans = Intervals(), [range(x, x + chooser.randint(1, 8)) for x in lows]
        for value, span in zip((a, b), spans, strict=True):
            intervals.assume(value, span[0], span[-1])
        intervals.derive(d.Compute(result, op, (a, b)))
        low, high = intervals[result]
        for exact in itertools.starmap(PRIMITIVES[op], itertools.product(*spans)):
            assert exact is None or low <= (exact - least) % 2**32 + least <= high


def checked_arrays(kernel):
    return {site.array for site in ir.lower_for_emit(kernel.program).sites}


@pytest.mark.parametrize("short", [0, 1])
def test_only_an_index_that_can_pass_the_end_is_checked(short):
    @fr.kernel(workgroup_size=64)
    def kernel(n: fr.i32):
        by_id, by_lane = fr.shared(fr.i32, 64 - short), fr.shared(fr.i32, 32 - short)
        strided, vectors = fr.shared(fr.i32, 200 - short), fr.shared(fr.i32, 256 - short)
        down, masked = fr.shared(fr.i32, 100), fr.shared(fr.i32, 16 - short)
        by_id[fr.local_id()] = by_lane[fr.lane_id()] = masked[n & 15] = n
        fr.store(vectors, fr.local_id() * 4, (n, n, n, n))
        for j in range(fr.local_id(), 200, 64):
            strided[j] = n
        for j in range(99, -1 - short, -1):
            down[j] = n

    every = {"by_id", "by_lane", "strided", "vectors", "down", "masked"}
    assert checked_arrays(kernel) == (every if short else set())


def test_a_local_id_is_unbounded_where_a_dispatch_chooses_the_group():
    @fr.kernel(workgroup_size=8)
    def kernel():
        mine = fr.local(fr.i32, 8)
        mine[fr.local_id()] = 1

    assert checked_arrays(kernel) == {"mine"}
