"""What the backend promises besides each op's values."""

import copy
import gc
import logging
import re
import subprocess
import sys
import warnings
import weakref

import pytest

import ferrule as fr

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch_cases import to_cpu  # noqa: E402

pytestmark = pytest.mark.slow


def check(target, function, *args, **options):
    """Compares the results, and the arguments afterwards."""
    ours, theirs = target.moved(args), copy.deepcopy(args)
    actual, expected = target.compile(function, **options)(*ours), function(*theirs)
    torch.testing.assert_close(
        to_cpu((actual, ours)), (expected, theirs), rtol=1e-4, atol=1e-5, equal_nan=True
    )


@pytest.fixture
def steps(caplog):
    """A function that gives the last recording's steps, as the log shows them."""
    caplog.set_level(logging.INFO, "ferrule.torch")

    def last():
        message = [r for r in caplog.records if r.name == "ferrule.torch"][-1].getMessage()
        return re.findall(r"\d+  (\S+) -> .*?: (.*)", message)

    return last


def test_the_backend_is_found_without_importing_ferrule():
    source = """if True:
        import sys, torch
        assert "ferrule" in torch.compiler.list_backends() and "ferrule" not in sys.modules
        double = torch.compile(lambda x: x * 2, backend="ferrule", mode="reduce-overhead")
        print(double(torch.ones(2, dtype=torch.bfloat16)).tolist(), "ml_dtypes" in sys.modules)
        """  # importing ml_dtypes would add a seventh to a cold start
    assert (
        subprocess.check_output([sys.executable, "-c", source], text=True) == "[2.0, 2.0] False\n"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuse": True}, "no option 'fuse'"),
        ({"precision": "high"}, "precision is 'high'"),
        ({"fallback": "no"}, "must be True or False"),
        ({"device": "cuda"}, "cannot use tensors that are on cpu"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="ferrule", options=options)(torch.ones(2))


# What stays with PyTorch


def with_sort(x):
    y = x * 2
    view = y[1:]
    ordered = view.sort(0).values
    y.add_(1)
    return ordered.exp() + view, torch.lgamma(y) + 1


def test_an_unknown_op_runs_in_pytorch_between_compiled_parts_with_one_warning(target):
    before = target.device.stats().submissions
    with pytest.warns(UserWarning, match="sort.*lgamma") as caught:
        check(target, with_sort, torch.rand(5, 3), fallback=True)
    assert sum("ferrule" in str(warning.message) for warning in caught) == 1
    assert target.device.stats().submissions - before == 3


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (with_sort, "aten.sort"),
        (lambda x: (x.cpu().double() / 3).float() + 1, "float64"),
        (lambda x: F.dropout(x) * 0 + x, "dropout"),
        (lambda x: torch.linspace(0, 98, 50, dtype=torch.int64, device=x.device), "linspace"),
    ],
)
def test_without_fallback_that_is_an_error(target, function, cause):
    x = torch.rand(5, 3)
    with pytest.raises(Exception, match=f"cannot compile .*{cause}"):
        check(target, function, x)
    with pytest.warns(UserWarning, match=cause):
        check(target, function, x, fallback=True)


def test_integers_are_interpolated_by_pytorch():
    def enlarged(x):
        return F.interpolate(x, (13, 17), mode="bilinear")

    torch.compiler.reset()
    x = torch.randint(256, (1, 3, 5, 7), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="upsample_bilinear"):
        assert torch.equal(torch.compile(enlarged, backend="ferrule")(x), enlarged(x))


def test_a_graph_that_needs_gradients_gets_them_from_pytorch(target):
    layer, x = nn.Linear(3, 2).to(target.where), torch.ones(4, 3, device=target.where)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        target.compile(lambda x: layer(x).sum(), fallback=True)(x).backward()
    assert layer.bias.grad.tolist() == [4, 4]


@pytest.mark.parametrize("write", [lambda h, w: h.relu_(), lambda h, w: h.__setitem__(0, w[1])])
def test_a_write_that_autograd_tracks_stays_with_pytorch(target, write):
    gradients = []
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        for function in write, target.compile(write, fallback=True):
            w = torch.tensor([-1.0, 2.0], device=target.where, requires_grad=True)
            function(h := w * 1, w)
            gradients.append(torch.autograd.grad(h.sum(), w)[0].tolist())
    assert gradients[0] == gradients[1] != [1, 1]


def test_a_detached_argument_comes_back_detached(target):
    w = torch.ones(2, device=target.where, requires_grad=True)
    with torch.enable_grad():
        detached, _ = target.compile(lambda x: (x.detach(), x.detach() * 2))(w)
    assert not detached.requires_grad and detached.data_ptr() == w.data_ptr()


def test_a_shape_crosses_a_cut(target):
    def function(x):
        shape = x.size()
        return (x * 2).topk(2)[0].sum(-1, keepdim=True).expand(shape) + 1

    with pytest.warns(UserWarning, match=r"compile aten.topk.default\. "):
        check(target, function, torch.randn(3, 5), fallback=True, dynamic=True)


def test_autocast_that_is_set_by_hand_stays_with_pytorch(target):
    def function(x):
        torch.set_autocast_enabled(x.device.type, True)
        y = x @ x
        torch.set_autocast_enabled(x.device.type, False)
        return y

    x = torch.ones(2, 2, device=target.where)
    with warnings.catch_warnings(action="ignore"):  # ours, or that of an older Dynamo's graph break
        compiled = target.compile(function, fallback=True, fullgraph=False)
        assert compiled(x).dtype is function(x).dtype is not torch.float32


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_encoder_layer(target, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, batch_first=True, norm_first=norm_first, activation=activation
    ).eval()
    x = torch.randn(2, 5, 16)
    padding, causal = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()

    def function(x, padding, causal):
        masks = {}, {"src_key_padding_mask": padding}, {"src_mask": causal}
        return [layer(x, **mask) for mask in (*masks, masks[1] | masks[2])]

    expected = function(x, padding, causal)
    layer.to(target.where)
    actual = target.compile(function)(*target.moved((x, padding, causal)))
    torch.testing.assert_close(to_cpu(actual), expected, rtol=1e-4, atol=1e-5)


def test_chunks_as_a_recurrent_cell_takes_them(target):
    check(target, lambda x: torch.mul(*(x + 1).unsafe_chunk(2, 1)), torch.randn(3, 8))


def test_a_size_that_depends_on_data_stays_with_pytorch(target):
    def function(x):
        return (x * 2)[x > 0].sum() + x.exp()

    capturing = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with capturing, pytest.warns(UserWarning, match="depends on data"):
        check(target, function, torch.randn(9), fallback=True)


def test_an_offset_into_an_arguments_storage_stays_with_pytorch(target):
    compiled = target.compile(lambda x: x.as_strided((2,), (1,), 2) + 1, fallback=True)
    x = torch.arange(9.0, device=target.where)
    with pytest.warns(UserWarning, match="as_strided"):
        assert [compiled(x[n : n + 6]).tolist() for n in range(2)] == [[3, 4]] * 2


@pytest.mark.parametrize("fallback", [False, True])
def test_autocast_and_no_grad_inside_a_graph(target, fallback):
    def function(x, w):
        with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
            y = x @ w
            y = y.sort().values @ w if fallback else y
        return y, x @ w

    x, w = torch.randint(-1, 2, (2, 4, 4)).float()
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        check(target, function, x, w, fallback=fallback)


def test_inference_mode(target):
    with torch.inference_mode():
        check(target, lambda x: F.linear(x, x).softmax(-1).t()[1:], torch.randn(4, 8))


def test_python_numbers_may_change(target):
    compiled = target.compile(lambda x, a, n: (x[:n] * a + n, n + len(x)), dynamic=True)
    x = torch.arange(6.0, device=target.where)
    for a, n in (1.5, 2), (2.5, 3), (-0.25, 5), (0.0, 4):
        values, count = compiled(x, a, n)
        assert (values.tolist(), count) == ((x[:n] * a + n).tolist(), n + 6)


def test_a_float_keeps_its_sign_of_zero(target):
    compiled, x = target.compile(lambda x, a: x * a, dynamic=True), torch.ones(2).to(target.where)
    assert [compiled(x, a).signbit().all().item() for a in (1.5, 0.0, -0.0)] == [False, False, True]


def test_a_tensor_of_no_axes_may_stay_on_the_cpu(target):
    compiled = target.compile(lambda x, a: x * a + torch.tensor(2.0))
    for a in 3.0, 4.0:
        assert compiled(torch.ones(2, device=target.where), torch.tensor(a)).tolist() == [a + 2] * 2


# Memory


def test_results_belong_to_the_caller(target):
    compiled = target.compile(lambda x: (x + 1, x.clone(), torch.tensor([5.0], device=x.device)))
    given = [torch.full((1,), float(n), device=target.where) for n in range(4)]
    results = []
    for x in given:
        results.append(compiled(x))
        results[-1][2].add_(x)
    for x in given:
        x.zero_()
    assert [[t.item() for t in result] for result in results] == [
        [n + 1, n, n + 5] for n in range(4)
    ]


def test_parameters_are_read_where_they_are_at_each_call(target):
    one, other = (
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)).to(target.where).eval() for _ in "ab"
    )
    x, compiled = torch.randn(2, 4, 5, device=target.where), target.compile(lambda m, x: m(x))
    changes = [
        lambda: one[0].weight.data.mul_(2),
        lambda: setattr(one[0].bias, "data", torch.randn_like(one[0].bias)),
        lambda: setattr(one[0], "weight", nn.Parameter(torch.randn_like(one[0].weight))),
        lambda: one[1].running_var.add_(3),
    ]
    for change in changes:
        for model in one, other:
            torch.testing.assert_close(compiled(model, x), model(x), rtol=2e-3, atol=2e-3)
        change()
    torch.testing.assert_close(compiled(one, x), one(x), rtol=2e-3, atol=2e-3)
    watched = weakref.ref(other[0].weight)
    del other, model
    gc.collect()
    assert watched() is None


def test_weights_at_any_address(target):
    """As safetensors maps them from a file whose header has an odd length."""
    if target.where.type != "cpu":
        pytest.skip("only host memory can be mapped from a file")
    x, values = torch.randn(3, 8), torch.randn(8, 8)
    w = torch.frombuffer(bytearray(257), dtype=torch.float32, offset=1).view(8, 8)
    compiled = target.compile(lambda x, w: (F.linear(x, w) + w[0], w.t()))
    for _ in range(2):
        w.copy_(values.mul_(2))
        actual, view = compiled(x, w)
        torch.testing.assert_close(actual, F.linear(x, values) + values[0])
        assert view.data_ptr() == w.data_ptr()
    with pytest.warns(UserWarning, match="address is no multiple"):
        target.compile(lambda w: w.add_(1), fallback=True)(w)
    assert torch.equal(w, values + 1)


def test_arguments_that_come_to_share_memory(target):
    def function(a, b):
        before = b * 2
        a.add_(b.flip(0))
        return before + b

    compiled = target.compile(function)
    for shift in 8, 1, 0, 8, 3:
        ours, theirs = torch.arange(16.0, device=target.where), torch.arange(16.0)
        actual = compiled(ours[:8], ours[shift : shift + 8])
        assert actual.tolist() == function(theirs[:8], theirs[shift : shift + 8]).tolist()
        assert ours.tolist() == theirs.tolist()


def test_a_write_between_a_product_and_its_epilogue(target):
    def function(x, w, scale):
        product = F.linear(x, w)
        normed = F.rms_norm(x, (8,), scale, 1e-5)
        x.mul_(2)
        return product.relu(), F.linear(normed, w)

    check(target, function, torch.randn(2, 8), torch.randn(8, 8), torch.randn(8))


def test_independent_temporaries_are_not_all_alive_at_once(target, caplog):
    def function(x, weights):
        total = 0
        for w in weights:
            total = total + (x @ w).softmax(0).amax(1)
        return total

    caplog.set_level(logging.INFO, "ferrule.torch")
    check(target, function, torch.randn(1024, 2), list(torch.randn(12, 2, 1024)))
    assert int(re.search(r"arena of (\d+) bytes", caplog.text)[1]) < 5 * 4 * 1024**2


def test_the_ops_scratch_is_in_the_arena(target, caplog):
    def function(x, w):
        for _ in range(6):
            x = F.conv2d(x, w, padding=1).tanh()  # whose windows are unfolded
        return x

    gc.collect()
    caplog.set_level(logging.INFO, "ferrule.torch")
    before = target.device.stats().bytes_in_use
    check(target, function, torch.randn(1, 3, 64, 64), torch.randn(3, 3, 3, 3) / 5)
    arena = int(re.search(r"arena of (\d+) bytes", caplog.text)[1])
    assert 64 * 64 * 27 * 4 < arena < 1024**2
    assert target.device.stats().bytes_in_use - before < 1.5 * arena


def test_temporaries_use_a_large_results_memory_before_it_is_written(target, caplog):
    caplog.set_level(logging.INFO, "ferrule.torch")
    x, wide = torch.randn(1024, 2) / 8, torch.randn(2, 1024) / 8
    check(target, lambda x, wide: (x @ wide) @ x @ wide, x, wide)
    assert int(re.search(r"arena of (\d+) bytes", caplog.text)[1]) < 1024**2


# Errors


GATHERS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "partly unused": lambda x, i: (x[i] + 1)[:1] * 2,
    "one row": lambda x, i: F.embedding(i * (i != 1), x[:1]),
    "a constant": lambda x, i: torch.ones_like(x).index_select(0, i),
    "into one row": lambda x, i: x[:1].expand(1, 3).index_add_(0, i * (i != 1), x[:2] * 0),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:2].clone()),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
}


@pytest.mark.parametrize("name", GATHERS)
def test_an_index_out_of_range_is_an_error(target, name):
    compiled, x = target.compile(GATHERS[name]), torch.arange(12.0, device=target.where).view(4, 3)
    good = torch.tensor([0, 1], device=target.where)
    for bad in 4, 2**32 + 1, -5, *([] if name in ("index", "partly unused") else [-1]):
        with pytest.raises(IndexError, match="index out of range") as caught:
            compiled(x, torch.tensor([0, bad], device=target.where))
            x.cpu()  # CUDA's error comes from the next call after the work has ended
            compiled(x, good)
        assert isinstance(caught.value, RuntimeError) and isinstance(caught.value, fr.KernelError)
        assert x.flatten().tolist() == list(range(12))
    assert compiled(x, good).tolist() == GATHERS[name](x, good).tolist()


def test_an_integer_divided_by_zero_is_an_error(target):
    compiled, x = target.compile(lambda x, y: x // y), torch.ones(3, dtype=int, device=target.where)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, x - 1).cpu()
        compiled(x, x + 1)


def test_an_assertion_on_the_device(target):
    compiled = target.compile(lambda x: (torch._assert_async((x > 0).all(), "{too} low"), x + 1)[1])
    x = torch.ones(3, device=target.where)
    assert compiled(x).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match=re.escape("{too} low")):
        compiled(-x).cpu()
        compiled(x)


# Kernels


def test_a_new_length_compiles_nothing(target):
    def function(x, table):
        scores = (table[x] * x.shape[1] ** 0.5).cumsum(1).transpose(1, 2).softmax(-1)
        return torch.cat([scores, F.layer_norm(table[x], (24,)).mT], -1).mean(-1) / len(x)

    compiled, table = target.compile(function), torch.randn(10, 24, device=target.where) / 8
    for turn, length in enumerate([9, 10, 11, 17, 32, 33, 100, 257, 1000]):
        before = target.device.stats()
        x = torch.randint(10, (3, length), device=target.where)
        torch.testing.assert_close(compiled(x, table), function(x, table), rtol=1e-4, atol=1e-5)
        after = target.device.stats()
        assert turn < 2 or (after.compiles, after.cache_hits) == (
            before.compiles,
            before.cache_hits,
        )


def test_a_decoders_layer_is_fused_into_its_products(target, steps):
    def function(x, norm, gate, up, down):
        normed = norm * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    check(target, function, torch.randn(1, 2, 32), torch.randn(32), *torch.randn(3, 32, 32) / 6)
    assert [runs for runs, _ in steps()] == ["ops.gated_matmul", "ops.matmul"]


def test_a_residual_block_is_one_convolution(target, steps):
    def function(x, w, mean, variance):
        return (F.batch_norm(F.conv2d(x, w, padding=1), mean, variance) + x).relu()

    x = torch.randn(2, 8, 5, 5).to(memory_format=torch.channels_last)
    check(target, function, x, torch.randn(8, 8, 3, 3), torch.randn(8), torch.rand(8) + 1)
    assert steps() == [("ops.conv", "convolution batch_norm add relu")]


def test_a_gather_two_reductions_and_elementwise_ops_are_one_kernel(target, steps):
    def function(table, ids):
        x = table[ids] * 2
        return (x.softmax(-1) + 1).log()

    check(target, function, torch.randn(9, 50), torch.randint(9, (7,)))
    assert steps() == [("kernel", "index mul _softmax add log")]


def _normed(x, w, mean_of=lambda x: x.pow(2).mean(-1, keepdim=True)):
    return w * (x * torch.rsqrt(mean_of(x) + 1e-6))


NEAR_MISSES = {
    "a transposed residual": lambda x, w: F.linear(x, w) + x.t(),
    "a residual, then an activation": lambda x, w: (F.linear(x, w) + x).relu(),
    "two activations": lambda x, w: F.silu(F.linear(x, w).relu()),
    "a product with two readers": lambda x, w: (y := F.linear(x, w), y.relu()),
    "a product added to itself": lambda x, w: (y := F.linear(x, w)) + y,
    "a part of a product": lambda x, w: F.linear(x, w)[1:].relu(),
    "a transposed product": lambda x, w: F.linear(x, w).t() + x,
    "a gate of another input": lambda x, w: F.silu(F.linear(x, w)) * F.linear(w, w),
    "a transposed gate": lambda x, w: F.silu(F.linear(x, w)) * F.linear(x, w.t()).t(),
    "a gate with a bias": lambda x, w: F.silu(F.linear(x, w, w[0])) * F.linear(x, w),
    "a norm of columns": lambda x, w: F.linear(_normed(x, w[0], lambda x: x.pow(2).mean(-1)), w),
    "a norm by other rows": lambda x, w: F.linear(
        _normed(x, w[0], lambda x: w.pow(2).mean(-1, keepdim=True)), w
    ),
    "a weight for each row": lambda x, w: F.linear(_normed(x, w[:, :1]), w),
    "a transposed norm": lambda x, w: F.linear(_normed(x, w[0]).t(), w),
    "a norm through integers": lambda x, w: F.linear(_normed(x, w[0] * 9).int().float(), w),
    "a norm through bf16": lambda x, w: F.linear(_normed(x, w[0]).bfloat16().float(), w),
    "queries scaled by a tensor": lambda x, w: F.scaled_dot_product_attention(
        (x * w)[None, None], x[None, None], w[None, None]
    ),
    "scaled, transposed queries": lambda x, w: F.scaled_dot_product_attention(
        (x.t() * 0.5).t()[None, None], x[None, None], w[None, None]
    ),
    "heads repeated in turn": lambda x, w: F.scaled_dot_product_attention(
        x.view(1, 4, 2, 8), *[w[:4].view(1, 2, 2, 8).repeat(1, 2, 1, 1)] * 2
    ),
    "more causal rows than keys": lambda x, w: F.scaled_dot_product_attention(
        x[None, None], w[None, None, :3], w[None, None, 3:6], is_causal=True
    ),
}


def test_what_only_resembles_a_pattern(target):
    torch.manual_seed(0)
    check(target, lambda x, w: {k: f(x, w) for k, f in NEAR_MISSES.items()}, *torch.randn(2, 8, 8))


LARGE = {
    "long reductions": lambda x: (x.sum(), x.amax(), x.flatten().var(), x.mean((0, 2)), x.argmin()),
    "long rows": lambda x: (x.flatten(1).softmax(1), x.flatten(1).abs().cumsum(1), x - x.mean()),
    "rows in registers": lambda x: (F.layer_norm(x, (1031,)), x[..., :300].log_softmax(-1)),
    "many operands": lambda x: sum(x[n % 3, n, n : n + 50] * n for n in range(37)),
    "many pieces": lambda x: torch.cat([x[:, n] + n for n in range(9)], 1),
    "many axes": lambda x: sum(
        x.flatten()[n : n + 3**8].view([3] * 8).permute(*[(n + 1 + k * 3) % 8 for k in range(8)])
        for n in range(9)
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_kernels(target, name):
    torch.manual_seed(0)
    x = torch.randint(-8, 9, (3, 37, 1031)) / 8  # whose sums are exact in any order
    check(target, LARGE[name], x)


def test_a_long_cumulative_sum_does_not_drift(target):
    x = torch.full((500_000, 2), 0.1)
    x[-1] = torch.inf
    check(target, lambda x: (x.cumsum(0), x.flatten().cumsum(0)), x)


def test_a_long_chain(target):
    def function(x):
        for step in range(400):
            x = (x + step) * 0.5
        return x

    check(target, function, torch.randn(5))


def test_functions_are_accurate_over_their_whole_range(target):
    names = [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atanh",
        "cosh",
        "sinh",
        "expm1",
        "log1p",
        "log10",
        "sigmoid",
    ]
    sizes = torch.cat(
        [torch.logspace(-30, 30, 601), torch.linspace(0, 2, 401), torch.linspace(2, 90, 89)]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])

    def function(x):
        pairs = x[::23, None], x[-90:]
        return {name: getattr(torch, name)(x) for name in names} | {"atan2": torch.atan2(*pairs)}

    actual = to_cpu(target.compile(function)(x.to(target.where)))
    expected = {name: values.float() for name, values in function(x.double()).items()}
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1e-37, equal_nan=True)
