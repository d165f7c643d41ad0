"""On a real GPU: sharing the context with a library that captures a graph, and no stream writes.

Each test is a process of its own, since a capture that went wrong leaves PyTorch unusable.
tests/unit/test_cuda_driver.py asks the same of a mock driver.
"""

import textwrap

import pytest

from common import passes


@pytest.fixture
def cuda(backend):
    if not backend.startswith("cuda"):
        pytest.skip("only CUDA has streams")
    return backend


@pytest.fixture
def with_torch(cuda):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return lambda source: passes(cuda, CAPTURING + textwrap.dedent(source))


CAPTURING = """
import contextlib, torch
from concurrent.futures import ThreadPoolExecutor

@contextlib.contextmanager
def capturing(what):
    "The graph must come out whole, with its two additions and nothing of ours."
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    counter += 0
    try:
        with torch.cuda.graph(graph):
            counter += 1
            yield
            time.sleep(0.1)  # for our own threads
            counter += 10
    except Exception as error:
        error.add_note(f"during {what}")
        raise
    graph.replay()
    assert counter.item() == 11
"""


@pytest.mark.parametrize("thread", ["same", "other"])
def test_every_kind_of_call_during_a_capture(with_torch, thread):
    with_torch(
        f"""
        dev = fr.Device()
        rounds, exported = rounds_for(dev, 0.05), [torch.from_dlpack(dev.zeros(1 << 20))]

        def bumps(count):
            cb = dev.command_buffer()
            for _ in range(count):
                cb.dispatch(bump, [x], 1)
            return cb

        def allocate_and_read():
            assert values(dev.zeros(3 << 20, fr.u32)[:2]) == [0, 0]

        def free():
            dev.empty(dev.limits.max_buffer_bytes // 15, fr.u8)  # too large to be pooled

        def free_exported():
            exported.clear()

        def load_and_launch():
            run(dev, affine, [x[:1], x[1:], 2], 1).wait()
            assert values(x) == [23, 7]

        def wait_long_and_write():
            run(dev, slow_sum, [x[:1], x[1:], rounds], 1)
            x[1:].write(8)
            assert values(x) == [7, 8]

        def launch_chains():
            for count in 40, 40, 300:
                bumps(count).commit()
            assert values(x) == [380, 7]

        def replay():
            tape = bumps(3).capture()
            tape.replay(), tape.replay()
            assert values(x) == [6, 7]

        def profile():
            with dev.profile() as profiled:
                bumps(2).commit()
            assert len(profiled.timings) == 2

        def open_and_close():
            with fr.Device() as other:
                run(other, bump, [other.zeros(4, fr.u32)], 4).wait()

        def export_to_the_default_stream():
            x.__cuda_array_interface__, x.__dlpack__()

        for work in [
            allocate_and_read, free, free_exported, load_and_launch, wait_long_and_write,
            launch_chains, replay, profile, open_and_close, export_to_the_default_stream,
        ]:
            x = u32(dev, [0, 7])
            with capturing(work.__name__):
                work() if "{thread}" == "same" else ThreadPoolExecutor().submit(work).result()
            dev.synchronize()
        """
    )


def test_the_capturing_stream_itself(with_torch):
    with_torch(
        """
        dev = fr.Device()
        x, rounds = u32(dev, [0, 7]), rounds_for(dev, 0.1)
        with capturing("an export, for which the host waits"):
            pending = run(dev, slow_sum, [x[:1], x[1:], rounds], 1)
            shared = torch.from_dlpack(x.view(fr.i32))
            assert x.numpy(ordered=False).tolist() == [7, 7]
        with capturing("ordered_with"), dev.ordered_with(torch.cuda.current_stream()):
            with pytest.raises(fr.StateError, match="outside the capture"):
                run(dev, bump, [x], 2)
        assert shared.tolist() == [7, 7]
        """
    )


def test_an_import_from_the_capturing_stream_is_refused(with_torch):
    with_torch(
        """
        dev = fr.Device()
        x, theirs = u32(dev, [7, 7]), torch.ones(4, device="cuda")
        with capturing("an import"):
            with pytest.raises(fr.StateError, match="outside the capture"):
                dev.from_dlpack(theirs)
            assert values(x) == [7, 7]
        assert values(dev.from_dlpack(theirs)) == [1] * 4
        """
    )


def test_a_capture_that_the_default_stream_would_join(cuda):
    pytest.importorskip("cupy")
    passes(
        cuda,
        """
        import cupy
        dev = fr.Device()
        x, capsule, counter = u32(dev, [1]), dev.zeros(1 << 20).__dlpack__(), cupy.zeros(1)
        counter += 0
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=False) as stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            counter += 1
            del capsule
            run(dev, bump, [x], 1)
            x.__cuda_array_interface__
            assert values(x) == [2]
            time.sleep(0.2)
            stream.end_capture().launch()
            assert counter.tolist() == [1]
        """,
    )


def test_a_consumer_drops_exported_memory_before_its_work_has_run(with_torch):
    with_torch(
        """
        dev, total = fr.Device(), torch.zeros((), device="cuda")
        for delay in 0, 200_000_000:  # the first round loads PyTorch's kernels
            theirs = torch.from_dlpack(dev.tensor(np.ones(1 << 22, np.float32)))
            torch.cuda._sleep(delay)
            total += theirs.sum()
            del theirs
            litter = [dev.zeros(1 << 22) for _ in range(8)]
        assert total.item() == 2 << 22
        """
    )


def test_completion_without_stream_writes(cuda):
    passes(
        cuda,
        """
        dev = fr.Device()
        x = u32(dev, [0, 7])
        run(dev, slow_sum, [x[:1], x[1:], rounds_for(dev, 0.05)], 1)
        assert values(x) == [7, 7]
        cb = dev.command_buffer()
        cb.dispatch(bump, [x], 2), cb.dispatch(bump, [x], 1)
        tape = cb.capture()
        for _ in range(1500):  # more than may be in flight
            run(dev, bump, [x], 1), tape.replay()
        assert values(x) == [4507, 1507]
        before, failed, after = run(dev, bump, [x], 1), out_of_bounds(dev).commit(), tape.replay()
        before.wait()
        with pytest.raises(fr.KernelError):
            failed.wait()
        after.wait()
        """,
        FERRULE_CUDA_MEMOPS="0",
    )
