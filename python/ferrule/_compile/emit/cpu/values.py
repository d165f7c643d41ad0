"""How each value of a kernel is represented in C.

A uniform value is one scalar. A contiguous value, which is some number plus the lane, is also one
scalar: lane 0's. A varying value is one vector for each part of the gang.
"""

from __future__ import annotations

from collections import Counter

from ferrule._compile.emit.cpu import names
from ferrule._dtypes import bool_, u16
from ferrule.ir import _descriptor as d

_LOGICAL = ("not", "and", "or", "xor")


class Values:
    def __init__(self, kernel: d.KernelDescriptor, parts: range) -> None:
        self.scalars: dict[d.Value, names.Variable] = {}
        self.vectors: dict[d.Value, list[names.Variable]] = {}  # by part
        self._contiguous: set[d.Value] = set()
        for value, uniformity in kernel.uniformities.items():
            if uniformity is d.Uniformity.VARYING:
                self.vectors[value] = [names.vector(value, part) for part in parts]
                continue
            self.scalars[value] = names.scalar(value)
            if not uniformity.is_uniform:
                self._contiguous.add(value)

        steps = list(d.walk(kernel.prologue + kernel.body))
        # The varying bools that are also kept as a mask, computed from scalars: a test such as
        # `i < n` then steers a branch with no vector code. The C compiler drops an unused form.
        self.with_bits: set[d.Value] = set()
        for step in steps:
            if isinstance(step, d.Compute) and self._can_compute_bits(step):
                self.with_bits.add(step.result)

        # The f16 loads whose only use is `half_to_float`. Such a load converts at once, which saves
        # widening to u32 and narrowing again. Its u32 vectors hold the bits of the f32 result.
        self.converted_on_load = self._halves_only_converted(steps)

    def is_uniform(self, x: d.Operand) -> bool:
        return not isinstance(x, d.Value) or (x in self.scalars and x not in self._contiguous)

    def is_contiguous(self, x: d.Operand) -> bool:
        return isinstance(x, d.Value) and x in self._contiguous

    def is_varying(self, x: d.Operand) -> bool:
        return isinstance(x, d.Value) and x in self.vectors

    def variables(self, value: d.Value) -> list[names.Variable]:
        """All the C variables that hold a value."""
        if value in self.scalars:
            return [self.scalars[value]]
        vectors = self.vectors[value]
        return [*vectors, names.bits(value)] if value in self.with_bits else vectors

    def _can_compute_bits(self, step: d.Compute) -> bool:
        if step.result.dtype is not bool_ or not self.is_varying(step.result):
            return False
        operands = step.operands
        if step.op in d.COMPARISONS:
            return any(map(self.is_uniform, operands)) and any(map(self.is_contiguous, operands))
        return step.op in _LOGICAL and not self.with_bits.isdisjoint(operands)

    def _halves_only_converted(self, steps: list[d.Step]) -> set[d.Value]:
        uses = Counter(x for step in steps for x in d.inputs_of(step))
        halves = {
            s.operands[0] for s in steps if isinstance(s, d.Compute) and s.op == "half_to_float"
        }
        return {
            step.results[0]
            for step in steps
            if isinstance(step, d.Read) and step.place.array.storage is u16
            if len(step.results) == 1 and self.is_contiguous(step.place.index)
            if step.results[0] in halves and uses[step.results[0]] == 1
        }
