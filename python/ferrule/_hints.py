"""The types in the native module's signatures. Only type checkers need this file."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np

from ferrule._core import Param, Pipeline, Qualified, View
from ferrule._lang.kernel import Kernel, NativeKernel
from ferrule.ir import Program

Runnable: TypeAlias = Kernel | NativeKernel | Program | Pipeline
Number: TypeAlias = float | np.generic
Data: TypeAlias = bytes | bytearray | memoryview | np.ndarray[Any, Any]
# A list of mixed tensors and numbers is a list[object] to a type checker.
Arguments: TypeAlias = Sequence[View | Qualified | Param | Number | bytes | Any]
Extent: TypeAlias = SupportsIndex | Param
Grid: TypeAlias = Extent | Sequence[Extent]
Group: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
Sizes: TypeAlias = Sequence[SupportsIndex] | None
Barriers: TypeAlias = Literal["auto", "always"] | None
ScopeBarriers: TypeAlias = Literal["auto", "always", "explicit"] | None
Callback: TypeAlias = Callable[[BaseException | None], object]
