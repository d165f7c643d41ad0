"""Runs cases on every instruction set and C compiler, emulated ones included."""

import math
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ferrule import UnavailableError
from ferrule._compile.compiler import Compiler
from ferrule._compile.sources import KERNELS
from ferrule._compile.toolchain.cpu import ISAS, usable_isas
from ferrule._runtime.printing import Printout
from ferrule.ir import lower_for_emit
from programs.case import Outcome

_ARM = "aarch64-linux-gnu"


class Missing(Exception):
    """This machine cannot build or run for the target."""


def compiler_or_skip(backend, target, driver_version=0):
    compiler = Compiler(backend, target, driver_version)
    try:
        compiler.check()
    except UnavailableError as error:
        pytest.skip(str(error))
    return compiler


class Target:
    def __init__(self, isa, family, folder, march=None):
        """`family` is "gcc" or "clang". `march` adds extensions, which the host may lack."""
        flag = f"-march={march}" if march else ISAS[isa].flag
        self.isa, self._folder, self._emulator = isa, folder, []
        command = [next(filter(shutil.which, [family, f"{family}-19"]), family)]
        if isa == "neon" and platform.machine() == "x86_64":
            command = [f"{_ARM}-gcc"] if family == "gcc" else [*command, f"--target={_ARM}"]
            self._emulator = ["qemu-aarch64", "-L", f"/usr/{_ARM}"]
        elif ("sse2" if march else isa) not in usable_isas():  # any x86 can compile an extension
            raise Missing(f"this processor has no {isa}")
        for tool in command[:1] + ["qemu-aarch64", f"{_ARM}-gcc"] * bool(self._emulator):
            if not shutil.which(tool):
                raise Missing(f"{tool} is not installed")
        self._runner = folder / "runner"
        source = Path(__file__).with_name("runner.c")
        subprocess.run([*command, f"-I{KERNELS}", source, "-o", self._runner, "-ldl"], check=True)
        with (
            mock.patch.dict(os.environ, CC=" ".join(command)),
            mock.patch.dict(ISAS, {isa: ISAS[isa]._replace(flag=flag)}),
        ):
            self.compiler = Compiler("cpu", isa)
            self.compiler.check()

    def _library(self, kernel):
        library = self._folder / "kernel.so"
        library.write_bytes(self.compiler.build(kernel).image)
        return library

    def disassemble(self, program):
        objdump = f"{_ARM}-objdump" if self._emulator else "objdump"
        return subprocess.check_output([objdump, "-d", self._library(program)], text=True)

    def run(self, case):
        library = self._library(case.program)
        done = subprocess.run(
            [*self._emulator, self._runner, library],
            input=_request(case),
            capture_output=True,
            timeout=60,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        args, at = [], struct.calcsize("IIQQ")
        for arg in case.args:
            if isinstance(arg, np.ndarray):
                args.append(np.frombuffer(done.stdout, arg.dtype, arg.size, at).reshape(arg.shape))
                at += arg.nbytes
            else:
                args.append(arg)
        return Outcome(args, any(done.stdout[:4]), _printed(case.program, done.stdout[at:]))


def _printed(program, records):
    """The text of a print log. The runner's pipeline is 0, so a header is a format's number."""
    if not records:
        return ""
    formats = {
        number: (format.text.encode(), bytes(dtype._tag for dtype in format.dtypes))
        for number, format in enumerate(lower_for_emit(program).formats)
    }
    return Printout(records, formats, dropped=0, capacity=0, overwritten=False).text()


def argument_block(case):
    """The argument block (csrc/core/base/abi.h), and where each array's address goes in it."""
    words = list(
        struct.unpack("8Q", struct.pack("4Q8I", 0, *case.grid, *case.groups, *case.group, 0, 0))
    )
    places = []
    for arg in case.args:
        if isinstance(arg, np.ndarray):
            places.append((len(words), arg))
            words += [0, arg.size, *(arg.shape if arg.ndim > 1 else ())]
        else:
            words.append(
                int(arg) % 2**64
                if arg.dtype.kind == "i"
                else int.from_bytes(arg.tobytes(), "little")
            )
    return [*words, *case.threadgroup_memory], places


def _request(case):
    words, places = argument_block(case)
    numbers = np.array([math.prod(case.groups), len(words), len(places), *words], np.uint64)
    return numbers.tobytes() + b"".join(
        struct.pack("2Q", word, a.nbytes) + a.tobytes() for word, a in places
    )
