"""Numbers that Python and csrc/core both define: enums, limits and the argument block's layout.

Each test compiles a program with the core's headers, and compares what it prints with Python's.
"""

import re
import subprocess
from pathlib import Path
from typing import Literal

import pytest

import ferrule as fr
from ferrule import _dtypes, errors
from ferrule._compile.emit.debug import tables
from ferrule._compile.sources import KERNELS
from ferrule._lang.dispatchable import Origin
from ferrule.ir import _descriptor as d
from ferrule.ir import _layout

CSRC = Path(__file__).parents[2] / "csrc"
HEADERS = [
    *("core/base/dtype.h", "core/base/error.h", "core/seam/pipeline.h"),
    *("core/seam/debug_info.h", "cpu/debug/abi.h"),
]


@pytest.fixture
def in_cpp(tmp_path):
    def evaluate(expressions, setup=""):
        """The integer value of each C++ expression, by expression."""
        program = [
            *(f'#include "{header}"' for header in HEADERS),
            "#include <cstdio>",
            "using namespace ferrule;",
            "int main() {",
            setup,
            *(f'std::printf("%d\\n", int({expression}));' for expression in expressions),
            "}",
        ]
        (tmp_path / "print.cpp").write_text("\n".join(program))
        subprocess.run(["c++", "-std=c++20", f"-I{CSRC}", "print.cpp"], cwd=tmp_path, check=True)
        printed = subprocess.check_output([tmp_path / "a.out"], text=True).split()
        return dict(zip(expressions, map(int, printed), strict=True))

    return evaluate


def enumerators(enum):
    """Every enumerator of `Origin` or `Site::Kind`, say, as the headers declare it."""
    text = re.sub(r"//.*", "", "".join((CSRC / header).read_text("utf-8") for header in HEADERS))
    outer, _, name = enum.rpartition("::")
    start = text.index(f"struct {outer} {{") if outer else 0
    body = re.search(rf"enum class {name} : \w+ {{(.*?)}}", text[start:], re.DOTALL)[1]
    return [f"{enum}::{member}" for member in re.findall(r"\b[A-Z]\w*", body)]


def camel_case(name):
    return name.title().replace("_", "")


def test_enums_have_the_same_members_and_numbers(in_cpp):
    python = {
        **{f"DType::{dtype.name.rstrip('_').upper()}": dtype._tag for dtype in _dtypes.ALL},
        **{f"Errc::{e.__name__.removesuffix('Error')}": n for n, e in enumerate(errors._BY_CODE)},
        **{f"Packing::{camel_case(p.name.split('_')[0])}": p for p in _dtypes.Packing},
        **{f"Origin::{camel_case(origin.name)}": origin for origin in Origin},
        **{f"Site::Kind::{camel_case(kind.name)}": kind for kind in d.SiteKind},
        **{f"DebugSite::Kind::{camel_case(kind.name)}": kind for kind in tables.Kind},
        **{f"DebugArray::Space::{camel_case(space.name)}": space for space in tables.Space},
    }
    python["DType::Bool"] = python.pop("DType::BOOL")
    enums = "DType", "Errc", "Packing", "Origin", "Site::Kind"
    enums += "DebugSite::Kind", "DebugArray::Space"
    assert in_cpp([member for enum in enums for member in enumerators(enum)]) == python


def test_sizes_and_limits_agree(in_cpp):
    python = {
        **{f"info(DType({dtype._tag})).size": dtype.itemsize for dtype in _dtypes.ALL},
        "kLaunchWords": d.LAUNCH_WORDS,
        "kBlockSlot": _layout.MAX_PARAMETERS,
        "kMaxSlots": _layout.MAX_DYNAMIC_SHARED,
        "kMaxRank": _layout.MAX_RANK,
    }
    assert in_cpp(list(python)) == python


def test_the_core_writes_each_argument_where_a_generated_kernel_reads_it(in_cpp):
    @fr.kernel
    def kernel(
        a: fr.i64,
        flat: fr.In[fr.f32],
        matrix: fr.In[fr.f32, Literal[2]],
        b: fr.f32,
        cube: fr.In[fr.f32, Literal[3]],
        out: fr.Out[fr.f32],
    ):
        first, second = fr.shared(fr.f32), fr.shared(fr.f32)
        first[0] = flat[a] + matrix[0, 0]
        second[0] = cube[0, 0, 0] + b
        out[0] = first[0] + second[0]

    lowered = fr.ir.lower_for_emit(kernel.program)
    setup = ["Signature signature;", "signature.dynamic_shared = 2;"]
    for parameter in lowered.parameters:
        kind = "Parameter::Kind::Scalar" if parameter.access is None else "Parameter::Kind::In"
        fields = f'.name = "", .kind = {kind}, .rank = {parameter.rank}'
        setup.append(f"signature.parameters.push_back({{{fields}}});")
    setup.append("signature.lay_out();")

    arrays = [array for array in lowered.arrays if array.space is d.Space.GLOBAL]
    first, second = (array for array in lowered.arrays if array.is_dynamic)
    assert len(arrays) == 4
    python = {
        **{f"signature.parameters[{array.id}].word": array.word for array in arrays},
        "signature.shared_word": first.word,
        "signature.shared_word + 1": second.word,
        "signature.words": lowered.words,
    }
    assert in_cpp(list(python), "\n".join(setup)) == python


def test_a_debug_kernel_and_its_checker_lay_out_their_structs_alike(in_cpp, tmp_path):
    structs = {
        ("FrChecker", "CheckerAbi"): "access use fail block report group taints",
        ("FrThread", "KernelThread"): "checker saved local_id number paused_at trips faulted "
        "source_lane operand operand_taint",
    }
    assertions = []
    for (in_kernel, in_checker), fields in structs.items():
        forms = ["sizeof({})", *(f"__builtin_offsetof({{}}, {field})" for field in fields.split())]
        numbers = in_cpp([form.format(f"cpu::debug::{in_checker}") for form in forms]).values()
        for form, number in zip(forms, numbers, strict=True):
            assertions.append(f'_Static_assert({form.format(in_kernel)} == {number}, "");')
    includes = (f'#include "{KERNELS}/cpu/{name}.h"' for name in ("abi", "prelude", "debug"))
    (tmp_path / "layout.c").write_text("\n".join([*includes, *assertions]))
    command = ["cc", "-fsyntax-only", "-w", "-DFR_V=4", "-DFR_GANG=32", "layout.c"]
    subprocess.run(command, cwd=tmp_path, check=True)
