"""Values across a gang's lanes.

A value that is uniform is one C scalar, and so is one that counts up with the lane: the scalar is
lane 0's. Only a varying value is vectors, one variable for each part of the gang.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ferrule._compile.emit.printer import INFIX, THREAD_IDS, Printer, type_name
from ferrule._dtypes import DType, bool_, f32, u32
from ferrule.ir import _descriptor as d
from ferrule.ir._descriptor import Uniformity
from ferrule.ir._nodes import Const

# Each comparison of a counting value with a uniform one, from `lt` and `eq`; and its mirror image.
_FROM_BELOW = {
    "lt": "{lt}",
    "eq": "{eq}",
    "le": "{lt} | {eq}",
    "ge": "FR_ALL ^ {lt}",
    "ne": "FR_ALL ^ {eq}",
    "gt": "FR_ALL ^ ({lt} | {eq})",
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_WIDE_COMPARISONS = {
    "eq": "fr_eq_{t}({a}, {b})",
    "ne": "~fr_eq_{t}({a}, {b})",
    "lt": "fr_lt_{t}({a}, {b})",
    "ge": "~fr_lt_{t}({a}, {b})",
    "gt": "fr_lt_{t}({b}, {a})",
    "le": "~fr_lt_{t}({b}, {a})",
}


def compare(op: str, dtype: DType, a: str, b: str) -> str:
    """A vbool from two vectors."""
    if dtype.itemsize == 8:
        return _WIDE_COMPARISONS[op].format(t=dtype.name, a=a, b=b)
    return f"{a} {INFIX[op]} {b}"


class LanePrinter(Printer):
    def __init__(self, kernel: d.KernelDescriptor, width: int, gang: int) -> None:
        super().__init__(kernel)
        self.width, self.gang, self.parts = width, gang, range(gang // width)
        self.variables: dict[str, str] = {}  # to their types; gotos need all declared at the top
        self._with_bits: set[d.Value] = set()

    def cast(self, dtype: DType, text: str) -> str:
        return f"({type_name(dtype)})({text})"

    def word(self, position: int) -> str:
        return f"fr_block[{position}]"

    def varies(self, x: d.Operand) -> bool:
        return self.kernel.uniformity(x) is Uniformity.VARYING

    def is_uniform(self, x: d.Operand) -> bool:
        return self.kernel.uniformity(x).is_uniform

    def counts(self, x: d.Operand) -> bool:
        return not (self.varies(x) or self.is_uniform(x))

    def let(self, name: str, kind: str, text: str) -> None:
        self.variables[name] = kind
        self.line(f"{name} = {text};")

    def define(self, value: d.Value, text: str | Callable[[int], str]) -> None:
        """Takes a scalar's expression, or a function that gives each part's."""
        name, kind = self.operand(value), type_name(value.dtype)
        if isinstance(text, str):
            self.let(name, kind, text)
        else:
            for part in self.parts:
                self.let(f"{name}_{part}", f"v{kind}", text(part))

    def names(self, value: d.Value) -> Iterator[str]:
        """The C variables that hold a value."""
        name = self.operand(value)
        yield from (f"{name}_{part}" for part in self.parts) if self.varies(value) else (name,)
        if value in self._with_bits:
            yield f"{name}_bits"

    def part(self, x: d.Operand, part: int) -> str:
        name, kind = self.operand(x), type_name(x.dtype)
        if self.varies(x):
            return f"{name}_{part}"
        if self.counts(x):
            return f"FR_COUNT({kind}, {name}, {part})"
        return f"fr_splat_{kind}({name})"

    def all_parts(self, x: d.Operand) -> str:
        return ", ".join(self.part(x, part) for part in self.parts)

    def lane(self, x: d.Operand, lane: str) -> str:
        if self.varies(x):
            return f"FR_LANE({x.dtype.name}, {lane}, {self.all_parts(x)})"
        return f"{self.operand(x)} + {lane}" if self.counts(x) else self.operand(x)

    def bits_of(self, condition: Callable[[int], str]) -> str:
        shifted = (f"fr_bits({condition(part)}) << {part * self.width}" for part in self.parts)
        return f"({' | '.join(shifted)})"

    def bits(self, condition: d.Operand) -> str:
        """The set of lanes in which a bool is true."""
        if self.is_uniform(condition):
            return f"({self.operand(condition)} ? FR_ALL : 0)"
        if condition in self._with_bits:
            return f"{self.operand(condition)}_bits"
        return self.bits_of(lambda part: self.part(condition, part))

    def fold(self, op: str, x: d.Operand) -> str:
        """The sum, max or min over the gang."""
        kind, terms = x.dtype.name, [self.part(x, part) for part in self.parts]
        while half := len(terms) // 2:
            terms = [f"fr_pair_{op}_{kind}({terms[j]}, {terms[j + half]})" for j in range(half)]
        return f"fr_fold_{op}_{kind}({terms[0]})"

    def assign(self, variable: d.Value, value: d.Operand, active: str | None = None) -> None:
        """Lanes outside `active` keep what they had."""
        if not self.varies(variable):
            self.define(variable, self.operand(value))
        elif active is None:
            self.define(variable, lambda part: self.part(value, part))
        else:
            self.define(
                variable,
                lambda part: (
                    f"fr_select_{type_name(variable.dtype)}(fr_lanes(FR_PART({active}, {part})), "
                    f"{self.part(value, part)}, {self.part(variable, part)})"
                ),
            )

    def compute(self, step: d.Compute) -> None:
        result, op, operands = step.result, step.op, step.operands
        if op == "simd_shuffle":
            self._shuffle(result, *operands)
        elif op.startswith("simd_"):
            self.define(result, self.fold(op.removeprefix("simd_"), operands[0]))
        elif not self.varies(result):
            self.define(result, self.expression(step))
        else:
            self.define(result, lambda part: self._vector(step, part))
            if result.dtype is bool_ and (bits := self._scalar_bits(op, operands)):
                self._with_bits.add(result)
                self.let(f"{self.operand(result)}_bits", "u32", bits)

    def _scalar_bits(self, op: str, operands: tuple[d.Operand, ...]) -> str | None:
        """A test such as `i < n` needs no vector to steer a branch. The unused form is dropped."""
        if op in _MIRRORED:
            a, b = operands
            if self.is_uniform(a):
                op, a, b = _MIRRORED[op], b, a
            if not (self.counts(a) and self.is_uniform(b)):
                return None
            call = f"{a.dtype.name}({self.operand(a)}, {self.operand(b)})"
            return _FROM_BELOW[op].format(lt=f"fr_below_{call}", eq=f"fr_equal_{call}")
        if op not in ("not", "and", "or", "xor") or self._with_bits.isdisjoint(operands):
            return None
        sets = [self.bits(x) for x in operands]
        return f"FR_ALL ^ {sets[0]}" if op == "not" else f" {INFIX[op]} ".join(sets)

    def _shuffle(self, result: d.Value, value: d.Operand, lane: d.Operand) -> None:
        if self.varies(result):
            kind = result.dtype.name
            parts = f"(const v{kind}[]){{{self.all_parts(value)}}}"
            self.define(result, lambda part: f"fr_permute_{kind}({parts}, {self.part(lane, part)})")
        else:
            self.define(result, self.lane(value, self.operand(lane)))

    def _vector(self, step: d.Compute, part: int) -> str:
        op, dtype, last = step.op, step.result.dtype, step.operands[-1]
        kind, args = type_name(dtype), [self.part(x, part) for x in step.operands]
        if op in THREAD_IDS:
            assert isinstance(last, Const)
            return f"FR_CONVERT({self.vector_thread_id(op, last.bits, part)}, v{kind})"
        if op in _MIRRORED:
            return compare(op, last.dtype, *args)
        divides = op in ("div", "rem") and dtype is not f32 and dtype.itemsize == u32.itemsize
        if divides and not isinstance(last, Const):  # a constant becomes a multiplication
            return f"fr_{op}_{kind}({', '.join(args)})"
        if op in ("shl", "shr") and self.is_uniform(last):
            args[1] = self.operand(last)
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
        return f"fr_v{op}({', '.join(args)})"

    # Ids. `entry` defines `group`, and either `thread`, lane 0's number in a cooperative workgroup,
    # or else `x`, `y` and `z`, its place in the grid.

    def thread_id(self, op: str, axis: int) -> str:
        if op == "lane_id":
            return "0"
        if op.startswith("group_"):
            return f"group.{op.removeprefix('group_')}[{axis}]"
        if self.kernel.cooperative:
            return self._cooperative_id(op, axis, "thread")
        place = "xyz"[axis]
        return (
            place if op == "global_id" else f"{place} - (u64)group.id[{axis}] * group.size[{axis}]"
        )

    def vector_thread_id(self, op: str, axis: int, part: int) -> str:
        return self._cooperative_id(op, axis, f"FR_COUNT(u64, thread, {part})")

    def _cooperative_id(self, op: str, axis: int, thread: str) -> str:
        x, y, _ = size = self.kernel.workgroup_size
        local = f"{thread} / {(1, x, x * y)[axis]}u % {size[axis]}u"
        return local if op == "local_id" else f"{local} + (u64)group.id[{axis}] * {size[axis]}u"
