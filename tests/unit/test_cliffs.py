"""How a short kernel is cut or unrolled does not make it several times slower."""

import time

import numpy as np
import pytest

import ferrule as fr
from ferrule._emit import cuda
from ferrule._emit.cpu import pieces
from ferrule.ir import lower_for_emit

WIDTH = 64


def blocked_sums(block):
    """Each thread's products with `block` rows at a time, which unrolling keeps in registers."""

    @fr.kernel(workgroup_size=32)
    def kernel(rows: fr.In[fr.f32, 2], out: fr.Out[fr.f32]):
        mine, scores = fr.local(fr.f32, WIDTH), fr.local(fr.f32, block)
        tile, total = fr.shared(fr.f32, block * WIDTH), 0.0
        for column in range(WIDTH):
            mine[column] = fr.global_id() + column
        for first in range(0, rows.shape[0], block):
            fr.barrier()
            for j in range(block):
                for column in range(fr.local_id(), WIDTH, 32):
                    tile[j * WIDTH + column] = rows[first + j, column]
            fr.barrier()
            for j in range(block):
                scores[j] = 0.0
                for column in range(WIDTH):
                    scores[j] = fr.fma(mine[column], tile[j * WIDTH + column], scores[j])
            for j in range(block):
                total += scores[j]
        out[fr.global_id()] = total

    return kernel


def test_a_cut_kernel_is_about_as_fast_as_a_whole_one(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))  # the key does not see the patch below
    monkeypatch.setenv("FERRULE_THREADS", "1")
    rows = np.random.default_rng(0).integers(0, 2, (512, WIDTH)).astype(np.float32)
    want = (np.arange(256)[:, None] + np.arange(WIDTH)) @ rows.sum(0)
    with fr.Device("cpu") as dev:
        out, tapes = dev.zeros(256), []
        for block, is_cut in (4, False), (16, True):
            if is_cut:
                monkeypatch.setattr(pieces, "MAX_WHOLE", 0)
            kernel, cb = blocked_sums(block), dev.command_buffer()
            assert ("fr_piece1" in dev.pipeline(kernel).source) == is_cut
            cb.fill(out, 0)
            for _ in range(10):
                cb.dispatch(kernel, [dev.tensor(rows), out], 256)
            tapes.append(cb.capture())
        seconds = np.empty((7, 2))
        for round_, which in np.ndindex(seconds.shape):
            started = time.process_time()
            tapes[which].replay().wait()
            seconds[round_, which] = time.process_time() - started
            np.testing.assert_array_equal(out.numpy(), want)
    whole, cut = seconds.min(0)
    assert cut < 2 * whole


@pytest.mark.parametrize("side", [8, 12, 16])
def test_cuda_does_not_cut_an_unrolled_product(side):
    @fr.kernel
    def square(x: fr.InOut[fr.f32, 2]):
        a = fr.local(fr.f32, side * side)
        for i in range(side):
            for j in range(side):
                a[i * side + j] = x[i * side + j, fr.global_id()]
        for i in range(side):
            for j in range(side):
                total = 0.0
                for k in range(side):
                    total += a[i * side + k] * a[k * side + j]
                x[i * side + j, fr.global_id()] = total

    assert not cuda.emit(lower_for_emit(square.program)).startswith(cuda.IS_CUT)
