"""The peers of dispatch.py. Each yields (name, run, read): each kernel of `run` adds 1."""

import numpy as np

ELEMENTS, CHAIN = 1024, 1000
PAIRS = range(CHAIN // 2)


def start():
    return [np.full(ELEMENTS, value, np.float32) for value in (0, 0, 1)]


def scalars(turn):
    """Two that sum to 2, and that differ from those of the turn before."""
    return 1.0 + turn % 7, 1.0 - turn % 7


def with_numpy():
    x, y, b = start()

    def run(_):
        for _ in PAIRS:
            np.add(x, b, out=y)
            np.add(y, b, out=x)

    yield "numpy.add(out=)", run, x.copy


def with_warp():
    import warp

    @warp.kernel
    def axpy(
        out: warp.array(dtype=float),
        a: warp.array(dtype=float),
        b: warp.array(dtype=float),
        s: float,
    ):
        i = warp.tid()
        out[i] = a[i] + s * b[i]

    x, y, b = (warp.array(values, device="cpu") for values in start())
    warp.load_module(axpy.module, device="cpu")
    with warp.ScopedCapture(device="cpu") as capture:
        for _ in PAIRS:
            warp.launch(axpy, ELEMENTS, [y, x, b, 1.0], device="cpu")
            warp.launch(axpy, ELEMENTS, [x, y, b, 1.0], device="cpu")
    yield (
        "Warp graph replay",
        lambda _: warp.capture_launch(capture.graph),
        lambda: x.numpy().copy(),
    )


def with_torch():
    import torch

    x, y, b = (torch.tensor(values, device="cuda") for values in start())
    stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    torch.add(x, b, out=y)
    with torch.cuda.graph(graph):
        for _ in PAIRS:
            torch.add(x, b, out=y)
            torch.add(y, b, out=x)

    def replay(_):
        graph.replay()
        stream.synchronize()

    def round_trips(_):
        for _ in range(CHAIN):
            torch.add(x, b, out=x)
            stream.synchronize()

    yield "torch CUDAGraph", replay, lambda: x.cpu().numpy()
    yield "torch launch and synchronize", round_trips, lambda: x.cpu().numpy()


def with_cuda_core():
    import cupy
    from cuda import core

    device = core.Device()
    device.set_current()
    source = """
    extern "C" __global__ void axpy(float* out, const float* a, const float* b, float s) {
        const int i = threadIdx.x + blockDim.x * blockIdx.x;
        out[i] = a[i] + s * b[i];
    }"""
    options = core.ProgramOptions(arch="sm_{}{}".format(*device.compute_capability))
    kernel = core.Program(source, "c++", options).compile("cubin").get_kernel("axpy")
    stream, config = device.create_stream(), core.LaunchConfig(grid=ELEMENTS // 256, block=256)
    arrays = [cupy.asarray(values) for values in start()]
    x, y, b = (array.data.ptr for array in arrays)
    device.sync()

    def run(turn, launch=core.launch):
        first, second = map(np.float32, scalars(turn))
        for _ in PAIRS:
            launch(stream, config, kernel, y, x, b, first)
            launch(stream, config, kernel, x, y, b, second)
        stream.sync()

    yield "cuda.core", run, lambda: arrays[0].get()


PEERS = {"cpu": [with_numpy, with_warp], "cuda": [with_torch, with_cuda_core], "metal": []}
