"""Shows that a refactor leaves the emitted source as it was.

    python tests/emitted_source.py save DIR       # before the change
    python tests/emitted_source.py compare DIR    # after it

A snapshot is a folder of text files:

    source/     what the emitters print for the ops, the random programs, the random Python
                kernels and the random programs on tiles, on every target and with each lowering
                of tiles. A marker stands in for each hand-written file.
    launches/   the kernel, digest, arguments and grid of each dispatch that the ops record
    kernels/    the hand-written files, without their comments and layout
    binaries/   with --binaries: a hash of the machine code of the ops' kernels and some programs

A refactor of a hand-written file changes kernels/, and --binaries then shows that the CPU and CUDA
compilers make the same code from it. No kernel is run, and no GPU is needed.
"""

import argparse
import difflib
import hashlib
import itertools
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import ferrule as fr
from ferrule import ops
from ferrule._compile.compiler import SCALAR, Compiler
from ferrule._compile.emit import cuda
from ferrule._compile.emit.cpu import pieces
from ferrule._compile.sources import KERNELS
from ferrule.ops import _trial
from impostor import Impostor
from op_plans import intercepted
from programs import generate, python_source
from programs.tile_generator import generate_tiles

# Each is a backend and a target. The CPU's three have 4, 8 and 16 lanes.
TARGETS = [
    *(("cpu", isa) for isa in ("sse2", "avx2", "avx512")),
    *(("cuda", architecture) for architecture in ("sm_80", "sm_90a")),
    ("metal", ""),
]
PROGRAMS = 60  # of each kind
COMPILED_PROGRAMS = 6
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def record_products(dev, cb):
    for depth in 64, 576, 8192:
        values, norm = np.ones((96, depth)), dev.empty(depth)
        dense = [dev.tensor(values, dtype) for dtype in (fr.f32, fr.f16, fr.bf16)]
        for w in *dense, *(dev.quantize(values, qdtype) for qdtype in fr.QuantDType):
            for rows in 1, 300:
                x, out = dev.empty((rows, depth)), dev.empty((rows, 96))
                ops.matmul(cb, x, w, out, residual=out)
                ops.gated_matmul(cb, x, w, w, out, norm=norm)
            ops.embedding(cb, dev.empty(300, fr.i32), w, x)
    ops.gated_matmul(cb, x[:1], w, w, out[:1], activation="gelu")
    halves = dev.empty((64, 64), fr.f16)
    for dtype in fr.f32, fr.f16:
        ops.matmul(cb, halves[:8], halves, dev.empty((8, 64), dtype))
    # Enough weights to fill a large GPU.
    ops.matmul(cb, dev.empty(2048), dev.empty((8192, 2048), fr.bf16), dev.empty(8192))
    for depth in 64, 33:
        a, b = dev.empty((8, depth), fr.i8), dev.empty((depth, 64), fr.i8)
        ops.gemm_i8_dequant(cb, a, b, dev.empty((8, 64)), 0.5, dev.empty(64))


def record_convolutions(dev, cb):
    def channels_last(batch, channels, side):
        return dev.empty((batch, side, side, channels), fr.bf16).permute(0, 3, 1, 2)

    for channels, groups in (3, 1), (256, 1), (64, 64):
        x, w = channels_last(1, channels, 8), channels_last(64, channels // groups, 3)
        ops.conv(cb, x, w, channels_last(1, 64, 6), groups=groups, precision="fast")


def record_rows(dev, cb):
    for width, dtype in (100, fr.f32), (4096, fr.bf16), (49152, fr.f32):
        x, out = dev.empty((2, width), dtype), dev.empty((2, width), dtype)
        for op in ops.add, ops.mul, ops.silu_mul, ops.gelu_mul:
            op(cb, x, x, out)
        ops.rms_norm(cb, x, x[0], out)
        ops.layer_norm(cb, x, x[0], x[1], out, rows=fr.Param("rows"))
        ops.silu_mul(cb, x, x, out, rows=fr.Param("rows"))
        ops.cast(cb, x, dev.empty(x.shape, fr.f16))
        ops.softmax(cb, x, out)
        ops.argmax(cb, x, dev.empty(2, fr.i32))
        ops.sample(cb, x, dev.empty(2, fr.i32), seed=1)
        ops.sample(cb, x, dev.empty(2, fr.i32), seed=dev.empty(2, fr.u64), top_k=5, top_p=0.9)


def record_attention(dev, cb):
    position = fr.Param("position")
    for dim, capacity, dtype in (64, 2048, fr.bf16), (128, 64, fr.f32), (6, 1024, fr.f16):
        q, mixed, qkv = (dev.empty((70, heads, dim)) for heads in (4, 4, 8))
        keys, values = (dev.empty((2, max(capacity, 70), dim), dtype) for _ in range(2))
        k, v, angles = dev.empty((70, 2, dim)), dev.empty((70, 2, dim)), dev.empty((2048, dim // 2))
        ops.rope(cb, q, angles, angles, mixed, position)
        ops.kv_store(cb, k, v, keys, values, position)
        ops.rope_kv_store(cb, qkv, angles, angles, q, keys, values, position)
        at, table = dev.empty(len(q), fr.i32), dev.empty((len(q), 1), fr.i32)
        pages = keys[:, None], values[:, None]
        ops.rope_kv_store(cb, qkv, angles, angles, q, *pages, at, page_table=table)
        for rows in 1, 70:
            ops.attention(cb, q[:rows], keys, values, mixed[:rows], position)
        for precision in "exact", "fast":
            arrays = qkv[:1], angles, angles, keys, values, mixed[:1]
            ops.rope_attention(cb, *arrays, position, precision=precision)


class _EveryTrialPassed(dict):
    def __contains__(self, kernel):
        return True

    def __missing__(self, kernel):
        return ""


def op_dispatches(backend, target):
    """The dispatches that the ops plan, tuned and then portable."""
    dispatches = []

    with (
        Impostor(backend, target, compute_units=16 if backend == "cpu" else 132) as dev,
        mock.patch.object(_trial, "verdicts", _EveryTrialPassed()),
        intercepted(lambda cb, dispatch: dispatches.append(dispatch)),
    ):
        for tuned in "1", "0":
            with mock.patch.dict("os.environ", FERRULE_TUNED=tuned):
                for record in record_products, record_convolutions, record_rows, record_attention:
                    record(dev, dev.command_buffer())
    return dispatches


def python_kernels(count):
    with tempfile.TemporaryDirectory() as folder:
        modules = (
            python_source.load(Path(folder, f"kernel{seed}.py"), python_source.module(seed))
            for seed in range(count)
        )
        return [module.make().program for module in modules]


@contextmanager
def cutting_everything():
    """Only huge kernels are cut into functions, and those would be slow to print."""
    with (
        mock.patch.multiple(pieces, MAX_WHOLE=0, MAX_PIECE=200, MAX_DOUBLED=3000),
        mock.patch.multiple(cuda, MAX_WHOLE=0, MAX_PIECE=100),
    ):
        yield


def tile_sources(backend, target, programs):
    """The source of each program with each lowering, or why the lowering refuses the program."""
    for method in (*Compiler(backend, target)._toolchain.tile_methods(), SCALAR):
        with mock.patch.dict("os.environ", FERRULE_TILES=method):
            compiler = Compiler(backend, target)
        for seed, program in enumerate(programs):
            try:
                yield f"tiles{seed}_{method}", compiler.source(program)
            except fr.ProgramError as error:
                yield f"tiles{seed}_{method}", str(error)


def hand_written():
    files = sorted(path for path in KERNELS.rglob("*.*") if not path.name.startswith("."))
    return {str(path.relative_to(KERNELS)): path.read_text("utf-8") for path in files}


def bare(text):
    """Without comments, and with a line for each statement however it was laid out."""
    words = _COMMENT.sub(" ", text).replace("\\\n", " ").split()
    return re.sub(r"(?<=[;{}]) | (?=#[a-z])", "\n", " ".join(words)) + "\n"


def machine_code(compiler, subject):
    """A hash of the code and the constants. The rest of an image has names and line numbers."""
    entry = compiler.describe(subject).entry
    with tempfile.NamedTemporaryFile() as image:
        image.write(compiler.build(subject).image)
        image.flush()
        sections = [f"--hex-dump={name}" for name in (".text", ".rodata", f".text.{entry}")]
        dump = subprocess.run(["readelf", *sections, image.name], capture_output=True).stdout
    assert b"Hex dump of section '.text" in dump
    return hashlib.sha256(dump).hexdigest()


def _describe(argument):
    if isinstance(argument, fr.Tensor):
        return f"{argument.dtype}{list(argument.shape)}"
    return "Param" if isinstance(argument, fr.Param) else repr(argument)


def _op_kernels(compiler, dispatches):
    """Each distinct kernel under a name of its own, and a line for each dispatch."""
    names, lines = {}, []
    for kernel, args, grid, *shared in dispatches:
        if isinstance(kernel, fr.Kernel):
            subject = kernel._for_dtypes([getattr(arg, "dtype", None) for arg in args]).program
            identity = subject.cache_digest().hex()
        else:
            subject, described = kernel, compiler.describe(kernel)
            identity = f"group {described.workgroup_size} cost {described.cost}"
        name = names.setdefault(subject, f"op{len(names)}_{kernel.__name__}")
        lines.append(f"{name} {identity} ({', '.join(map(_describe, args))}) {grid} {shared}\n")
    return {name: subject for subject, name in names.items()}, "".join(lines)


def snapshot(targets=TARGETS, programs=PROGRAMS, binaries=False):
    """The text of each file, by its path."""
    written = hand_written()
    files = {f"kernels/{name}": bare(text) for name, text in written.items()}
    generated = {f"program{seed}": generate(seed).program for seed in range(programs)}
    tiled = [generate_tiles(seed).program for seed in range(programs)]
    translated = {f"python{seed}": p for seed, p in enumerate(python_kernels(programs))}

    for backend, target in targets:
        compiler, label = Compiler(backend, target), target or backend
        kernels, files[f"launches/{label}"] = _op_kernels(compiler, op_dispatches(backend, target))
        sources = {
            name: compiler.source(subject)
            for name, subject in (kernels | generated | translated).items()
        }
        sources |= tile_sources(backend, target, tiled)
        with cutting_everything():
            sources |= {f"cut_{name}": compiler.source(p) for name, p in generated.items()}
        for name, source in sources.items():
            for path, text in written.items():
                source = source.replace(text, f"<{path}>\n")
            files[f"source/{label}/{name}"] = source

        if binaries and backend != "metal":
            kernels |= itertools.islice(generated.items(), COMPILED_PROGRAMS)
            for name, subject in kernels.items():
                files[f"binaries/{label}/{name}"] = machine_code(compiler, subject) + "\n"
    return files


def differences(before, after):
    """The start of a diff for each file that is not the same in both snapshots."""
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) != after.get(path):
            old, new = (files.get(path, "").splitlines(True) for files in (before, after))
            diff = difflib.unified_diff(old, new, f"before/{path}", f"after/{path}", n=1)
            yield "".join(itertools.islice(diff, 12))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binaries", action="store_true", help="compile too, which takes minutes")
    options = parser.parse_args()
    folder, saving = options.folder, options.action == "save"
    if saving and folder.exists():
        parser.error(f"{folder} exists; name a new folder")
    if not saving and not (folder / "source").is_dir():
        parser.error(f"{folder} holds no snapshot; save one first")

    files = snapshot(binaries=options.binaries)
    if saving:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
        print(f"saved {len(files)} files")
        return 0
    saved = {
        str(path.relative_to(folder)): path.read_text("utf-8")
        for path in folder.rglob("*")
        if path.is_file() and (options.binaries or not path.is_relative_to(folder / "binaries"))
    }
    diffs = list(differences(saved, files))
    print(*diffs, f"{len(diffs)} of {len(saved.keys() | files.keys())} files differ", sep="\n")
    return 1 if diffs else 0


if __name__ == "__main__":
    sys.exit(main())
