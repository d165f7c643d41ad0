"""Turns a call's nodes into dispatches, and compiles their kernels side by side."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ferrule._core import CommandBuffer
from ferrule._dtypes import f32, u8
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule._runtime.strides import Layout as ByteLayout
from ferrule.torch._graph.nodes import Argument, Call, Node, View, needed_by, views_in
from ferrule.torch._kernels.fusion import Fused, fuse
from ferrule.torch._kernels.launches import dispatch
from ferrule.torch._kernels.listing import Launch, launch_for
from ferrule.torch._kernels.patterns import absorb_into_calls
from ferrule.torch._memory import Access, plan_memory

_log = logging.getLogger("ferrule.torch")


class _Step(NamedTuple):
    node: Node
    work: Launch | Call
    label: str  # PyTorch's ops

    def access(self) -> Access:
        if isinstance(self.work, Launch):
            return Access(self.node.home, self.work.arrays[1:])
        return Access(self.node, [view.node.home for view in self.node.reads])

    def kind(self) -> Hashable:
        """Steps of one kind need the same kernels."""
        if isinstance(self.work, Launch):
            return self.work.listing
        views = views_in(self.work.arguments.values())
        return self.work.op, *self.work.arguments, *((v.dtype, v.shape, v.strides) for v in views)


class Recording:
    """The work that gives `results`, and has the `effects`."""

    def __init__(
        self,
        device: Device,
        results: Sequence[Node],
        effects: Sequence[Node],
        precision: str | None,
        aliased: bool,
        varying: Container[int],
    ) -> None:
        self._device, self._precision, self._varying = device, precision, varying
        self._results = [result.home for result in results]
        absorb_into_calls(roots := [*results, *effects])
        steps = [self._step(*pair) for pair in fuse(needed_by(roots), roots).items()]
        levels, self._places, self.arena_bytes = plan_memory(
            [step.access() for step in steps], self._results, aliased
        )
        ordered = sorted(zip(levels, steps, strict=True), key=lambda pair: pair[0])
        self._steps = [step for _, step in ordered]
        if _log.isEnabledFor(logging.INFO):
            lines = (f"{level:5}  {_describe(step)}" for level, step in ordered)
            heading = f"{len(steps)} steps and {self.arena_bytes} bytes of temporaries, by level:"
            _log.info("%s", "\n".join([heading, *lines]))

    def _step(self, node: Node, work: Fused | Call) -> _Step:
        if isinstance(work, Call):
            return _Step(node, work, " ".join(node.names))
        names = (name for part in (*work.inlined, node) for name in part.names)
        return _Step(
            node,
            launch_for(work, node, self._device._traits, self._varying),
            " ".join(names) or "copy",
        )

    def record(
        self,
        cb: CommandBuffer,
        arguments: Sequence[Tensor | None],
        results: Sequence[Tensor],
        arena: Tensor,
    ) -> None:
        """The tensors are flat, as a `Recipe` gives them."""
        memory: dict[Node, Tensor] = dict(zip(self._results, results, strict=True))
        for node, (inside, offset) in self._places.items():
            dtype, raw = node.layout.dtype, memory[inside].view(u8) if inside else arena
            memory[node] = raw[offset : offset + node.size * dtype.itemsize].view(dtype)

        def flat(node: Node) -> Tensor:
            work = node.home.work
            tensor = arguments[work.number] if isinstance(work, Argument) else memory[node.home]
            assert tensor is not None
            return tensor

        self._compile({step.kind(): step for step in self._steps}, flat)
        for step in self._steps:
            with cb.label(step.label):
                self._record(cb, step, flat)

    def _compile(self, steps: Mapping[Hashable, _Step], flat: Callable[[Node], Tensor]) -> None:
        """Recording a step compiles its kernels, so threads record one of each kind, to no end."""

        def rehearse(step: _Step) -> None:
            cb = self._device.command_buffer()
            try:
                self._record(cb, step, flat)
            finally:
                cb.abandon()

        slowest_first = sorted(steps.values(), key=lambda step: isinstance(step.work, Launch))
        # More threads than cores, since steps of different kinds often wait for the same kernel.
        with ThreadPoolExecutor(4 + 2 * (os.cpu_count() or 1)) as pool:
            list(pool.map(rehearse, slowest_first))

    def _record(self, cb: CommandBuffer, step: _Step, flat: Callable[[Node], Tensor]) -> None:
        node, work, _ = step
        if isinstance(work, Launch):
            return dispatch(cb, work, [flat(array) for array in work.arrays])

        def bound(value: Any) -> Any:
            if not isinstance(value, View):
                return tuple(map(bound, value)) if isinstance(value, tuple) else value
            itemsize = value.dtype.itemsize
            layout = ByteLayout(value.shape, tuple(s * itemsize for s in value.strides))
            return flat(value.node)._with(layout, value.offset * itemsize)

        out = View(node, work.out.shape, work.out.strides, 0)
        is_f32 = all(view.dtype is f32 for view in node.reads[:1])
        precision = self._precision or ("exact" if is_f32 else "fast")
        arguments = {name: bound(value) for name, value in work.arguments.items()}
        work.op(cb, out=bound(out), precision=precision, **arguments)


def _describe(step: _Step) -> str:
    shape, _, dtype = step.node.layout
    runs = f"ops.{step.work.op.__name__}" if isinstance(step.work, Call) else "kernel"
    return f"{runs} -> {dtype.name}{list(shape)}: {step.label}"
