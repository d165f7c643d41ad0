"""Templates on a device: each dispatch finds the kernel for its tensors' types."""

from typing import Any

import numpy as np
import pytest

import ferrule as fr


@fr.kernel
def scaled(x: fr.In[Any], out: fr.Out[Any], *, BY):
    i = fr.global_id()
    out[i] = x.dtype(x[i] * BY)


def test_one_command_buffer_takes_several_types_and_constants(dev):
    cases = [
        (fr.u8, fr.i32, 100),
        (fr.f16, fr.f32, 0.5),
        (fr.u8, fr.f32, 100),
        (fr.i32, fr.i32, 100),
    ]
    outs = [dev.zeros(3, target) for _, target, _ in cases]
    with dev.command_buffer() as cb:
        for (source, _, by), out in zip(cases, outs, strict=True):
            cb.dispatch(scaled.specialize(BY=by), [dev.tensor([1, 2, 3], source), out], 3)
    assert [out.numpy().tolist() for out in outs] == [
        [100, 200, 44],
        [0.5, 1, 1.5],
        [100, 200, 44],
        [100, 200, 300],
    ]


def test_a_template_is_launched_on_a_view(dev):
    x, out = dev.tensor(np.arange(6).reshape(2, 3), fr.i16), dev.zeros(6, fr.i64)
    scaled.specialize(BY=2)[6](x.T, out).wait()
    assert out.numpy().tolist() == [0, 6, 2, 8, 4, 10]


def test_what_is_still_open_is_named(dev):
    x, double = dev.zeros(4, fr.f32), scaled.specialize(BY=2)
    with pytest.raises(fr.ProgramError, match=r"scaled\.specialize\(BY=\.\.\.\)"):
        scaled[4](x, x)
    with pytest.raises(fr.BindError, match=r"scaled\.specialize\(x=fr\.f32, out=fr\.f32\)"):
        dev.pipeline(double)
    with pytest.raises(fr.BindError, match="takes 2 arguments"):
        double[4](x)
    with pytest.raises(fr.BindError, match="f16"):
        double.specialize(x=fr.f16)[4](x, x)
    assert dev.pipeline(double.specialize(x=fr.f32, out=fr.f32)).name == "scaled"
