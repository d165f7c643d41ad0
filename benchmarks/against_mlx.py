"""Dispatch, GEMV, GEMM, attention and a Llama, timed in turn with MLX, as a report in Markdown.

Each form of MLX must give ferrule's result before it is timed, and the fastest form counts. A row
that fails is marked, the rest still run, and the exit status is then 1.
"""

import argparse
import contextlib
import gc
import io
import math
import os
import platform
import re
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np

import ferrule as fr
from _dispatch_peers import CHAIN, ELEMENTS, scalars, start
from _mlx_llama import HAS_MLX_LM, Weights, llama_forms
from _mlx_peers import attention_forms, chain_forms, keep_resident, product_forms
from _models import SHAPES, SHORTFALLS, shortfalls, write_seeded
from _timing import attempt, failures, finish, forms_of_peer, in_turn, timed
from decode import QUANTIZED, Row, decode_timer, prefill_timer
from dispatch import axpy
from ferrule import llm, ops

DENSE = {"f16": fr.f16, "bf16": fr.bf16, "f32": fr.f32}
WEIGHTS = ["bf16", "int8", "int4"]
QUERIES_PER_KV_HEAD = 4
# Of a result's Euclidean length. The two sides round to bf16 at different steps.
TOLERANCE = 0.03


class Report:
    """Prints each row as it ends, so that a crash keeps the earlier ones, and the errors last."""

    def __init__(self, rounds):
        self._rounds, self._errors = rounds, io.StringIO()

    def begin(self, dev):
        macos = platform.mac_ver()[0]
        facts = {
            "ferrule": fr.__version__,
            "MLX": f"{mx.__version__}, on the {mx.default_device().type.name.upper()}",
            "mlx_lm": version("mlx_lm") if HAS_MLX_LM else "not installed, so left out",
            "macOS": macos or f"none; this is {platform.system()}",
            "Python": platform.python_version(),
            "Device": dev.name,
            "Cores": dev.limits.compute_units,
            "Tile lowering": dev._compiled.compiler.tile_method,
        }
        print("## ferrule against MLX\n")
        if "stand-in" in dev.name:
            print("**These figures mean nothing: this is the Metal stand-in, not a GPU.**\n")
        if os.environ.get("MTL_DEBUG_LAYER", "0") != "0":
            print("**Metal's validation layer is on, which slows both sides.**\n")
        for name, fact in facts.items():
            print(f"- {name}: {fact}")
        print(
            f"\nMedians of {self._rounds} rounds. A ratio above 1 means that ferrule is faster.\n"
        )
        print("| Case | Unit | ferrule | MLX | Ratio | MLX's fastest form |")
        print("|---|---|--:|--:|--:|---|", flush=True)

    @contextlib.contextmanager
    def attempt(self, name):
        """Gives `name` a failed row if the block raises, and carries on."""
        cells = []
        with contextlib.redirect_stdout(self._errors), attempt(name):
            try:
                yield cells
            except Exception:
                cells[:] = "", "", "", "", "**FAILED**"
                raise
        if cells:
            print(f"| {' | '.join([name, *cells])} |", flush=True)

    def cells(self, ours, makers, tokens=None):
        """Times a row: in tokens a second if a timer makes `tokens` of them, or else in µs."""
        failed_before = len(failures)
        outcome = in_turn(ours, forms_of_peer(makers), self._rounds)
        if outcome.best is None:
            raise RuntimeError("every form of MLX failed")
        seconds = outcome.ours, outcome.forms[outcome.best]
        figures = [f"{tokens / taken if tokens else 1e6 * taken:.2f}" for taken in seconds]
        form = outcome.best + ("; another **FAILED**" if failures[failed_before:] else "")
        return ["tokens/s" if tokens else "µs", *figures, f"{outcome.ratio:.3f}", form]

    def end(self):
        if errors := self._errors.getvalue():
            print(f"\n### Errors\n\n```text\n{errors.rstrip()}\n```", flush=True)


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype.dtype)


def check_close(ours, theirs, tolerance=TOLERANCE):
    ours = ours.astype(np.float64)
    error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
    if not error <= tolerance:
        raise ValueError(f"MLX's result differs from ferrule's by {error:.2g} of its length")


def chain(args, dev, afresh):
    x, y, b = map(dev.tensor, start())
    first, second = scalars(1)
    links = 2 * args.pairs

    def record():
        cb = dev.command_buffer()
        for _ in range(args.pairs):
            cb.dispatch(axpy, [y, x, b, first], ELEMENTS)
            cb.dispatch(axpy, [x, y, b, second], ELEMENTS)
        return cb

    submit = (lambda: record().commit()) if afresh else record().capture().replay

    def ours():
        began = time.perf_counter()
        submit().wait()
        return (time.perf_counter() - began) / links

    ours()
    return ours, chain_forms(links, afresh, partial(check_close, x.numpy(), tolerance=0))


def timed_op(dev, record, like, turns):
    """Our timer for `record(cb, turn, out)`, and a check against its result, shaped as `like`."""
    # Each turn has its own output, as in MLX, so that on neither side does it wait for the last.
    outs = [dev.tensor(np.full_like(like, np.nan)) for _ in range(turns)]
    ours = timed(dev, lambda cb, turn: record(cb, turn, outs[turn]), turns)
    ours()
    return ours, partial(check_close, outs[-1].numpy())


def copies_to_cycle(args, nbytes):
    """How many copies of an operand it takes for each to have left the caches by its next turn."""
    return math.ceil(args.cycled_mib * 2**20 / nbytes)


def product(args, dev, rows, kind):
    dtype = DENSE.get(kind, fr.bf16)
    x, values = normal(dtype, rows, args.width), normal(dtype, args.width, args.width)
    w = dev.quantize(values, QUANTIZED[kind]) if kind in QUANTIZED else dev.tensor(values)

    def copy():
        if kind in QUANTIZED:
            return fr.QuantTensor(w.qdtype, *(dev.tensor(t.numpy()) for t in (w.data, w.scales)))
        return dev.tensor(values)

    copies = copies_to_cycle(args, w.nbytes) if rows <= args.few_rows else 1
    matrices, our_x, turns = [copy() for _ in range(copies)], dev.tensor(x), copies * args.repeats
    precision = "exact" if kind == "f32" else "fast"  # "fast" would round f32 to bf16

    def record(cb, turn, out):
        ops.matmul(cb, our_x, matrices[turn % copies], out, precision=precision)

    ours, check = timed_op(dev, record, x, turns)
    return ours, product_forms(x, matrices, turns, check)


def attention(args, dev, rows, length, dim):
    q = normal(fr.bf16, rows, QUERIES_PER_KV_HEAD * args.kv_heads, dim)
    keys, values = cache = normal(fr.bf16, 2, args.kv_heads, length, dim)
    copies = copies_to_cycle(args, cache.nbytes) if rows == 1 else 1
    caches = [(dev.tensor(keys), dev.tensor(values)) for _ in range(copies)]
    our_q, turns = dev.tensor(q), copies * args.repeats

    def record(cb, turn, out):
        ops.attention(cb, our_q, *caches[turn % copies], out, length - rows, precision="fast")

    ours, check = timed_op(dev, record, q, turns)
    return ours, attention_forms(q, keys, values, copies, turns, check)


def op_cases(args):
    """By the row's name, a function of (args, dev) that returns our timer and MLX's makers."""
    cases = {
        f"Dispatch, in a chain of {2 * args.pairs} {how}": partial(chain, afresh=afresh)
        for how, afresh in [("recorded afresh", True), ("from a tape", False)]
    }
    products = [(1, kind) for kind in WEIGHTS]
    products += [(args.few_rows, kind) for kind in ("bf16", "int4")]
    products += [(args.rows, kind) for kind in (*DENSE, "int4")]
    for rows, kind in products:
        name = f"{'GEMV' if rows == 1 else 'GEMM'} {kind}, {rows} × {args.width} × {args.width}"
        cases[name] = partial(product, rows=rows, kind=kind)
    works = [("prefill of", args.rows, args.rows), *(("decode at", 1, n) for n in args.keys)]
    for dim in args.head_dims:
        heads = f"{QUERIES_PER_KV_HEAD * args.kv_heads}/{args.kv_heads} heads of {dim}"
        for work, rows, length in works:
            name = f"Attention, {work} {length}, {heads}"
            cases[name] = partial(attention, rows=rows, length=length, dim=dim)
    return {name: case for name, case in cases.items() if args.only.search(name)}


def llama(args, row, model, weights):
    """Our timer and MLX's makers for a `Row`. ferrule's logits judge every party's tokens."""

    def checked_timer(make_generator):
        answer = {}

        def keep(prompt, ids):
            answer.update(prompt=prompt, ids=ids)

        if row.batch:
            timer = decode_timer(make_generator(), row, args.tokens, keep)
        else:
            timer = prefill_timer(make_generator(), row, keep)
        timer()
        prompt, ids = answer["prompt"], answer["ids"]
        worst = np.max(shortfalls(model.logits(prompt + ids[:-1])[-len(ids) :], ids))
        # Both sides have the same quantized values, so only bf16's rounding parts them.
        if not worst <= SHORTFALLS["bf16"]:
            raise ValueError(f"a token falls short of ferrule's likeliest by {worst:.2g}")
        return timer

    forms = llama_forms(weights, row.context + row.batch * args.tokens)
    makers = {name: partial(checked_timer, make) for name, make in forms.items()}
    return checked_timer(lambda: model), makers


def time_llama(args, report, shape, folder, kind):
    # Prefill comes first, since decode would leave one of its prompts in the cache.
    works = [*((0, length) for length in args.prefills), *((1, n) for n in args.contexts)]
    rows = [Row(shape, folder, kind, *work) for work in works]
    if not (rows := [row for row in rows if args.only.search(f"Llama {row}")]):
        return
    with contextlib.ExitStack() as stack:
        weights = None
        with report.attempt(f"Llama {shape} {kind}"):
            if not folder.exists():
                write_seeded(shape, folder)
            model = stack.enter_context(llm.load(folder, device=args.device, weights=kind))
            weights = Weights(model.device, folder, kind)
        for row in rows if weights else ():
            with report.attempt(f"Llama {row}") as cells:
                tokens = args.tokens if row.batch else row.context
                cells += report.cells(*llama(args, row, model, weights), tokens)


def release_memory():
    gc.collect()
    mx.clear_cache()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument

    def size(flag, default, meaning):
        nargs = "+" if isinstance(default, list) else None
        add(flag, type=positive, default=default, nargs=nargs, metavar="N", help=meaning)

    add("--device", default="metal", help="ferrule's; MLX takes its own default")
    add("--only", type=re.compile, default="", help="a pattern for the rows' names")
    size("--rounds", 7, "turns that each side gets")
    size("--repeats", 8, "passes over an op's operands in one turn")
    size("--cycled-mib", 512, "the weights or caches that an op of few rows cycles through")
    size("--pairs", CHAIN // 2, "half the length of the chain of dispatches")
    size("--width", 4096, "N and K of the products, a multiple of 32")
    size("--rows", 1024, "of GEMM and of attention's prefill")
    size("--few-rows", 8, "of the small GEMM")
    size("--kv-heads", 8, f"of attention, each with {QUERIES_PER_KV_HEAD} query heads")
    size("--head-dims", [64, 128], "of attention")
    size("--keys", [512, 8192], "positions that attention's decode sees")
    add("--shapes", nargs="+", choices=SHAPES, default=["135m", "1b"], help="seeded Llamas")
    add("--weights", nargs="+", choices=WEIGHTS, default=["bf16", "int4"], help="of the Llamas")
    size("--prefills", [512], "tokens that a Llama prefills")
    size("--contexts", [16, 2048], "tokens after which a Llama decodes")
    size("--tokens", 128, "that a Llama decodes in one turn")
    return parser.parse_args()


def main():
    args = parse_arguments()
    report = Report(args.rounds)
    keep_resident()
    with fr.Device(args.device) as dev:
        report.begin(dev)
    for name, case in op_cases(args).items():
        # A new device for each row, so that a fault fails only that row.
        with report.attempt(name) as cells, fr.Device(args.device) as dev:
            cells += report.cells(*case(args, dev))
        release_memory()
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            for kind in args.weights:
                time_llama(args, report, shape, Path(scratch) / shape, kind)
                release_memory()
    report.end()
    finish()


if __name__ == "__main__":
    main()
