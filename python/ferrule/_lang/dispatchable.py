"""What a dispatch needs of any kernel, whether it is written in Python or by hand."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import _core


class Origin(enum.IntEnum):
    """Whether a kernel is a user's or an op's. It mirrors `Origin` in csrc/core/seam/pipeline.h.

    `Tape.rebind` uses it to keep an op's output from overlapping the op's other tensors. The output
    of an elementwise op may be exactly one of its inputs. A `COPY` kernel serves `cb.copy` of
    strided views, whose two sides may overlap in any way.
    """

    USER = 0
    OP = 1
    ELEMENTWISE_OP = 2
    COPY = 3


class Dispatchable:
    """What `Kernel` and `NativeKernel` have in common: a name, and a pipeline on each device."""

    _origin = Origin.USER

    def __init__(self, name: str) -> None:
        self.__name__ = name
        # The ids of this kernel's pipelines. C++ reads them: see _runtime/pipelines.py.
        self._pipelines: dict[int | bytes, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pipelines": {}}

    def __getitem__(self, threads: int | Sequence[int]) -> Callable[..., _core.Submitted]:
        """`kernel[threads](*args)` commits one dispatch, on the device of its tensors.

        The call takes the kernel's arguments, returns the `Submitted` without waiting, and raises
        what `CommandBuffer.dispatch_threads` raises. Several dispatches cost less in one
        `CommandBuffer`.

        Args:
            threads: Exactly how many threads run: a number, or a tuple for up to three axes.

        Example:
            >>> @fr.kernel
            ... def scale(x: fr.InOut[fr.f32], a: fr.f32):
            ...     x[fr.global_id()] *= a
            >>> x = dev.tensor([1.0, 2.0, 3.0])
            >>> submitted = scale[3](x, 10.0)
            >>> x.numpy().tolist()
            [10.0, 20.0, 30.0]
        """
        return functools.partial(_core.launch, self, threads)

    __iter__ = None  # or `__getitem__` would make a kernel an endless sequence

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Raises `TypeError`. Run a kernel as `kernel[threads](*args)`, or in a command buffer."""
        name = self.__name__
        raise TypeError(
            f"{name} is a kernel, which is dispatched, not called: {name}[threads](*args), or "
            f"cb.dispatch({name}, args, threads)"
        )

    def __repr__(self) -> str:
        return f"<ferrule.{type(self).__name__} {self.__name__}>"
