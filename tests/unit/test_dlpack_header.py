"""Our DLPack structs and codes, in C++ and Python, against the dlpack.h in torch's wheel."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

import ferrule as fr
from ferrule import _dtypes
from ferrule._runtime import dlpack, host

CSRC = Path(__file__).parents[2] / "csrc"
OURS = re.sub(r" *//.*", "", (CSRC / "bindings/dlpack_abi.h").read_text())
# The fields of each struct. A declaration ends in `name;` or in `(*name)(arguments);`.
STRUCTS = {
    struct: re.findall(r"(\w+)(?:\)\(.*\))?;", body)
    for struct, body in re.findall(r"struct (\w+) {(.*?)};", OURS, re.DOTALL)
}
CONSTANTS = {
    "kMajorVersion": "DLPACK_MAJOR_VERSION",
    "kDLCPU": "kDLCPU",
    "kDLCUDA": "kDLCUDA",
    "kDLMetal": "kDLMetal",
    **{code: code for code in ("kDLInt", "kDLUInt", "kDLFloat", "kDLBfloat", "kDLBool")},
    "kReadOnly": "DLPACK_FLAG_BITMASK_READ_ONLY",
    "kIsCopied": "DLPACK_FLAG_BITMASK_IS_COPIED",
}
TYPE_CODES = {
    "kDLFloat": [fr.f32, fr.f16],
    "kDLBfloat": [fr.bf16],
    "kDLInt": [fr.i8, fr.i16, fr.i32, fr.i64],
    "kDLUInt": [fr.u8, fr.u16, fr.u32, fr.u64],
    "kDLBool": [fr.bool_],
}

OPENING = """
#include <ATen/dlpack.h>
#include <cstdio>
#include "bindings/dlpack_abi.h"
namespace ours = ferrule::dlpack;
#define EXPECT(...) if (!(__VA_ARGS__)) std::puts(#__VA_ARGS__);
"""


@pytest.fixture
def false_among(tmp_path):
    torch = importlib.util.find_spec("torch")  # importing it would take seconds
    if torch is None:
        pytest.skip("torch, whose wheel has dlpack.h, is not installed")
    include = Path(torch.origin).parent / "include"

    def run(comparisons):
        lines = [OPENING, "int main() {", *(f"EXPECT({each})" for each in comparisons), "}"]
        (tmp_path / "compare.cpp").write_text("\n".join(lines))
        command = ["c++", "-std=c++20", f"-I{CSRC}", f"-I{include}", "compare.cpp"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()

    return run


def native_comparisons():
    for struct, fields in STRUCTS.items():
        yield f"sizeof(ours::{struct}) == sizeof({struct})"
        yield f"alignof(ours::{struct}) == alignof({struct})"
        for field in fields:
            yield f"offsetof(ours::{struct}, {field}) == offsetof({struct}, {field})"
            yield f"sizeof(ours::{struct}::{field}) == sizeof({struct}::{field})"
    for ours, theirs in CONSTANTS.items():
        yield f"ours::{ours} == {theirs}"


def python_comparisons():
    yield f"{host.HOST[0]} == kDLCPU"
    yield f"{dlpack._CUDA} == kDLCUDA"
    yield f"{dlpack._CUDA_HOST} == kDLCUDAHost"
    yield f"{dlpack._CUDA_MANAGED} == kDLCUDAManaged"
    devices = {
        "cpu": ["kDLCPU", "kDLCUDAHost"],
        "cuda": ["kDLCUDA", "kDLCUDAManaged"],
        "metal": ["kDLMetal"],
    }
    for code, name in dlpack._DEVICE_NAMES.items():
        yield " || ".join(f"{code} == {theirs}" for theirs in devices[name])
    for theirs, dtypes in TYPE_CODES.items():
        for dtype in dtypes:
            yield f"{dlpack._type_of(dtype)[0]} == {theirs}"


def test_layouts_and_constants(false_among):
    assert false_among(native_comparisons()) == []


def test_the_device_and_type_codes_in_python(false_among):
    assert false_among(python_comparisons()) == []


def test_nothing_is_left_unchecked():
    assert sum(map(len, STRUCTS.values())) == len(re.findall(r"^  .*;$", OURS, re.MULTILINE)) > 0
    assert set(re.findall(r"\bk[A-Z]\w+", OURS)) == CONSTANTS.keys()
    assert {dtype for dtypes in TYPE_CODES.values() for dtype in dtypes} == set(_dtypes.ALL)
