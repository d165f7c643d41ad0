"""Turns a call's nodes into dispatches, and compiles their kernels side by side."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from ferrule import _core
from ferrule._dtypes import u8
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule.torch._calls import kind_of, prepare_call, record_call
from ferrule.torch._graph.layouts import dense
from ferrule.torch._graph.nodes import Argument, Call, Node, needed_by
from ferrule.torch._kernels.fusion import Fused, fuse
from ferrule.torch._kernels.launches import dispatch
from ferrule.torch._kernels.listing import Launch, launch_for
from ferrule.torch._kernels.patterns import absorb_into_calls
from ferrule.torch._kernels.programs import program_for
from ferrule.torch._memory import Access, plan_memory

_log = logging.getLogger("ferrule.torch")


class _Step(NamedTuple):
    node: Node
    work: Launch | Call
    label: str  # PyTorch's ops
    scratch: Node | None = None

    def access(self) -> Access:
        if isinstance(self.work, Launch):
            return Access(self.node.home, self.work.arrays[1:])
        reads = [view.node.home for view in self.node.reads]
        return Access(self.node, [*reads, self.scratch] if self.scratch else reads)

    def __str__(self) -> str:
        shape, _, dtype = self.node.layout
        runs = f"ops.{self.work.op.__name__}" if isinstance(self.work, Call) else "kernel"
        return f"{runs} -> {dtype.name}{list(shape)}: {self.label}"


class Recording:
    """The work that gives `results`, and has the `effects`. Making one compiles its kernels."""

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
        steps = self._prepared(
            [self._step(*pair) for pair in fuse(needed_by(roots), roots).items()]
        )
        accesses, on_host = [step.access() for step in steps], device._traits.shares_host_memory
        levels, self._places, self.arena_bytes = plan_memory(
            accesses, self._results, aliased=aliased, moves_are_free=on_host
        )
        ordered = sorted(zip(levels, steps, strict=True), key=lambda pair: pair[0])
        self._steps = [step for _, step in ordered]
        if _log.isEnabledFor(logging.INFO):
            heading = f"{len(steps)} steps and an arena of {self.arena_bytes} bytes, by level:"
            _log.info("%s", "\n".join([heading, *(f"{level:5}  {s}" for level, s in ordered)]))

    def _step(self, node: Node, work: Fused | Call) -> _Step:
        if isinstance(work, Call):
            return _Step(node, work, " ".join(node.names))
        label = " ".join(name for part in (*work.inlined, node) for name in part.names) or "copy"
        return _Step(node, launch_for(work, node, self._device._traits, self._varying), label)

    def _prepared(self, steps: Sequence[_Step]) -> list[_Step]:
        """Compiles one step of each kind, in threads. Returns the steps with their scratch."""
        kinds = [s.work.listing if isinstance(s.work, Launch) else kind_of(s.work) for s in steps]
        examples = dict(zip(kinds, steps, strict=True))
        slowest_first = iter(sorted(examples, key=lambda k: isinstance(examples[k].work, Launch)))
        scratch_bytes: dict[Hashable, int] = {}
        errors: list[Exception] = []

        def prepare() -> None:
            try:
                for kind in slowest_first:
                    node, work, *_ = examples[kind]
                    if isinstance(work, Launch):
                        self._device.pipeline(program_for(work.listing).program)
                    else:
                        scratch_bytes[kind] = prepare_call(
                            self._device, node, work, self._precision
                        )
            except Exception as error:
                errors.append(error)

        # More threads than cores, since steps of different kinds often wait for the same kernel.
        # An executor would refuse them once the main thread has ended.
        count = min(len(examples), 4 + 2 * (os.cpu_count() or 1))
        threads = [threading.Thread(target=prepare, daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        return [
            step._replace(scratch=Node(dense([nbytes], u8), None)) if nbytes else step
            for step, nbytes in zip(steps, map(scratch_bytes.get, kinds), strict=True)
        ]

    def record(
        self,
        cb: _core.CommandBuffer,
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

        for node, work, label, scratch in self._steps:
            with cb.label(label):
                if isinstance(work, Launch):
                    dispatch(cb, work, [flat(array) for array in work.arrays])
                    continue
                _core.lend_scratch(cb, scratch and memory[scratch])
                try:
                    record_call(cb, node, work, self._precision, flat)
                finally:
                    _core.lend_scratch(cb, None)
