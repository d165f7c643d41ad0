"""The text of a wgmma instruction, which names each of its registers."""

from __future__ import annotations

from typing import NamedTuple

from ferrule._dtypes import DType, i8


class Instruction(NamedTuple):
    """One step of a product of 64 rows."""

    element: DType
    columns: int
    a_in_registers: bool
    a_k_major: bool
    b_k_major: bool

    @property
    def name(self) -> str:
        a = "r" if self.a_in_registers else "mk"[self.a_k_major]
        return f"FrWgmma_{self.element.name}_{self.columns}_{a}{'nk'[self.b_k_major]}"

    def definition(self) -> str:
        """A struct for `fr_wgmma` in kernels/cuda/products.h."""
        is_integer, count = self.element is i8, self.columns // 2
        types = (
            "k32.s32.s8.s8" if is_integer else f"k16.f32.{self.element.name}.{self.element.name}"
        )
        sum_type, kind = ("i32", "r") if is_integer else ("f32", "f")
        # The instruction takes each pair of columns in the upper row, and then in the lower.
        sums = (f"{'ul'[n // 2 % 2]}[{n // 4 * 2 + n % 2}]" for n in range(count))
        inputs = [f'"r"(a.r[{n}])' for n in range(4)] if self.a_in_registers else ['"l"(a)']
        a, b = _registers(count, len(inputs)), count + len(inputs)
        operands = [f"{{{_registers(0, count)}}}", f"{{{a}}}" if self.a_in_registers else a]
        operands += [f"%{b}", "adds"]
        if not is_integer:  # neither operand is negated, and a staged one may be transposed
            majors = [self.b_k_major] if self.a_in_registers else [self.a_k_major, self.b_k_major]
            operands += ["1", "1", *(str(int(not k_major)) for k_major in majors)]
        outputs = ", ".join(f'"+{kind}"({x})' for x in sums)
        left = "FrBlock16" if self.a_in_registers else "u64"
        return (
            f"struct {self.name} {{\n"
            f"  FR_INLINE void run({sum_type}* u, {sum_type}* l, {left} a, u64 b, int adds) {{\n"
            f'    asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{b + 1}, 0; "\n'
            f'      "wgmma.mma_async.sync.aligned.m64n{self.columns}{types} "\n'
            f'      "{", ".join(operands)}; }}"\n'
            f"      : {outputs}\n"
            f'      : {", ".join(inputs)}, "l"(b), "r"(adds));\n'
            "  }\n};\n"
        )


def _registers(first: int, count: int) -> str:
    return ", ".join(f"%{n}" for n in range(first, first + count))
