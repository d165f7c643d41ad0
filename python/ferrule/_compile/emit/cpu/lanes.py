"""Lane-wise expressions and assignments: the steps that neither touch memory nor jump.

An operation that is not a C operator prints as `fr_<op>` on scalars and as `fr_v<op>` on vectors.
So a new float function needs only those two definitions in kernels/cpu/math.h.
"""

from __future__ import annotations

from collections.abc import Callable

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function
from ferrule._compile.emit.cpu.plan import Vectors
from ferrule._compile.emit.printer import INFIX, THREAD_IDS, ScalarPrinter, type_name
from ferrule._dtypes import DType, bool_, f32, u32
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

# `a op b` is `b _MIRRORED[op] a`.
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# The mask of `contiguous op uniform`, from the masks of `<` and `==`.
_COMPARISON_BITS = {
    "lt": "{lt}",
    "eq": "{eq}",
    "le": "{lt} | {eq}",
    "ge": "FR_ALL ^ {lt}",
    "ne": "FR_ALL ^ {eq}",
    "gt": "FR_ALL ^ ({lt} | {eq})",
}
# The prelude has only `==` and `<` for vectors of 64-bit integers.
_WIDE_COMPARISONS = {"eq": "fr_eq", "ne": "~fr_eq", "lt": "fr_lt", "ge": "~fr_lt"}


class Lanes(ScalarPrinter):
    """The inherited `operand` and `expression` give scalars, so they take no varying value."""

    def __init__(self, plan: Vectors, code: Function) -> None:
        self._plan, self._values, self._code = plan, plan.values, code

    # Operands

    def operand(self, x: d.Operand) -> str:
        if isinstance(x, d.Value):
            return self._code.ref(self._values.scalars[x])
        return super().operand(x)

    def part(self, x: d.Operand, part: int) -> str:
        """One vector of any operand."""
        if isinstance(x, d.Value) and x in self._values.vectors:
            return self._code.ref(self._values.vectors[x][part])
        if self._values.is_contiguous(x):
            return f"FR_COUNT({type_name(x.dtype)}, {self.operand(x)}, {part})"
        return f"fr_splat_{type_name(x.dtype)}({self.operand(x)})"

    def all_parts(self, x: d.Operand) -> str:
        return ", ".join(self.part(x, part) for part in self._plan.parts)

    def lane(self, x: d.Operand, lane: str | d.Operand) -> str:
        """One lane of any operand. `lane` is a C expression or a uniform operand."""

        def number() -> str:
            return lane if isinstance(lane, str) else self.operand(lane)

        if self._values.is_varying(x):
            return f"FR_LANE({x.dtype.name}, {number()}, {self.all_parts(x)})"
        if self._values.is_contiguous(x):
            return f"{self.operand(x)} + {number()}"
        return self.operand(x)

    def lane_as_word(self, x: d.Operand, lane: str) -> str:
        """The bits of one lane of any operand, in the low bytes of an FrWord. A bool is 0 or 1."""
        if x.dtype is bool_:
            return f"{self.mask_where(x)} >> {lane} & 1"
        value = self.lane(x, lane)
        return f"fr_float_as_word({value})" if x.dtype is f32 else value

    def reduce(self, op: str, x: d.Operand) -> str:
        """The sum, max or min of `x` over the gang, in the order of a GPU's butterfly."""

        def combine(parts: range) -> str:
            if len(parts) == 1:
                return self.part(x, parts[0])
            return f"fr_pair_{op}_{x.dtype.name}({combine(parts[::2])}, {combine(parts[1::2])})"

        return f"fr_fold_{op}_{x.dtype.name}({combine(self._plan.parts)})"

    # Masks

    def mask_where(self, condition: d.Operand) -> str:
        """The lanes in which a bool is true."""
        if self._values.is_uniform(condition):
            return f"({self.operand(condition)} ? FR_ALL : 0)"
        if isinstance(condition, d.Value) and condition in self._values.with_bits:
            return self._code.ref(names.bits(condition))
        return self._mask_of(lambda part: self.part(condition, part))

    def mask_below(self, a: d.Operand, b: d.Operand) -> str:
        """The lanes in which a < b."""
        return self._mask_of(lambda part: self._compare("lt", a, b, part))

    def _mask_of(self, vbool: Callable[[int], str]) -> str:
        width = self._plan.width
        shifted = (f"fr_bits({vbool(part)}) << {part * width}" for part in self._plan.parts)
        return f"({' | '.join(shifted)})"

    # Statements

    def define(self, result: d.Value, vector: Callable[[int], str]) -> None:
        """Assigns `vector(part)` to each part of a varying value."""
        for part in self._plan.parts:
            self._code.assign(self.part(result, part), vector(part))

    def assign(self, variable: d.Value, value: d.Operand) -> None:
        """Assigns in every lane, active or not."""
        if self._values.is_varying(variable):
            self.define(variable, lambda part: self.part(value, part))
        else:
            self._code.assign(self.operand(variable), self.operand(value))

    def assign_active(self, variable: d.Value, value: d.Operand) -> None:
        """Assigns to a varying variable in the active lanes only."""

        def blended(part: int) -> str:
            active = f"fr_lanes(FR_PART({self._code.ref(names.ACTIVE)}, {part}))"
            new, old = self.part(value, part), self.part(variable, part)
            return f"fr_select_{type_name(variable.dtype)}({active}, {new}, {old})"

        self.define(variable, blended)

    def compute(self, step: d.Compute) -> None:
        """Computes in every lane, active or not: the step has no side effect to mask."""
        result = step.result
        if not self._values.is_varying(result):
            self._code.assign(self.operand(result), self._scalar(step))
            return
        self.define(result, lambda part: self._vector(step, part))
        if result in self._values.with_bits:
            self._code.assign(self._code.ref(names.bits(result)), self._bits(step))

    # Operations

    def _scalar(self, step: d.Compute) -> str:
        if step.op == "simd_shuffle":
            return self.lane(*step.operands)
        if step.op.startswith("simd_"):
            return self.reduce(step.op.removeprefix("simd_"), step.operands[0])
        return self.expression(step)

    def _vector(self, step: d.Compute, part: int) -> str:
        op, dtype, first, last = step.op, step.result.dtype, step.operands[0], step.operands[-1]
        kind = type_name(dtype)
        if op in THREAD_IDS:  # an id varies only in a cooperative kernel
            assert isinstance(last, Const)
            threads = f"FR_COUNT(u64, {names.THREAD}, {part})"
            return f"FR_CONVERT({self._cooperative_id(op, last.bits, threads)}, v{kind})"
        if op in d.COMPARISONS:
            return self._compare(op, first, last, part)
        if op == "simd_shuffle":
            parts = f"(const v{dtype.name}[]){{{self.all_parts(first)}}}"
            return f"fr_permute_{dtype.name}({parts}, {self.part(last, part)})"
        if op in ("shl", "shr") and self._values.is_uniform(last):
            return f"{self.part(first, part)} {INFIX[op]} {self.operand(last)}"

        args = [self.part(x, part) for x in step.operands]
        # The C compiler turns a division by a constant into a multiplication, which is faster.
        divides = op in ("div", "rem") and dtype is not f32 and dtype.itemsize == u32.itemsize
        if divides and not isinstance(last, Const):
            return f"fr_{op}_{kind}({', '.join(args)})"
        if op in INFIX:
            return f" {INFIX[op]} ".join(args)
        match op:
            case "copy":
                return args[0]
            case "neg":
                return f"-{args[0]}"
            case "not":
                return f"~{args[0]}"
            case "select":
                return f"fr_select_{kind}({', '.join(args)})"
            case "convert":
                return f"FR_CONVERT({args[0]}, v{kind})"
            case "bitcast":
                return f"(v{kind}){args[0]}"
            case "half_to_float" if first in self._values.converted_on_load:
                return f"(vf32){args[0]}"
        return f"fr_v{op}({', '.join(args)})"

    def _compare(self, op: str, a: d.Operand, b: d.Operand, part: int) -> str:
        """One vbool of a comparison."""
        if a.dtype.itemsize < 8:
            return f"{self.part(a, part)} {INFIX[op]} {self.part(b, part)}"
        if op not in _WIDE_COMPARISONS:
            op, a, b = _MIRRORED[op], b, a
        return f"{_WIDE_COMPARISONS[op]}_{a.dtype.name}({self.part(a, part)}, {self.part(b, part)})"

    def _bits(self, step: d.Compute) -> str:
        """The mask of a result that is in `Values.with_bits`."""
        op = step.op
        if op not in d.COMPARISONS:
            masks = [self.mask_where(x) for x in step.operands]
            return f"FR_ALL ^ {masks[0]}" if op == "not" else f" {INFIX[op]} ".join(masks)
        a, b = step.operands
        if self._values.is_uniform(a):
            op, a, b = _MIRRORED[op], b, a
        call = f"{a.dtype.name}({self.operand(a)}, {self.operand(b)})"
        return _COMPARISON_BITS[op].format(lt=f"fr_below_{call}", eq=f"fr_equal_{call}")

    # The dialect of `ScalarPrinter`

    def cast(self, dtype: DType, text: str) -> str:
        return f"({type_name(dtype)})({text})"

    def word(self, position: int) -> str:
        return f"fr_block[{position}]"

    def thread_id(self, op: str, axis: int) -> str:
        """Lane 0's id."""
        group = names.GROUP
        if op == "lane_id":
            return "0"
        if op.startswith("group_"):
            return f"{group}.{op.removeprefix('group_')}[{axis}]"
        if self._plan.kernel.cooperative:
            return self._cooperative_id(op, axis, names.THREAD)
        position = self._code.ref(names.X) if axis == 0 else (names.Y, names.Z)[axis - 1]
        if op == "global_id":
            return position
        return f"{position} - (u64){group}.id[{axis}] * {group}.size[{axis}]"

    def _cooperative_id(self, op: str, axis: int, thread: str) -> str:
        """A local or global id, from a flat index in the workgroup: a scalar or a vector."""
        x, y, _ = size = self._plan.kernel.workgroup_size
        local = f"{thread} / {(1, x, x * y)[axis]}u % {size[axis]}u"
        if op == "local_id":
            return local
        return f"{local} + (u64){names.GROUP}.id[{axis}] * {size[axis]}u"
