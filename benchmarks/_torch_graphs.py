"""Runs torch's work like a ferrule tape: recorded once, with no Python between its kernels."""

import time

import torch

# Seconds for which torch's idle threads may spin, on the cores that the next turn needs.
OPENMP_SPIN = 0.03


def synchronize(device):
    if device == "cuda":
        torch.cuda.current_stream().synchronize()


def capture(work, device="cuda"):
    """A function that queues `work()` and gives its result. On CUDA it replays a graph."""
    if device != "cuda":
        return work
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        work()  # compiles, tunes and allocates, none of which can be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay(work=work):  # keeps alive the tensors of `work`; the graph has only addresses
        graph.replay()
        return result

    return replay


def timed(work, repeats, device, check=None):
    """A timer for one `work(turn)`, averaged over `repeats`. The last result must pass `check`."""

    def all_turns():
        for turn in range(repeats):
            result = work(turn)
        return result

    replay = capture(all_turns, device)
    if check:
        check(replay())

    def run():
        synchronize(device)
        began = time.perf_counter()
        replay()
        synchronize(device)
        seconds = time.perf_counter() - began
        if device == "cpu":
            time.sleep(OPENMP_SPIN)
        return seconds / repeats

    return run


def share(dev, tensor):
    """Waits for torch's pending work, and imports `tensor` into ferrule without a copy."""
    synchronize(dev.backend)
    return dev.from_dlpack(tensor)


def check_close(got, want, tolerance):
    """Asserts that the relative L2 error is within `tolerance`."""
    error = float((got.double() - want.double()).norm() / want.double().norm())
    assert error <= tolerance, f"the relative error is {error:.1e}, over {tolerance:.1e}"
