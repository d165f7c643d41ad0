"""The `fr_main` of a native kernel, whose C the user wrote."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule._compile.sources import kernel_source
from ferrule._dtypes import f32
from ferrule.ir import _descriptor as d


def emit_native(
    entry: str, source: str, parameters: Sequence[d.Parameter], dynamic_shared: int
) -> str:
    """The user's `source`, with its own line numbers, and an `fr_main` that calls `entry`."""
    values, word = [], d.LAUNCH_WORDS
    for parameter in parameters:
        text = f"fr_block[{word}]"
        word += parameter.words
        if parameter.access is not None:
            values.append(f"(void*){text}")
        elif parameter.dtype is f32:
            values.append(f"fr_word_as_float({text})")
        else:
            sign = "" if parameter.dtype._kind == "i" else "U"
            values.append(f"(__{sign}INT{8 * parameter.dtype.itemsize}_TYPE__){text}")
    values += [f"FR_DYNAMIC_SHARED(fr_block[{word + k}])" for k in range(dynamic_shared)]
    locals_ = "".join(f"  __auto_type fr_{n} = {value};\n" for n, value in enumerate(values))
    arguments = "".join(f"fr_{n}, " for n in range(len(values)))
    return (
        f'{kernel_source("cpu/abi.h")}#line 1 "{entry}.c"\n{source}\n'
        f'#line 1 "the call that ferrule makes"\n'
        f"FR_ENTRY {{\n{locals_}"
        f"  FrGroup fr_group = fr_group_at(fr_block, fr_first);\n"
        f"  for (; fr_first < fr_end; ++fr_first, fr_advance(&fr_group, 1))\n"
        f"    {entry}({arguments}(const FrGroup*)&fr_group);\n}}\n"
    )
