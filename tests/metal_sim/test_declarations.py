"""The backend compiles against our own headers, so a mistake in both would go unnoticed.

These tests compare those headers with Apple's sources, and compile the C++ for macOS.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest

from metal_sim import apple_api

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
HEADER = "".join(path.read_text() for path in sorted(HERE.glob("include*/Metal/*.h")))


def test_every_declaration_is_apples(build):
    declared = apple_api.ours(HEADER)
    assert len(declared.methods) > 100 and len(declared.constants) > 30
    assert list(apple_api.differences(HEADER, build / "apple")) == []


def test_planted_mistakes_are_found(build):
    mistakes = {
        "MTLStageBlit is": ("MTLStageBlit = 1 << 28", "MTLStageBlit = 1 << 29"),
        "endCommandBufer]": ("- (void)endCommandBuffer;", "- (void)endCommandBufer;"),
        "MTL4CommandAllocator commit]": ("- (void)reset;", "- (void)commit;"),
        "fillBuffer:range:value:]": ("value:(uint8_t)value", "value:(uint32_t)value"),
        "setMathMode:]": ("(nonatomic) MTLMathMode mathMode", "(nonatomic) BOOL mathMode"),
        "MTLSharedEvent derives": ("MTLSharedEvent <MTLEvent>", "MTLSharedEvent <NSObject>"),
        "useResource:usage:]": ("usage:(MTLResourceUsage)usage", "usage:(NSInteger)usage"),
        "MTLCommandEncoder waitForFence:]": (
            "@protocol MTLCommandEncoder <NSObject>",
            "@protocol MTLCommandEncoder <NSObject> - (void)waitForFence:(id<MTLFence>)fence;",
        ),
        "MTLCommandBufferErrorTimeout is": ("BufferErrorTimeout = 2", "BufferErrorTimeout = 1"),
        "MTLSizeAndAlign has": ("NSUInteger size, align;", "NSUInteger align, size;"),
    }
    header = HEADER
    for right, wrong in mistakes.values():
        assert right in header
        header = header.replace(right, wrong)
    report = "\n".join(apple_api.differences(header, build / "apple"))
    assert [mistake for mistake in mistakes if mistake not in report] == []


@pytest.mark.parametrize("directory", ["metal", "metal/metal4", "core", "cpu", "cuda", "bindings"])
def test_compiles_for_apple_silicon(directory, tmp_path):
    """Targets macOS 14, so that any use of Metal 4 outside a version check is an error."""
    sources = sorted(
        path for path in (CSRC / directory).rglob("*") if path.suffix in (".cpp", ".mm")
    )
    sources = [path for path in sources if directory != "metal" or path.parent.name != "metal4"]
    assert sources
    is_metal = directory.startswith("metal")
    unit = tmp_path / ("unit.mm" if is_metal else "unit.cpp")
    unit.write_text("".join(f'#include "{path}"\n' for path in sources))
    flags = ["-target", "aarch64-macos.14.0", "-std=c++20", "-O0", "-g0", "-fno-sanitize=all"]
    flags += ["-Wall", "-Wextra", "-Wunguarded-availability", "-Werror", "-DFERRULE_WITH_METAL"]
    flags += ["-Wno-nullability-completeness", f"-I{CSRC}"]
    if is_metal:
        flags += ["-fobjc-arc"]
    for headers in *HERE.glob("include*"), nanobind.include_dir(), sysconfig.get_path("include"):
        flags += ["-isystem", str(headers)]
    command = [
        sys.executable,
        "-m",
        "ziglang",
        "c++",
        *flags,
        "-c",
        unit,
        "-o",
        tmp_path / "unit.o",
    ]
    subprocess.run(command, check=True)
    assert (tmp_path / "unit.o").read_bytes()[:8] == bytes.fromhex(
        "cffaedfe0c000001"
    )  # Mach-O, arm64
