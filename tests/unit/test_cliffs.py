"""How a short kernel is cut or unrolled does not make it several times slower."""

import time

import numpy as np
import pytest

import ferrule as fr
from ferrule._compile.emit import cuda
from ferrule._compile.emit.cpu import pieces
from ferrule._compile.emit.cutting import weight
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


def cuda_body(kernel):
    source = cuda.emit(lower_for_emit(kernel.program))
    assert not source.startswith(cuda.IS_CUT)
    return source[source.index("fr_main") :]


def matrix_square(side, repeats=1, is_rotated=False):
    @fr.kernel
    def square(x: fr.InOut[fr.f32, 2]):
        a, shift = fr.local(fr.f32, side * side), fr.global_id() if is_rotated else 0
        for i in range(side):
            for j in range(side):
                a[i * side + j] = x[i * side + j, fr.global_id()]
        for repeat in range(repeats):
            for i in range(side):
                for j in range(side):
                    total = 0.0
                    for k in range(side):
                        total += a[i * side + k] * a[(k + repeat + shift) % side * side + j]
                    x[i * side + j, fr.global_id()] = total

    return square


@pytest.mark.parametrize("side", [11, 14])
def test_cuda_unrolls_what_the_front_ends_budget_leaves(side):
    body = cuda_body(matrix_square(side))
    assert body.count("#pragma unroll") == body.count("for (") >= 5


@pytest.mark.parametrize("why", [{"is_rotated": True}, {"repeats": 100}])
def test_cuda_unrolls_nothing_for_an_array_that_cannot_reach_the_registers(why):
    assert "#pragma unroll" not in cuda_body(matrix_square(12, **why))


def test_cuda_does_not_cut_a_short_kernel_whose_helpers_make_it_long():
    @fr.func
    def once(x, v):
        return v * x[fr.global_id()] + 1.0

    @fr.func
    def eight_times(x, v):
        return once(x, once(x, once(x, once(x, once(x, once(x, once(x, once(x, v))))))))

    @fr.func
    def many_times(x, v):
        v = eight_times(x, eight_times(x, eight_times(x, eight_times(x, v))))
        return eight_times(x, eight_times(x, eight_times(x, eight_times(x, v))))

    @fr.kernel
    def kernel(x: fr.InOut[fr.f32]):
        v = 0.0
        for axis in range(32):
            v = many_times(x, v) + fr.global_id(axis % 3)
        x[fr.global_id()] = v

    assert weight(lower_for_emit(kernel.program).body) > 10 * cuda.MAX_PIECE
    assert "noinline" not in cuda_body(kernel)
