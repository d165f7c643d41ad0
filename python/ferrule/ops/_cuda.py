"""Shares work among the tuned CUDA kernels, which need sm_80 or later."""

from ferrule._dtypes import bf16, f16, f32, i8, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._call import Launch, ceil_div
from ferrule.ops._native import int_product_defines, product_defines, specialise
from ferrule.ops._product import IntProduct, Product

_CHUNK = 16  # bytes in the widest load
_THREADS = 256
_HELD = 32  # elements of x that a thread of a matvec likes to hold; twice that is its limit
_LOADS = 4  # chunks in each of a thread's two batches
_LARGE = 4 << 20  # weights, from which on it pays to fill the multiprocessors
_RESIDENT = 2
_EARLY = 6 << 20  # weights asked for ahead; more would hold up the kernel that is still running


def matvec(p: Product) -> Launch | None:
    (rows, depth), columns, dev = p.x.shape, p.w.shape[0], p.x.device
    pitch, matrices = p.w.data.nbytes // columns, 1 if p.up is None else 2
    x, data, _, up_data, _, norm, _, _ = planes = p.planes()
    if (
        _generation(x) < 80
        or p.activation not in (None, "silu")
        or depth > 2 * _HELD * _THREADS
        or not _aligned(x, data, up_data, norm)
    ):
        return None
    split = min(_power_of_two(ceil_div(depth, 32 * _HELD)), _THREADS // 32)
    teams, each = _THREADS // (32 * split), ceil_div(pitch, 32 * split * _CHUNK)
    # One group on each multiprocessor leaves room there for the next kernel to start prefetching.
    units = dev.limits.compute_units * (_RESIDENT if matrices * columns * depth >= _LARGE else 1)
    share = ceil_div(columns, units * ceil_div(columns, units * _THREADS))
    groups = ceil_div(columns, share)
    batch = _power_of_two(min(ceil_div(_LOADS, each * matrices), ceil_div(share, teams)))
    kernel = specialise(
        "matvec_streamed",
        ("formats.h", "matvec.cu"),
        planes,
        (i32, f32, i32, i32),
        product_defines(p)
        | {"DEPTH": depth, "THREADS": _THREADS, "SPLIT": split, "BATCH": batch}
        | {"RESIDENT": _RESIDENT if depth <= _HELD * _THREADS else 1},
        workgroup_size=_THREADS,
        dynamic_shared=1,
        cuda_awaits=True,
    )
    early = _EARLY // (groups * matrices * depth)
    staged = ceil_div(depth, 32) * 9 * _CHUNK
    return Launch(kernel, [*planes, columns, p.eps, share, early], (groups, rows), [staged])


def matmul(p: Product) -> Launch | None:
    arrays = [p.x, p.w.data, p.w.scales, p.x if p.residual is None else p.residual, p.out]
    alike = p.x.dtype in (f16, bf16) and p.x.dtype.name == p.w.format
    return _tiled("matmul", arrays, product_defines(p), alike)


def gemm_i8(p: IntProduct) -> Launch | None:
    return _tiled("gemm_i8", list(p), int_product_defines(p), alike=True)


def _tiled(
    op: str, arrays: list[Tensor], defines: dict[str, str | int], alike: bool
) -> Launch | None:
    x, w, *_, out = arrays
    if _generation(x) < 80:
        return None
    if alike and x.device._target == "sm_90a" and _aligned(x, w):
        # The tensor cores truncate their sums, which would show in an f32 result.
        short_sums = out.dtype is f32 and x.dtype is not i8
        method, threads, tile = "wgmma", 256, (128, 128 if short_sums else 256)
        shared = [4 * sum(tile) * 128 + 1024]  # wgmma.cu's stages, and room to align them
        defines = defines | {"SHORT_SUMS": short_sums}
    else:
        method, threads, tile, shared = "mma", 128, (64, 64), []
    kernel = specialise(
        f"{op}_{method}",
        ("formats.h", f"{method}.cu", "tiles.cu"),
        arrays,
        (i32, i32, i32),
        defines,
        workgroup_size=threads,
        dynamic_shared=len(shared),
        cuda_awaits=True,
    )
    (rows, columns), depth = out.shape, x.shape[1]
    groups = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
    return Launch(kernel, [*arrays, rows, columns, depth], groups, shared)


def _generation(t: Tensor) -> int:
    return int(t.device._target.strip("sm_af"))


def _aligned(*arrays: Tensor) -> bool:
    """Whether every row of each starts on a whole chunk."""
    return not any((t.gpu_address | t.shape[-1] * t.dtype.itemsize) % _CHUNK for t in arrays)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
