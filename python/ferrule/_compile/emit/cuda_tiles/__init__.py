"""CUDA's lowering of tiles: `mma.sync` from sm_80 on, and `wgmma` on sm_90.

`planning` runs three passes over a kernel, which rewrite its steps into those of `steps`:

    staging      moves operands through shared memory, and cuts f32 products into bf16 ones
    pipelining   runs a counted loop's copies ahead of its iterations
    fences       places the barriers around the shared memory, once that is allocated

`printer` then prints calls of the functions in kernels/cuda/{tiles,copies,products,dequantize}.h.
"""
