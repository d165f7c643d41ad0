"""Assertions, prints and the author's names, in each emitter and in the host's formatting."""

import dataclasses
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ferrule as fr
from ferrule import ir
from ferrule._compile.compiler import Compiler
from ferrule._compile.emit import cuda
from ferrule._compile.emit.cpu import pieces
from ferrule._compile.sources import kernel_source
from ferrule._runtime.printing import Printout
from ferrule.ir import _formats
from programs import Case, interpret
from programs.running import run
from programs.targets import compiler_or_skip

DIALECTS = [Compiler("cpu", "avx2"), Compiler("cuda", "sm_90a"), Compiler("metal", "")]


@fr.kernel(workgroup_size=(8, 5))
def chatty(x: fr.In[fr.f32], limit: fr.i32, halves: fr.In[fr.f16]):
    i = fr.global_id(0) + 16 * fr.global_id(1)
    print("uniform", limit, limit > 0)
    for j in range(i % 3):
        total = x[i] * 0.5 + j
        if i % 5 != 1:
            print(i, j, f"{total:.2f}", fr.i64(i) << 33, fr.i8(-i), total > 9, i < 20, halves[i])
        assert i != limit, "unlucky"
    print()


@fr.kernel(workgroup_size=(8, 5))
def chatty_together(x: fr.In[fr.f32], limit: fr.i32, halves: fr.In[fr.f16]):
    i = fr.global_id(0) + 16 * fr.global_id(1)
    mine = x[i] * 3 + halves[i]
    fr.barrier()
    for j in range(i % 3):
        print(i, f"{mine + j:.1f}")
        assert i != limit, "unlucky"


def case_of(kernel, limit):
    x = np.arange(160, dtype=np.float32)
    return Case(kernel.program, [x, np.int32(limit), x.astype(np.float16)], (16, 10, 1), (8, 5, 1))


@pytest.mark.slow
def test_every_instruction_set_prints_what_the_interpreter_does(target):
    case = case_of(chatty, 121)
    got, expected = target.run(case), interpret(case)
    assert got.faulted and sorted(got.printed.split("\n")) == sorted(expected.printed.split("\n"))


@pytest.mark.parametrize("kernel", [chatty, chatty_together])
def test_a_kernel_that_is_cut_into_pieces(kernel, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))  # the key does not see the patch below
    monkeypatch.setattr(pieces, "MAX_WHOLE", 0)
    monkeypatch.setattr(pieces, "MAX_PIECE", 400)
    case = case_of(kernel, 9 + 16 * 7)
    with fr.Device("cpu", debug=False) as dev:
        assert "frame->origin_x" in dev.pipeline(kernel).source
        with pytest.raises(fr.KernelError, match=r"thread \(9, 7\): unlucky"):
            run(dev, kernel, *case.args, groups=(2, 2))
    printed = capsys.readouterr().out
    assert sorted(printed.split("\n")) == sorted(interpret(case).printed.split("\n"))


@pytest.mark.parametrize(("architecture", "is_cut"), [("sm_75", False), ("sm_90a", True)])
def test_nvrtc_compiles_them(architecture, is_cut, monkeypatch, tmp_path):
    if is_cut:
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(cuda, "MAX_WHOLE", 0)
        monkeypatch.setattr(cuda, "MAX_PIECE", 30)
    compiler = compiler_or_skip("cuda", architecture)
    for kernel in chatty, chatty_together:
        assert ("noinline" in compiler.source(kernel.program)) == is_cut
        assert compiler.build(kernel.program).image.startswith(b"\x7fELF")


def test_on_cuda_a_print_follows_the_wait_for_earlier_kernels():
    """Before that wait, the log may still be the previous submission's."""
    body = Compiler("cuda", "sm_90a").source(chatty.program).partition("__global__")[2]
    straight = body[body.index("return;") :]
    assert straight.index("fr_await_predecessors();") < straight.index("fr_print(")


def test_only_a_kernel_with_an_assertion_reports_its_thread():
    marks = "fr_assertion_failed|origin_x|fr_report<true>|fr_report_thread"
    unchecked = dataclasses.replace(chatty.program, checked=False)
    bounds_only = dataclasses.replace(
        chatty.program, entry=[ir.Let("first", ir.Load("x", (ir.Const.of(0, fr.i32),)))]
    )
    for compiler in DIALECTS:
        for program in chatty.program, unchecked, bounds_only:
            entry = re.split(r"FR_ENTRY {|void (?:__launch\S+ )?fr_main", compiler.source(program))
            assert bool(re.search(marks, entry[-1])) == (program is chatty.program)


def test_each_backend_has_the_core_s_limits():
    csrc = Path(__file__).parents[2] / "csrc"
    sizes = [
        "FR_PRINT_CAPACITY == PrintLog::kCapacity",
        f"PrintLog::kMaxValues == {_formats.MAX_VALUES}",
        "sizeof(FrFault) == sizeof(Fault)",
        "offsetof(FrReport, prints) == offsetof(cpu::KernelReport, prints)",
        "offsetof(FrPrintLog, words) == offsetof(PrintLog, words)",
    ]
    types = kernel_source("cpu/abi.h").partition("#define FR_INLINE")[0]
    program = ['#include "cpu/report.h"', types, "using namespace ferrule;"]
    source = "\n".join([*program, *(f"static_assert({size});" for size in sizes)])
    command = ["c++", "-std=c++20", f"-I{csrc}", "-fsyntax-only", "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)

    limits = re.search(r"kCapacity = .*;", (csrc / "core/base/abi.h").read_text())[0]
    assert limits in kernel_source("cuda/abi.h")
    capacity = re.search(r"#define FR_PRINT_CAPACITY .*", types)[0]
    assert capacity in kernel_source("metal/abi.h")


def formatted(words, dtype, specification=""):
    records = np.stack([np.zeros_like(words), words], 1).astype(np.uint64).tobytes()
    formats = {0: (f"{{:{specification}}}\n".encode(), bytes([dtype._tag]))}
    return Printout(records, formats, 0, 0, False).text().split()


def test_a_bf16_prints_as_a_whole_number_or_as_the_shortest_text_that_round_trips():
    bits = np.unique([*range(0, 1 << 16, 37), *range(0, 1 << 16, 128), *range(127, 1 << 16, 128)])
    values = (bits.astype(np.uint32) << 16).view(np.float32)
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    for value, text in zip(values.tolist(), formatted(bits, fr.bf16), strict=True):
        if not np.isfinite(value) or (value.is_integer() and abs(value) < 1e16):
            assert text == str(value)
            continue
        assert float(bfloat16(float(text))) == value
        digits = len(re.sub(r"e.*|\D", "", text).strip("0"))
        if digits > 1:  # neither neighbour with a digit fewer would do
            nearest, exponent = f"{value:.{digits - 2}e}".replace(".", "").split("e")
            for step in -1, 0, 1:
                shorter = float(f"{int(nearest) + step}e{int(exponent) - digits + 2}")
                with np.errstate(over="ignore"):
                    assert float(bfloat16(shorter)) != value, text


def test_the_notice_of_dropped_prints_has_a_line_of_its_own():
    text = Printout(bytes(8), {0: (b"open", b"")}, 2**40, 1024, False).text()
    assert re.fullmatch(rf"open\nferrule: dropped {2**40} more prints, .* 1024 bytes .*\n", text)


NAMES = {
    "total": "_total",
    "__a__b__": "_a_b",
    "数据": "",
    "_": "",
    '"*/\\\n\0%n;': "_n",
    "0": "_0",
    "bits": "_bits",
    "elements": "_elements",
    "x" * 23 + "_" + "y" * 1000: "_" + "x" * 23,
}


@pytest.mark.parametrize(("name", "suffix"), NAMES.items(), ids=range(len(NAMES)))
def test_a_name_shows_only_as_a_safe_suffix(name, suffix):
    def program(name):
        array = ir.BufferDecl(name, 0, ir.Access.READ_WRITE, ir.MemoryKind.GLOBAL, fr.i32)
        at = (ir.Id(ir.IdKind.GLOBAL_ID, 0),)
        load = ir.Let("loaded", ir.Load(name, at), known_as=name)
        return ir.Program([array], (32, 1, 1), [load, ir.Store(name, at, ir.Var("loaded"))])

    for compiler in DIALECTS:
        plain = compiler.source(program("plain"))
        assert re.search(r"\ba0_plain\b", plain) and re.search(r"\bv\d+_plain", plain)
        assert compiler.source(program(name)) == plain.replace("_plain", suffix)
