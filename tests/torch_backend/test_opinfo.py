"""Each lowered op against eager PyTorch on the CPU, on PyTorch's own OpInfo samples.

By default an op gets up to six samples in f32, and three in one other type. With
FERRULE_TEST_ALL_SAMPLES=1 it gets up to 60 in each type, and decomposed ops are compared too.
"""

import os
import zlib

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's test data imports it

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from ferrule.torch._lowerings import LOWERINGS  # noqa: E402
from ferrule.torch._tracing import Tracer, tracing  # noqa: E402
from torch_cases import same_layout, to_cpu  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
EVERYTHING = bool(os.environ.get("FERRULE_TEST_ALL_SAMPLES"))

LOWERED = """
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min copysign cos cosh div.floor_rounding
div.no_rounding_mode div.trunc_rounding eq erf exp exp2 expm1 floor floor_divide fmax fmin fmod ge
gt isinf isnan le lerp log log10 log1p log2 logical_and logical_not logical_or logical_xor lt
masked_fill maximum minimum mul ne neg pow reciprocal remainder round rsqrt rsub sigmoid sign
signbit sin sinh sqrt sub tan tanh trunc where nn.elu nn.gelu nn.hardtanh nn.leaky_relu nn.relu
nn.silu arange empty_like fill full full_like linspace new_full new_ones new_zeros ones ones_like
scalar_tensor zero_ zeros zeros_like cat clone constant_pad_nd flip int nn.pad.reflect
nn.pad.replicate __getitem__ gather index_add index_copy index_put index_select nn.embedding
nn.one_hot scatter scatter_add scatter_reduce.amax scatter_reduce.prod all amax amin any argmax
argmin cumprod cumsum log_softmax max.reduction_no_dim max.reduction_with_dim mean
min.reduction_no_dim min.reduction_with_dim prod softmax sum var var_mean nn.batch_norm
nn.layer_norm nn.rms_norm nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d nn.adaptive_max_pool2d
nn.adaptive_max_pool3d nn.avg_pool2d nn.avg_pool3d nn.max_pool2d nn.max_pool3d addmm baddbmm bmm mm
nn.conv1d nn.conv2d nn.linear nn.scaled_dot_product_attention
"""
# By ferrule's own decompositions.
REWRITTEN = """
diagonal_scatter nn.conv_transpose1d nn.conv_transpose2d scatter_reduce.mean select_scatter
slice_scatter take
"""
DECOMPOSED = """
__radd__ __rdiv__ __rmod__ __rpow__ __rsub__ addcdiv addcmul addmv addr aminmax as_strided bfloat16
block_diag bool broadcast_to byte chunk count_nonzero cross diag diag_embed diagonal diff dist dot
einsum expand eye flatten frac grid_sampler_2d half heaviside index_fill inner isclose isfinite kron
linalg.vector_norm logaddexp logit logsumexp long masked.softmax matmul movedim mv nan_to_num
nanmean nansum narrow_copy native_batch_norm native_group_norm native_layer_norm norm outer permute
repeat reshape roll rot90 round.decimals_3 select sgn short sinc slice split square squeeze stack
std std_mean t take_along_dim tensordot tile trace transpose tril triu unbind unfold unsqueeze view
xlogy nn.adaptive_avg_pool1d nn.adaptive_max_pool1d nn.avg_pool1d nn.celu nn.cosine_similarity
nn.cross_entropy nn.glu nn.group_norm nn.hardshrink nn.hardsigmoid nn.hardswish nn.instance_norm
nn.interpolate.area nn.interpolate.bicubic nn.interpolate.bilinear nn.interpolate.linear
nn.interpolate.nearest nn.local_response_norm nn.logsigmoid nn.max_pool1d nn.mish nn.mse_loss
nn.nll_loss nn.normalize nn.pad.circular nn.pixel_shuffle nn.prelu nn.relu6 nn.selu nn.softmin
nn.softplus nn.softshrink nn.softsign nn.threshold nn.unfold
"""
OPS = {op.full_name.replace("nn.functional.", "nn."): op for op in op_db}
NAMES = (LOWERED + REWRITTEN).split()
if EVERYTHING:  # an older torch has no samples for some of these
    NAMES += [name for name in DECOMPOSED.split() if name in OPS]
# Of integers, these are left to PyTorch.
OF_FLOATS = "nn.conv", "nn.avg_pool", "nn.local_response", "nn.interpolate.bi", "linspace"
OTHER_TYPES = torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool


def cases():
    for name in NAMES:
        others = [dtype for dtype in OTHER_TYPES if OPS[name].supports_dtype(dtype, "cpu")]
        if name.startswith(OF_FLOATS):
            others = [dtype for dtype in others if dtype.is_floating_point]
        if name == "grid_sampler_2d":  # on the CPU, eager rounds each of its steps to 16 bits
            others = []
        if OPS[name].supports_dtype(torch.float32, "cpu"):
            yield name, torch.float32, 60 if EVERYTHING else 6
        if others and not EVERYTHING:
            others = [others[zlib.crc32(name.encode()) % len(others)]]
        yield from ((name, dtype, 60 if EVERYTHING else 3) for dtype in others)


def function_of(name):
    """Attention comes wrapped in code that Dynamo cannot trace."""
    if name.startswith("native_"):  # whose statistics have another type on each device
        return lambda *args: OPS[name].op(*args)[0]
    is_attention = name == "nn.scaled_dot_product_attention"
    return torch.nn.functional.scaled_dot_product_attention if is_attention else OPS[name].op


def is_covered(name, args, kwargs):
    """What the manual leaves to PyTorch is not compared."""
    leaves = tree_leaves((args, kwargs))
    dtypes = {getattr(leaf, "dtype", leaf) for leaf in leaves if not isinstance(leaf, slice)}
    if torch.float64 in dtypes or kwargs.get("dropout_p") or kwargs.get("max_norm"):
        return False
    if name in ("__getitem__", "index_put"):  # by a mask, unless it is to write one value
        return all(getattr(i, "dtype", None) is not torch.bool for i in tree_leaves(args[1]))
    if name == "nn.one_hot":  # with no count of classes, the data decides the shape
        return kwargs.get("num_classes", -1) > 0
    return True


def samples(name, dtype, most):
    torch.manual_seed(0)
    given = [((s.input, *s.args), s.kwargs) for s in OPS[name].sample_inputs("cpu", dtype)]
    given = [sample for sample in given if is_covered(name, *sample)]
    step = max(len(given) / most, 1)
    return [given[int(n * step)] for n in range(min(most, len(given)))]


def tolerance(expected):
    """Sums are taken in another order, so an error is relative to the largest element."""
    if not expected.is_floating_point():
        return {"rtol": 0, "atol": 0}
    rtol = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}[expected.dtype]
    finite = expected[expected.isfinite()].float().abs()
    return {"rtol": rtol, "atol": rtol * min(max([1, *finite.tolist()]), 100)}


@pytest.mark.parametrize(("name", "dtype", "most"), list(cases()), ids=str)
def test_an_op_matches_eager(target, name, dtype, most):
    op, chosen = function_of(name), samples(name, dtype, most)

    def run_all(samples):
        return [op(*args, **kwargs) for args, kwargs in samples]

    expected = to_cpu(run_all(tree_map_only(torch.Tensor, same_layout, chosen)))
    if name in ("fmod", "remainder") and dtype is torch.bfloat16:
        # For a quotient that overflows an f32, eager gives NaN on the CPU.
        exact = run_all(tree_map_only(torch.Tensor, torch.Tensor.double, chosen))
        expected = [values.to(dtype) for values in exact]
    moved = [
        (args, kwargs | {"device": target.where} if "device" in kwargs else kwargs)
        for args, kwargs in target.moved(chosen)
    ]
    actual = to_cpu(target.compile(run_all)(moved))
    for sample, got, wanted in zip(chosen, actual, expected, strict=True):
        for one, other in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
            if name.startswith("empty"):
                one, other = one.zero_(), other.zero_()
            torch.testing.assert_close(
                one, other, equal_nan=True, **tolerance(other), msg=lambda m, s=sample: f"{m}\n{s}"
            )


def test_the_samples_reach_every_lowering():
    reached = {LOWERINGS["_assert_async"].lower}  # which has no samples, but a test of its own
    for name in LOWERED.split():
        dtype = torch.float32 if OPS[name].supports_dtype(torch.float32, "cpu") else torch.int64
        for sample in samples(name, dtype, 6):
            mode, tracer = torch._subclasses.FakeTensorMode(), Tracer(torch.device("cpu"))
            args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, sample)
            with tracing(tracer, mode):
                function_of(name)(*args, **kwargs)
            reached |= {operation.lower for operation in tracer.trace.operations}
    assert [name for name, lowering in LOWERINGS.items() if lowering.lower not in reached] == []
