"""A kernel's custom op behaves as one of PyTorch's own operators does."""

import copy
import io
import os
import pickle
import subprocess
import sys
import threading
import time
from typing import Any

import pytest

import ferrule as fr

torch = pytest.importorskip("torch")

from ferrule.torch import device_for, op  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")


@fr.kernel
def scale(x: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
    i = fr.global_id()
    out[i] = a * x[i]


@fr.kernel
def power(x: fr.In[Any], out: fr.Out[Any], *, N):
    out[fr.global_id()] = x[fr.global_id()] ** N


@fr.kernel
def accumulate(total: fr.InOut[fr.f32], x: fr.In[fr.f32], times: fr.i32, negate: fr.bool_):
    i = fr.global_id()
    total[i] += (-x[i] if negate else x[i]) * fr.f32(times)


@fr.kernel
def swap_in(old: fr.Out[fr.f32], state: fr.InOut[fr.f32], new: fr.In[fr.f32]):
    i = fr.global_id()
    old[i] = state[i]
    state[i] = new[i]


@fr.kernel
def row_stats(x: fr.In[fr.f32, 2], sums: fr.Out[fr.f32], positives: fr.Out[fr.i32]):
    row, total, count = fr.global_id(), 0.0, 0
    for column in range(x.shape[1]):
        total += x[row, column]
        count += 1 if x[row, column] > 0 else 0
    sums[row] = total
    positives[row] = count


@fr.kernel
def product_and_sum(
    a: fr.f32, x: fr.In[fr.f32], y: fr.In[fr.f32], p: fr.Out[fr.f32], s: fr.Out[fr.f32]
):
    i = fr.global_id()
    p[i] = a * x[i] * y[i]
    s[i] = x[i] + y[i]


@fr.kernel
def count_up(out: fr.Out[fr.i64, 2], rows: fr.i32):
    out[fr.global_id(1), fr.global_id(0)] = fr.i64(fr.global_id(1) * 3 + fr.global_id(0))


scaled = op(scale, backward=lambda grad, x, a: scaled(grad, a))
accumulated, swapped_in, cubed = op(accumulate), op(swap_in), op(power.specialize(N=3))
stats = op(
    row_stats, lambda x: (x.new_empty(x.shape[0]), x.new_empty(x.shape[0], dtype=torch.int32))
)
both = op(product_and_sum, backward=lambda dp, ds, a, x, y: (a * dp * y + ds, a * dp * x + ds))


class Layer(torch.nn.Module):
    def __init__(self, function, *scalars):
        super().__init__()
        self.function, self.scalars = function, scalars

    def forward(self, x):
        return self.function(x, *self.scalars)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def where(request):
    torch._dynamo.reset()
    return request.param


def integers(where, *shape, **options):
    return torch.randint(-5, 6, shape, device=where, dtype=torch.float32, **options)


def test_any_layout_gives_a_contiguous_result(where):
    x = integers(where, 4, 6)
    negated = torch.complex(x, x).conj().imag
    for view in x, x.T, x[1:, ::2], x[:1].expand(3, 6), x[2, 3], x[:0], negated:
        result = scaled(view, 2.0)
        assert torch.equal(result, view * 2) and result.is_contiguous()
    assert torch.equal(scaled(a=3, x=x), x * 3)


def test_modes_and_subclasses_see_the_op(where):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.testing._internal.two_tensor import TwoTensor

    x = integers(where, 4)
    assert "torch.ops.ferrule.scale_" in make_fx(lambda x: scaled(x, 2.0))(x).code
    assert torch.equal(scaled(TwoTensor(x, -x), 2.0).b, -2 * x)
    assert scaled(x.to("meta"), 2.0).is_meta
    with torch.inference_mode():
        assert torch.equal(scaled(x + 0, 2.0), 2 * x)


def test_a_template_takes_each_calls_dtype(where):
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.int64:
        x = integers(where, 9).to(dtype)
        assert cubed(x).dtype is dtype and torch.equal(cubed(x), x * x * x)
    halves = op(power.specialize(N=2, x=fr.f32, out=fr.f16))
    assert halves(x.float()).dtype is torch.float16


def test_an_inout_is_written_in_place_through_its_strides(where):
    total, x = integers(where, 4, 6), integers(where, 3, 4)
    expected, version = total.clone(), total._version
    expected[:, ::2] -= 2 * x.T
    assert accumulated(total[:, ::2], x.T, 2, True) is None
    assert torch.equal(total, expected) and total._version > version
    assert torch.equal(swapped_in(total, 2 * expected), expected)
    assert torch.equal(total, 2 * expected)
    with pytest.raises(fr.BindError, match="overlap"):
        accumulated(total[:1].expand(4, 6), expected, 1, False)


def test_outputs_and_threads(where):
    x = integers(where, 5, 7)
    sums, positives = stats(x.T)
    assert torch.equal(sums, x.sum(0)) and torch.equal(positives, (x > 0).sum(0).int())
    grid = op(
        count_up,
        outputs=lambda rows: torch.empty(rows, 3, dtype=torch.int64, device=where),
        threads=lambda rows: (3, rows),
    )
    assert grid(2).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_native_kernel(where):
    negate = fr.NativeKernel(
        "negate",
        [fr.In[fr.f32], fr.Out[fr.f32]],
        cpu="void negate(float* x, float* y, const FrGroup* g) { y[g->id[0]] = -x[g->id[0]]; }",
        cuda='extern "C" __global__ void negate(float* x, float* y) {'
        "y[blockIdx.x] = -x[blockIdx.x]; }",
        workgroup_size=1,
    )
    x = integers(where, 5)
    assert torch.equal(op(negate)(x), -x)


def test_gradients(where):
    x, y = (integers(where, 6, requires_grad=True) for _ in range(2))
    product, total = both(2.0, scaled(x, 3.0), y)
    dx, dy = torch.autograd.grad((product + 5 * total).sum(), (x, y), retain_graph=True)
    assert torch.equal(dx, 6 * y + 15) and torch.equal(dy, 6 * x + 5)
    assert torch.equal(torch.autograd.grad(product.sum(), y)[0], 6 * x)  # `total` has no gradient
    (first,) = torch.autograd.grad((scaled(x, 3.0) ** 2).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [18] * 6


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_missing_gradient_is_an_error_and_never_a_wrong_number(where, backend):
    def prepared(function):
        return (
            torch.compile(Layer(function), backend=backend, fullgraph=True) if backend else function
        )

    x = integers(where, 2, 3, requires_grad=True)
    for result in prepared(cubed)(x), prepared(stats)(x)[0]:
        with pytest.raises(
            RuntimeError, match=r"has no gradient; give ferrule\.torch\.op a backward"
        ):
            result.sum().backward()
    in_place = prepared(lambda x: accumulated(x * 1, x.detach(), 1, False))
    with pytest.raises(RuntimeError, match="writes an argument in place"):
        in_place(x)
    with torch.no_grad():
        in_place(x)


def test_opcheck(where):
    x, y = integers(where, 3, 4, requires_grad=True), integers(where, 4, 3).T
    torch.library.opcheck(scaled, (x, 2.0))
    torch.library.opcheck(both, (0.5, x, y))
    torch.library.opcheck(stats, (y,))
    torch.library.opcheck(accumulated, (y, x.detach(), 2, False))
    torch.library.opcheck(swapped_in, (y, x.detach()))


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_it_stays_in_one_compiled_graph_for_every_size(where, backend):
    layer = Layer(scaled, 2.0)

    def model(x, state):
        accumulated(state, x.detach(), x.shape[0], False)
        product, total = both(0.5, layer(x.T), x.T)
        return product + total, stats(swapped_in(state, cubed(x.detach())))[0]

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in 3, 4, 9:
        x, state = integers(where, rows, 5, requires_grad=True), integers(where, rows, 5)
        seen = []
        for function, own_state in (model, state.clone()), (compiled, state):
            with torch._dynamo.config.patch(error_on_recompile=True):
                y, sums = function(x, own_state)
            seen.append([y, sums, own_state, *torch.autograd.grad(y.sum(), x)])
        torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_kernels_of_one_name_and_one_kernel_twice_stay_apart():
    def adding(n):
        @fr.kernel
        def same_name(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
            out[fr.global_id()] = x[fr.global_id()] + n

        return same_name

    x = torch.zeros(4)
    one, two, short = op(adding(1)), op(adding(2)), op(scale, lambda x, a: x.new_empty(2))
    together = torch.compile(lambda x: (one(x), two(x), short(x + 1, 3.0)), backend="aot_eager")
    assert [y.tolist() for y in together(x)] == [[1] * 4, [2] * 4, [3] * 2]
    assert op(scale) is op(scale) is not scaled


def test_an_ops_name_follows_what_a_cached_graph_would_hold():
    def digest(**functions):
        return op(scale, **functions)._name.split("_")[1]

    def shortened(n):
        return lambda x, a: x.new_empty(n)

    assert digest(outputs=shortened(2)) == digest(outputs=shortened(2))
    assert digest(outputs=shortened(2)) != digest(outputs=shortened(3))
    assert digest(backward=lambda g, x, a: g * a) != digest(backward=lambda g, x, a: g / a)


def test_a_module_that_holds_an_op_is_copied_and_pickled():
    model, x = torch.nn.Sequential(Layer(op(scale), 2.0), Layer(cubed)), torch.arange(3.0)
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    loaded = torch.load(saved, weights_only=False)
    for twin in copy.deepcopy(model), loaded:
        assert twin(x).tolist() == [0, 8, 64] and twin[0].function is model[0].function
    local = op(scale, threads=lambda x, a: len(x))
    assert copy.deepcopy(Layer(local)).function is local
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(local)


def test_a_fresh_process_loads_a_saved_op(tmp_path):
    (tmp_path / "layers.py").write_text(
        "import ferrule as fr\n"
        "from ferrule.torch import op\n"
        "@fr.kernel\n"
        "def double(x: fr.In[fr.f32], out: fr.Out[fr.f32]):\n"
        "    out[fr.global_id()] = 2 * x[fr.global_id()]\n"
        "doubled = op(double, backward=lambda grad, x: 2 * grad)\n"
    )
    sys.path.insert(0, str(tmp_path))
    try:
        torch.save([op(scale), __import__("layers").doubled], tmp_path / "ops.pt")
    finally:
        del sys.path[0], sys.modules["layers"]
    script = (
        "import torch\n"
        "by_value, by_name = torch.load('ops.pt', weights_only=False)\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "by_name(x).sum().backward()\n"
        "print(by_value(x, 3.0).tolist(), x.grad.tolist())\n"
    )
    environment = os.environ | {"FERRULE_DEVICE": "cpu"}
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed == "[3.0, 3.0] [2.0, 2.0]\n"


def test_what_cannot_be_an_op_is_refused():
    @fr.kernel
    def idle(x: fr.In[fr.f32]):
        pass

    for error, words, arguments in [
        (TypeError, "a kernel is needed, not function", [lambda x: x]),
        (TypeError, "threads must be a function", [scale, None, 8]),
        (TypeError, "no fr.Out or fr.InOut", [idle]),
        (TypeError, "give outputs=", [count_up]),
        (TypeError, "takes no backward", [accumulate, None, None, lambda *_: None]),
        (fr.ProgramError, "still needs the constant 'N'", [power]),
    ]:
        with pytest.raises(error, match=words):
            op(*arguments)


def test_a_bad_call_names_its_cause(where):
    x = integers(where, 4)
    with pytest.raises(fr.BindError, match=r"'scale': x is torch.int32, and must be torch.f"):
        scaled(x.int(), 2.0)
    with pytest.raises(fr.BindError, match=r"'power': x is torch.float64, which has no ferrule"):
        cubed(x.double())
    with pytest.raises(
        fr.BindError, match=f"'accumulate': x is on meta, and the work runs on {where}"
    ):
        accumulated(x, x.to("meta"), 1, False)
    if x.is_cuda:
        with pytest.raises(fr.BindError, match="'accumulate': x is on cpu"):
            accumulated(x, x.cpu(), 1, False)
    with pytest.raises(fr.BindError, match="does not fit"):
        accumulated(x, x, 2**40, False)
    with pytest.raises(TypeError, match=r"each of the 2 fr\.Out of row_stats, but gave \(Tensor\)"):
        op(row_stats, outputs=torch.empty_like)(x)
    with pytest.raises(ValueError, match="shares memory with an argument"):
        op(scale, outputs=lambda x, a: x[:])(x, 1.0)
    with pytest.raises(TypeError, match="gave 2 gradients for 1 tensor"):
        op(scale, backward=lambda g, x, a: (g, None))(
            x.clone().requires_grad_(), 1.0
        ).sum().backward()

    too_many = op(scale, threads=lambda x, a: 5)
    with pytest.raises(IndexError, match="index 4 is out of bounds") as raised:
        too_many(x, 1.0).cpu()
        scaled(x, 1.0)  # on CUDA, the error comes from the next call
    assert isinstance(raised.value, fr.KernelError) and torch.equal(scaled(x, 1.0), x)


@needs_cuda
def test_cuda_work_follows_the_current_stream_with_no_host_wait():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for cycles in 1, 400_000_000:  # the first turn loads the kernels and fills torch's cache
            x = torch.zeros(1024, device="cuda")
            torch.cuda._sleep(cycles)
            for _ in range(5):
                x = scaled(x + 1, 2.0)
            assert cycles == 1 or not stream.query()
            assert x.tolist() == [62.0] * 1024


@needs_cuda
def test_a_cuda_graph_captures_it_even_at_its_first_use():
    x, graph = integers("cuda", 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(power.specialize(N=4))(scaled(x + 1, 2.0)) + 1
    for _ in range(2):
        x.copy_(integers("cuda", 8))
        graph.replay()
        assert torch.equal(y, (2 * x + 2).square().square() + 1)


def test_an_ops_name_follows_containers_and_gives_up_on_objects():
    source = """if True:
        import sys, types, torch
        from ferrule.torch._op_names import new_name
        table, holder = {"k": [float(sys.argv[1])]}, types.SimpleNamespace(k=1.0)
        print(new_name("a", lambda g: [g * table["k"][0] for _ in "x"]))
        print(new_name("b", lambda g, *, k=table["k"][0]: torch.mul(g, k)))
        print(new_name("c", lambda g: g * holder.k))
        """
    two, again, three = (
        subprocess.check_output([sys.executable, "-c", source, k], text=True).split() for k in "223"
    )
    assert [a == b for a, b in zip(two, again, strict=True)] == [True, True, False]
    assert not set(two) & set(three)


def test_an_op_that_is_made_at_every_call_warns():
    with pytest.warns(UserWarning, match="never freed") as caught:
        for _ in range(101):
            op(accumulate, threads=lambda *_: 17)
    assert [warning.filename for warning in caught] == [__file__]


def test_forward_mode_is_refused():
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: op(scale)(x, 2.0), (torch.ones(2),), (torch.ones(2),))


def test_what_is_not_a_usable_tensor_is_named():
    x, odd = torch.ones(2), torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1)
    with pytest.raises(TypeError, match="x must be a tensor, not NoneType"):
        op(scale)(None, 2.0)
    with pytest.raises(TypeError, match="x must be a tensor, not NoneType"):
        op(accumulate)(x, None, 1, False)
    with pytest.raises(fr.BindError, match="x starts at a misaligned address"):
        op(scale)(odd, 2.0)
    with pytest.raises(fr.BindError, match="x is sparse"):
        op(scale)(x.to_sparse(), 2.0)


def test_another_thread_does_not_wait_uninterruptibly_for_an_op():
    @fr.kernel
    def idle(x: fr.InOut[fr.f32], rounds: fr.i32):
        for _ in range(rounds):
            x[0] = fr.sin(x[0]) + 1.0

    idling, x = op(idle), torch.ones(1)
    idling(x, 1)
    device = device_for("cpu")
    before = device.stats().submissions
    worker = threading.Thread(target=idling, args=(x, 40_000_000))
    worker.start()
    while device.stats().submissions == before:
        time.sleep(0.001)
    with pytest.raises(TimeoutError):
        device.synchronize(timeout=0.02)
    worker.join()
