"""How loops on tiles are scheduled for sm_90a, where only a GPU would show a mistake."""

from typing import Any

import pytest

import ferrule as fr
from programs.targets import compiler_or_skip

LEAVES_A_PRODUCT_RUNNING = "fr_await_products<1>"


@fr.kernel(workgroup_size=128)
def gemm(a: fr.In[Any, 2], b: fr.In[Any, 2], out: fr.Out[fr.f32, 2], *, stages, doubles):
    fr.tile_stages(stages)
    sums = fr.tile((64, 64), 0.0)
    for k in range(0, a.shape[1], 64):
        rows = fr.tile_load(a, (0, k), (64, 64))
        columns = fr.tile_load(b, (k, 0), (64, 64))
        sums = fr.dot(a.dtype(rows * 2) if doubles else rows, columns, sums)
    fr.tile_store(out, (0, 0), sums)


def entry_source(stages, doubles=False):
    kernel = gemm.specialize(a=fr.bf16, b=fr.bf16, stages=stages, doubles=doubles)
    return compiler_or_skip("cuda", "sm_90a").source(kernel.program).partition("fr_main(")[2]


@pytest.mark.parametrize(("stages", "pending", "overlaps"), [(2, 0, 0), (3, 1, 0), (4, 1, 1)])
def test_stages_go_to_copies_first_and_then_to_a_running_product(stages, pending, overlaps):
    loop = entry_source(stages).partition("do {")[2].partition("} while")[0]
    assert loop.split()[0] == f"fr_await_copies<{pending}>();"
    assert loop.count(LEAVES_A_PRODUCT_RUNNING) == overlaps


def test_a_product_of_registers_ends_in_its_iteration():
    """ptxas reuses the operand's registers in the next iteration, though wgmma still reads them."""
    source = entry_source(4, doubles=True)
    assert "fr_wgmma<" in source
    assert LEAVES_A_PRODUCT_RUNNING not in source


def test_a_loop_with_a_running_product_has_each_copy_once():
    """Copies before the loop as well would add a third to the compile time."""
    assert entry_source(4).count(".copy(") == 2
