"""What each of ATen's ops computes, as nodes. A view needs no lowering: it is only its strides."""

from ferrule.torch._lowerings import (  # noqa: F401 (importing them fills the table)
    elementwise,
    indexing,
    movement,
    pooling,
    products,
    reductions,
)
from ferrule.torch._lowerings.table import LOWERINGS

__all__ = ["LOWERINGS"]
