"""The `gemm` of examples/tiles.py in Triton, with the same tiles and the same clipping."""

import triton
import triton.language as tl


@triton.jit
def gemm(a, b, out, rows, columns, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    r = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    c = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    sums = tl.zeros((M, N), tl.float32)
    for first in range(0, depth, K):
        across, down = first + tl.arange(0, K)[None, :], first + tl.arange(0, K)[:, None]
        left = tl.load(a + r * depth + across, (r < rows) & (across < depth), 0.0)
        right = tl.load(b + down * columns + c, (down < depth) & (c < columns), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(out + r * columns + c, sums.to(out.dtype.element_ty), (r < rows) & (c < columns))


def launch(a, b, out, M, N, K, workgroup_size):
    (rows, depth), columns = a.shape, b.shape[1]
    grid = triton.cdiv(rows, M), triton.cdiv(columns, N)
    options = {"num_warps": workgroup_size // 32, "num_stages": 4}
    gemm[grid](a, b, out, rows, columns, depth, M, N, K, **options)
