"""Work on torch's MPS tensors, which an impostor makes of the stand-in's MTLBuffers."""

import ctypes

import pytest

import ferrule as fr
from common import affine, bump, u32, values
from torch_impostor import METAL, Tensor, reader, replays

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def mps(memory, skipped, **options):
    """Two elements of `memory`, which is a whole MTLBuffer."""
    capsule = memory.__dlpack__()
    buffer = ctypes.c_void_p.from_address(_pointer(capsule, b"dltensor")).value
    return Tensor(METAL, buffer, 2, skipped, **options)


@pytest.mark.parametrize("folds_offset", [False, True])
def test_mps_tensors_are_used_at_their_offsets(path, dev, folds_offset):
    with fr.Device() as torchs:
        a, b = u32(torchs, range(8)), u32(torchs, range(10, 18))
        run = replays(dev, lambda cb, out, x: cb.dispatch(affine, [out, x, 1], 2), [0])
        for out, x in (a, b), (b, a):
            run(mps(out, 4, folds_offset=folds_offset), mps(x, 1, folds_offset=folds_offset))
        reader(dev).dispatch(bump, (mps(a, 6, folds_offset=folds_offset),), 2)
        assert values(a) == [0, 1, 2, 3, 34, 37, 7, 8]
        assert values(b) == [10, 11, 12, 13, 4, 7, 16, 17]


def test_a_call_lets_go_of_all_its_buffers_in_one_commit(sim, dev):
    def record(cb, *tensors):
        for tensor in tensors:
            cb.dispatch(bump, [tensor], 2)

    if not dev.name.endswith("Metal 4"):
        pytest.skip("classic Metal has no residency set")
    with fr.Device() as torchs:
        memories = [u32(torchs, [0, 0]) for _ in range(20)]
        run, tensors = replays(dev, record, list(range(20))), [mps(m, 0) for m in memories]
        run(*tensors)
        sim.restart("residency_commits")
        run(*tensors)
        assert sim["residency_commits"] == 2  # one adds the buffers, and one removes them
        assert values(memories[-1]) == [2, 2]
