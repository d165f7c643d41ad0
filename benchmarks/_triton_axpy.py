"""The kernel of dispatch.py, in Triton."""

import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def axpy(out, a, b, s, block: tl.constexpr, programmatic: tl.constexpr):
    if programmatic:  # let the next kernel start, then wait for the previous kernel's results
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, tl.load(a + i) + s * tl.load(b + i))


def launch(out, a, b, s, programmatic):
    axpy[(out.numel() // BLOCK,)](out, a, b, s, BLOCK, programmatic, launch_pdl=programmatic)
