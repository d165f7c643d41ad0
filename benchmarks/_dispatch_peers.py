"""The peers of dispatch.py.

Each `with_*` function yields (name, run, read). `run(turn)` launches CHAIN kernels, which add CHAIN
in all to each element of the array that `read()` returns.
"""

from functools import partial

import numpy as np

ELEMENTS, CHAIN, STREAMS = 1024, 1000, 8
PAIRS = range(CHAIN // 2)


def start():
    return [np.full(ELEMENTS, value, np.float32) for value in (0, 0, 1)]


def scalars(turn):
    """Two scalars that sum to 2, and change each turn, so that no turn repeats the last one."""
    return 1.0 + turn % 7, 1.0 - turn % 7


def with_numpy():
    x, y, b = start()

    def run(_, add=np.add):  # an `out=` keyword or a global lookup would slow NumPy
        for _ in PAIRS:
            add(x, b, y)
            add(y, b, x)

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


def in_cuda_graphs(name, axpy):
    """Yields two CUDA graphs of `axpy(out, a, b, s)`: one chain, and 8 chains on 8 streams."""
    import torch

    from _torch_graphs import capture

    x, y, b = (torch.tensor(values, device="cuda") for values in start())
    rows = torch.zeros((STREAMS, ELEMENTS), device="cuda")
    streams, wait = [torch.cuda.Stream() for _ in rows], torch.cuda.current_stream().synchronize

    def chain():
        for _ in PAIRS:
            axpy(y, x, b, 1.0)
            axpy(x, y, b, 1.0)

    def chains():
        origin = torch.cuda.current_stream()
        for stream, row in zip(streams, rows, strict=True):
            stream.wait_stream(origin)
            with torch.cuda.stream(stream):
                for _ in range(CHAIN // STREAMS):
                    axpy(row, row, b, float(STREAMS))
        for stream in streams:
            origin.wait_stream(stream)

    one = capture(chain)
    yield f"{name}, one graph", lambda _: (one(), wait()), lambda: x.cpu().numpy()
    many = capture(chains)
    yield f"{name}, a graph of 8 streams", lambda _: (many(), wait()), lambda: rows.cpu().numpy()


def with_torch():
    import torch

    yield from in_cuda_graphs("torch", lambda out, a, b, s: torch.add(a, b, alpha=s, out=out))
    x, _, b = (torch.tensor(values, device="cuda") for values in start())

    def round_trips(_):
        add, wait = torch.add, torch.cuda.current_stream().synchronize
        for _ in range(CHAIN):
            add(x, b, out=x)
            wait()

    yield "torch launch and synchronize", round_trips, lambda: x.cpu().numpy()


def with_triton():
    from _triton_axpy import launch

    yield from in_cuda_graphs("Triton", partial(launch, programmatic=False))
    yield from in_cuda_graphs("Triton with programmatic launch", partial(launch, programmatic=True))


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


PEERS = {
    "cpu": [with_numpy, with_warp],
    "cuda": [with_torch, with_triton, with_cuda_core],
    "metal": [],
}
