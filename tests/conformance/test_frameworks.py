"""Zero-copy round trips with the real PyTorch, MLX and CuPy."""

import functools

import ml_dtypes  # noqa: F401 - it teaches NumPy the name bfloat16
import numpy as np
import pytest

import ferrule as fr
from common import rounds_for, run, saxpy, slow_sum, u32, values
from views import random_shape, random_view


@pytest.fixture
def torch(dev):
    torch = pytest.importorskip("torch")
    if dev.backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def cuda(dev):
    if dev.backend != "cuda":
        with pytest.raises(fr.UnavailableError, match="CUDA"), dev.ordered_with(0):
            pass
        pytest.skip("only CUDA has streams")
    return dev


@pytest.fixture
def mps(torch):
    if not torch.backends.mps.is_available():
        pytest.skip("this PyTorch has no MPS")
    return torch


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


def where(dev):
    return "cuda" if dev.backend == "cuda" else "cpu"


def to_torch(torch, tensor):
    on_metal = tensor.device.backend == "metal"  # it is host memory too
    return torch.from_dlpack(tensor.__dlpack__(dl_device=(1, 0)) if on_metal else tensor)


def test_torch_shares_both_ways(dev, torch):
    theirs = torch.arange(12.0, device=where(dev))
    x = dev.from_dlpack(theirs[5:])
    run(dev, saxpy, [x, x, 1], 7)
    back = to_torch(torch, x)
    assert back.data_ptr() == theirs[5:].data_ptr()
    assert theirs.tolist() == [*range(5), *range(10, 24, 2)]
    columns = dev.from_dlpack(theirs.view(3, 4).T)
    assert (columns.strides, columns.tolist()) == ((4, 16), theirs.view(3, 4).T.tolist())


@pytest.mark.parametrize("seed", range(20))
def test_random_views_go_to_torch_and_back(dev, torch, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    view = random_view(dev, rng, shape, fr.f32)
    theirs = to_torch(torch, view.tensor)
    np.testing.assert_array_equal(theirs.cpu().numpy(), view.array, strict=True)
    theirs += 1
    view.array[...] += 1
    back = dev.from_dlpack(theirs)
    assert (back.shape, back.overlaps(view.tensor)) == (shape, view.array.size > 0)
    run(dev, saxpy, [back, back, 1], back.size).wait()
    view.array[...] *= 2
    view.check()


def test_an_import_follows_the_work_on_torchs_current_stream(cuda, torch):
    x = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            x += 1
            ours = cuda.from_dlpack(x[::2])
        copied = ours.contiguous().numpy()
        torch.cuda.synchronize()
        assert (copied == x[0].item()).all()


def test_torch_tensors_that_cannot_be_shared_name_the_cause(dev, torch):
    x = torch.ones(4, device=where(dev))
    with pytest.raises(BufferError, match="detach"):
        dev.from_dlpack(x.clone().requires_grad_())
    with pytest.raises(BufferError, match="resolve_neg"):
        dev.from_dlpack(torch.complex(x, x).conj().imag)
    with pytest.raises(BufferError, match="layout"):
        dev.from_dlpack(x.to_sparse())
    assert dev.from_dlpack(torch.nn.Parameter(x, requires_grad=False)).tolist() == [1] * 4


def test_torch_dtypes_are_accepted(dev, torch):
    assert dev.zeros(2, torch.bfloat16).dtype is fr.bf16
    assert dev.zeros_like(torch.ones(2, 3, dtype=torch.bool)).dtype is fr.bool_
    assert fr.f32 == torch.float32 == fr.f32 != torch.int32
    with pytest.raises(fr.BindError, match=r"torch\.float64 is not supported"):
        dev.zeros(2, torch.float64)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "int8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(2, 3), (), (3, 0)])
def test_torch_types_and_shapes(dev, torch, name, shape):
    theirs = torch.ones(shape, dtype=getattr(torch, name), device=where(dev))
    ours = dev.from_dlpack(theirs)
    np.testing.assert_array_equal(ours.numpy(), np.ones(shape, name), strict=True)
    torch.testing.assert_close(to_torch(torch, ours), theirs)


def test_an_mlx_array_is_shared_and_goes_back(backend, mx):
    with fr.Device("cpu" if backend.startswith("cuda") else backend) as dev:
        theirs = mx.arange(8, dtype=mx.float32)  # not evaluated yet
        x = dev.from_dlpack(theirs)
        run(dev, saxpy, [x, x, 1], 8).wait()
        assert theirs.tolist() == list(range(0, 16, 2))
        assert values(dev.from_dlpack(mx.ones(2, mx.bfloat16))) == [1, 1]

        run(dev, saxpy, [x, x, 1], 8)
        ours = x[6:]
        if dev.backend == "metal" and not mx.metal.is_available():  # as on the stand-in
            ours = np.from_dlpack(ours, device="cpu")
        assert mx.from_dlpack(ours).tolist() == [24, 28]


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "int8", "int64"])
def test_a_view_of_an_mlx_array_keeps_its_offset_and_strides(backend, mx, name):
    want = np.arange(24).reshape(4, 6).astype(name)
    theirs = mx.arange(24).reshape(4, 6).astype(getattr(mx, name))
    with fr.Device("cpu" if backend.startswith("cuda") else backend) as dev:
        ours = dev.from_dlpack(theirs.T[1:, 2:])
        np.testing.assert_array_equal(ours.numpy(), want.T[1:, 2:], strict=True)
        ours.write(7)
        dev.synchronize()
    want.T[1:, 2:] = 7
    assert theirs.tolist() == want.tolist()


def still_being_written(torch, dtype):
    """An MPS tensor whose last write, of `np.arange(64)`, is queued behind other work."""
    theirs = torch.zeros(64, dtype=dtype, device="mps")
    final, busy = torch.arange(64, dtype=dtype).to("mps"), torch.zeros(1 << 22, device="mps")
    torch.mps.synchronize()
    for _ in range(50):
        busy += 1
    return theirs.add_(final)


@pytest.mark.parametrize("name", ["bfloat16", "float32", "int64"])
def test_an_mps_tensor_is_copied_with_its_final_values(dev, mps, name):
    def written(theirs):
        ours = dev.zeros_like(theirs)
        ours.write(theirs)
        return ours

    want = np.arange(64).astype(name).reshape(32, 2).T[1:]
    for copy in dev.tensor, written, lambda theirs: dev.from_dlpack(theirs, copy=True):
        ours = copy(still_being_written(mps, getattr(mps, name)).reshape(32, 2).T[1:])
        np.testing.assert_array_equal(ours.numpy(), want, strict=True)


def test_only_metal_shares_an_mps_tensor(dev, mps):
    theirs = still_being_written(mps, mps.float32)
    if dev.backend != "metal":
        with pytest.raises(BufferError, match=r"on metal:0.*dev\.tensor"):
            dev.from_dlpack(theirs)
        return
    if mps.__version__ < (2, 12):
        pytest.skip("this PyTorch may keep MPS tensors in private storage")
    x = dev.from_dlpack(theirs[5:])
    assert values(x) == list(range(5, 64))
    run(dev, saxpy, [x, x, 1], x.size).wait()
    assert theirs.tolist() == [*range(5), *range(10, 128, 2)]

    run(dev, saxpy, [x, x, 1], x.size)
    back = mps.from_dlpack(x[-2:])
    assert back.is_mps and back.tolist() == [248, 252]


@fr.kernel
def squared_relu(x: fr.InOut[fr.f32]):
    x[fr.global_id()] = max(x[fr.global_id()], 0.0) ** 2


def squared_relu_in_place(dev, x):
    """Runs a kernel on a torch tensor without `ferrule.torch`."""
    import torch

    shared, cb = dev.from_dlpack(x), dev.command_buffer()
    cb.dispatch(squared_relu, [shared], shared.size)
    if x.is_cuda:
        with dev.ordered_with(torch.cuda.current_stream()):
            cb.commit()
    else:
        cb.commit().wait()
    return x


def test_the_torch_example(torch, capsys):
    import torch_layer

    torch_layer.main()
    assert "matches" in capsys.readouterr().out


@pytest.mark.parametrize("is_generic", [False, True])
def test_ordered_with_needs_no_host_wait(cuda, torch, is_generic):
    layer, stream = functools.partial(squared_relu_in_place, cuda), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = layer(torch.ones(1 << 20, device="cuda")) + 0  # loads their kernels
        cuda.pipeline(saxpy)
        shared = cuda.from_dlpack(x)
        torch.cuda._sleep(1_000_000_000)
        x.fill_(2)
        with cuda.ordered_with(torch.accelerator.current_stream() if is_generic else stream):
            run(cuda, saxpy, [shared, shared, 0.5], shared.size)
        y = layer(x) + 1
        assert not stream.query()
        assert y.unique().tolist() == [10]
    with cuda.ordered_with(stream), pytest.raises(fr.StateError, match="outside the block"):
        cuda.command_buffer().enqueue_then(print)


def test_cupy_sees_final_values_on_any_stream(cuda):
    cupy = pytest.importorskip("cupy")

    class InterfaceOnly:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__

    rounds = rounds_for(cuda, 0.1)
    for convert in cupy.from_dlpack, lambda t: cupy.asarray(InterfaceOnly(t)):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = u32(cuda, [0, 41])
            run(cuda, slow_sum, [x[:1], x[1:], rounds], 1)
            theirs = convert(x)
            assert theirs.data.ptr == x.gpu_address and (theirs + 1).tolist() == [42, 42]
            theirs[1] = 5
            with cuda.ordered_with(stream):
                run(cuda, slow_sum, [x[:1], cuda.from_dlpack(theirs[1:]), rounds], 1)
            assert theirs.tolist() == [5, 5]


@pytest.mark.parametrize("library", ["torch", "mlx.core"])
def test_bf16_is_copied_in_from_any_layout(dev, library):
    module, want = pytest.importorskip(library), np.arange(64.0).reshape(32, 2).T[1:]
    theirs = module.arange(64, dtype=module.bfloat16).reshape(32, 2).T[1:]
    written = dev.zeros((1, 32))
    written.write(theirs)
    for ours in dev.tensor(theirs), dev.from_dlpack(theirs, copy=True), written:
        np.testing.assert_array_equal(ours.numpy().astype(np.float32), want)
    np.testing.assert_allclose(
        dev.quantize(theirs, fr.QuantDType.INT8).dequantize(), want, atol=0.3
    )


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_layer_that_uses_a_device_under_torch_compile(dev, torch):
    where = "cuda" if dev.backend == "cuda" else "cpu"
    up, down = torch.nn.Linear(8, 16, device=where), torch.nn.Linear(16, 8, device=where)
    compiled = torch.compile(lambda x: down(squared_relu_in_place(dev, up(x))), backend="aot_eager")
    with torch.no_grad():
        for rows in 2, 2, 5:
            x = torch.randn(rows, 8, device=where)
            torch.testing.assert_close(compiled(x), down(up(x).relu().square()))
