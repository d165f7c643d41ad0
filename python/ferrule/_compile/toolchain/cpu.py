"""The system's C compiler, which builds each kernel as a shared library."""

from __future__ import annotations

import itertools
import os
import shlex
import shutil
import sys
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ferrule._compile.toolchain import Toolchain
from ferrule._dtypes import DType, bf16, f16, i8
from ferrule._lang.native_kernel import NativeKernel
from ferrule.errors import UnavailableError
from ferrule.ir._descriptor import ENTRY, KernelDescriptor

if TYPE_CHECKING:
    from ferrule._compile.emit.debug.plan import Plan


class _Isa(NamedTuple):
    width: int  # 32-bit lanes in a vector
    registers: int  # vector registers
    flag: str
    needs: tuple[str, ...] = ()  # processor features, as /proc/cpuinfo spells them


# Best first. Kernels are tuned for the host (-march=native), unless `FERRULE_CPU_ISA` or the
# target names one of these instruction sets.
ISAS = {
    "avx512": _Isa(16, 32, "-march=x86-64-v4", ("avx512bw", "avx512dq", "avx512vl")),
    "avx2": _Isa(8, 16, "-march=x86-64-v3", ("avx2", "fma", "f16c")),
    "sse2": _Isa(4, 16, "-march=x86-64", ("sse2",)),
    "neon": _Isa(4, 32, "-march=armv8-a", ("asimd",)),
}
_FLAGS = (
    *("-x", "c", "-std=gnu11", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-stack-protector"),
    *("-Wno-psabi", "-Werror=implicit-function-declaration", "-Werror=int-conversion"),
)
_AMX_TYPES = {"amx_bf16": bf16, "amx_int8": i8, "amx_fp16": f16}  # by processor feature
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU part", "Features")
# Environment variables that change which headers, libraries or tools a compiler uses.
_COMPILER_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
    *("CCC_OVERRIDE_OPTIONS", "SDKROOT", "DEVELOPER_DIR", "MACOSX_DEPLOYMENT_TARGET"),
)
_GET_A_COMPILER = (
    "install one (apt install gcc, dnf install gcc or xcode-select --install), or point CC at one"
)
# macOS checks each new file of code at its first load, so there every process loads the same file.
_SYSTEM_SCANS_NEW_CODE = sys.platform == "darwin"


def _output(*command: str) -> str:
    import subprocess

    return os.fsdecode(subprocess.run(command, input=b"", capture_output=True, check=False).stdout)


def _reported_version(command: list[str]) -> str:
    """Raises `UnavailableError` if the launcher fails, as macOS's does without developer tools."""
    import subprocess

    done = subprocess.run([*command, "--version"], input=b"", capture_output=True, check=False)
    if done.returncode > 0:  # a signal says nothing of what is installed
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise UnavailableError(
            f"the CPU backend needs a C compiler, and `{shlex.join(command)} --version` failed "
            f"with status {done.returncode} ({said or 'no message'}); {_GET_A_COMPILER}"
        )
    return os.fsdecode(done.stdout)


def _find_compiler(chosen: str) -> list[str]:
    """`chosen` is CC: a path, which may have spaces, or else a command as the shell spells one."""
    choices = [[chosen]] if chosen else [["cc"], ["gcc"], ["clang"]]
    with suppress(ValueError):  # an unmatched quote
        choices += filter(None, [shlex.split(chosen)])
    for name, *arguments in choices:
        if path := shutil.which(name):
            return [path, *arguments]
    problem = f"CC is {chosen!r}, which was" if chosen else "cc, gcc and clang were"
    raise UnavailableError(
        f"the CPU backend needs a C compiler, and {problem} not found; {_GET_A_COMPILER}"
        + (", and quote a path with spaces if options follow it" if " " in chosen else "")
    )


def _native_flag() -> str:
    return "-march=native" if os.uname().machine == "x86_64" else "-mcpu=native"


@cache
def _processor() -> list[str]:
    """Words that tell apart any two processors for which a compiler would tune differently."""
    if sys.platform == "darwin":
        sysctl = "/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"
        if os.uname().machine == "arm64":
            return [*_output(*sysctl).split(), "asimd"]  # all of Apple's processors have NEON
        features = "machdep.cpu.features", "machdep.cpu.leaf7_features"
        return _output(*sysctl, *features).lower().split()
    else:
        try:
            with open("/proc/cpuinfo") as lines:
                fields = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
        except (FileNotFoundError, PermissionError):
            # No /proc. The compiler's macros name the same features: __AVX2__ becomes "avx2".
            compiler = _find_compiler(os.environ.get("CC", "").strip())
            macros = _output(*compiler, _native_flag(), "-x", "c", "-dM", "-E", "-")
            return sorted(word.strip("_").lower() for word in macros.split())
        return " ".join(
            text for name, _, text in fields if name.strip() in _PROCESSOR_FIELDS
        ).split()


def _libc() -> str:
    """The glibc version. A cached library may not load with an older glibc than built it."""
    with suppress(ValueError, OSError):  # another C library
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    return ""


def _may_use_amx() -> bool:
    """Asks Linux to let every thread of this process use AMX's registers."""
    import ctypes

    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def usable_isas() -> dict[str, _Isa]:
    return {name: isa for name, isa in ISAS.items() if set(isa.needs) <= set(_processor())}


class CpuToolchain(Toolchain):
    def __init__(self, target: str) -> None:
        self._chosen = os.environ.get("CC", "").strip()
        self._processor: list[str] = []
        if target != "native":
            self._isa = ISAS[target]
            return
        usable = usable_isas()
        if lowered := os.environ.get("FERRULE_CPU_ISA"):
            if lowered not in usable:
                raise UnavailableError(
                    f"FERRULE_CPU_ISA is {lowered!r}, but this processor has only {list(usable)}; "
                    "choose one of those, or unset it"
                )
            self._isa = usable[lowered]
            return
        self._processor = _processor()
        plain = ISAS["sse2" if os.uname().machine == "x86_64" else "neon"]
        self._isa = next(iter(usable.values()), plain)._replace(flag=_native_flag())

    @cached_property
    def _command(self) -> list[str]:
        return _find_compiler(self._chosen)

    @cached_property
    def _version(self) -> tuple[str, ...]:
        """Identifies the compiler by its file's size and time, which is quicker than running it.

        A launcher (ccache, a script, Xcode's shim) stays the same when the compiler behind it is
        upgraded, so a launcher is asked for its `--version` too.
        """
        path = Path(self._command[0]).resolve()
        status = path.stat()
        with path.open("rb") as file:
            launcher = sys.platform == "darwin" or "cache" in path.name or file.read(2) == b"#!"
        reported = _reported_version(self._command) if launcher else ""
        return str(path), str(status.st_size), str(status.st_mtime_ns), reported

    def identity(self) -> tuple[str, ...]:
        variables = (f"{name}={os.environ.get(name, '')}" for name in _COMPILER_VARIABLES)
        processor = " ".join(self._processor)
        return *self._command, *self._version, *variables, _libc(), self._isa.flag, processor

    @cached_property
    def _amx_types(self) -> frozenset[DType]:
        """The operand types that this process can multiply on AMX."""
        found = frozenset(dtype for flag, dtype in _AMX_TYPES.items() if flag in self._processor)
        return found if found and self._isa.width == 16 and _may_use_amx() else frozenset()

    def loads_from_cache(self) -> bool:
        return _SYSTEM_SCANS_NEW_CODE

    def tile_methods(self) -> tuple[str, ...]:
        has_pairs = self._isa.width == 16 and "avx512_bf16" in self._processor
        return *["amx"] * bool(self._amx_types), *["avx512-bf16"] * has_pairs, "vectors"

    def plan_tiles(self, kernel: KernelDescriptor, method: str) -> KernelDescriptor:
        from ferrule._compile.emit.cpu.tiles import Engine, Machine, plan_tiles

        engines: dict[DType, Engine] = {bf16: Engine.PAIRS} if method == "avx512-bf16" else {}
        if method == "amx":
            engines = dict.fromkeys(self._amx_types, Engine.AMX)
        return plan_tiles(kernel, Machine(self._isa.width, self._isa.registers, engines))

    def emit(self, kernel: KernelDescriptor) -> str:
        from ferrule._compile.emit import cpu

        return cpu.emit(kernel, self._isa.width)

    def emit_debug(self, plan: Plan) -> str:
        from ferrule._compile.emit.debug import source

        return source.emit(plan, self._isa.width)

    def wrap(self, kernel: NativeKernel, source: str) -> str:
        from ferrule._compile.emit import cpu

        return cpu.emit_native(kernel.__name__, source, kernel._parameters, kernel._dynamic_shared)

    def native_entry(self, kernel: NativeKernel) -> str:
        return ENTRY

    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        from ferrule._compile.emit.debug import UNOPTIMISED
        from ferrule._compile.toolchain import scratch

        contraction = f"-ffp-contract={'fast' if fast_math else 'off'}"
        level = "-O0" if source.startswith(UNOPTIMISED) else "-O2"
        command = [*self._command, *_FLAGS, level, self._isa.flag, contraction, "-", "-lm"]
        return scratch.build(command, source, entry)
