"""A test case on tiles, whose arrays are views with gaps and guards, and how to judge a run."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property

import numpy as np
import pytest

import ferrule as fr
from ferrule import ir
from ferrule.ir._strides import with_strides
from programs.case import Case
from programs.tile_interpreter import interpret_tiles

GUARD = 64  # elements before and after each array, which keeps any type 16-byte aligned


@dataclass(frozen=True)
class View:
    """Where an array lies in a flat base."""

    shape: tuple
    skew: int = 0  # elements by which the start misses the alignment
    gap: int = 0  # elements after each row
    step: int = 1  # between the elements of a row
    transposed: bool = False

    @property
    def _padded(self):
        *leading, rows, columns = self.shape
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        return *leading, rows, columns * self.step + self.gap

    def base(self, values):
        """A base that holds `values`. A kernel that reads any other element gets NaN or 77."""
        filler = 77 if values.dtype.kind in "iub" else np.nan
        base = np.full(math.prod(self._padded) + self.skew + 2 * GUARD, filler, values.dtype)
        self.of(base)[...] = values
        return base

    def of(self, base):
        """The view, of a NumPy array or of a tensor."""
        *_, width = padded = self._padded
        view = base[GUARD + self.skew : -GUARD].reshape(padded)[..., : width - self.gap : self.step]
        if not self.transposed:
            return view
        order = (*range(len(padded) - 2), len(padded) - 1, len(padded) - 2)
        return view.permute(order) if isinstance(view, fr.Tensor) else view.transpose(order)


@dataclass(frozen=True, kw_only=True)
class TileCase(Case):
    """Its `args` are the bases."""

    seed: int
    views: dict  # by slot
    notes: dict  # by slot: what an output holds
    loose_zeros: frozenset  # the slots in which a zero may have either sign
    is_large: bool  # whether a device may refuse the tiles

    def viewed(self, bases):
        return [self.views[n].of(x) if n in self.views else x for n, x in enumerate(bases)]

    @cached_property
    def expected(self):
        """The bases after a run, and whether it faults."""
        bases = [arg.copy() for arg in self.args]
        return bases, interpret_tiles(self, self.viewed(bases))

    @contextmanager
    def unless_too_large(self):
        """Skips the test if the tiles are large, and are refused with their size."""
        try:
            yield
        except fr.ProgramError as error:
            if self.is_large and "bytes" in str(error):
                pytest.skip(f"the tiles do not fit: {error}")
            error.add_note(f"seed {self.seed}")
            raise

    def run(self, dev):
        bases, faulted = [dev.tensor(x) if x.ndim else x for x in self.args], False
        cb = dev.command_buffer()
        cb.dispatch_groups(self.program, self.viewed(bases), self.groups)
        try:
            cb.commit().wait(timeout=120)
        except fr.KernelError:
            faulted = True
        return [x.numpy() if isinstance(x, fr.Tensor) else x for x in bases], faulted

    def run_on(self, target):
        """As `run`. The runner knows no views, so their extents and strides go as scalars."""
        bases, args, strides, spans = [x.copy() for x in self.args], [], [], {}
        for slot, x in enumerate(self.viewed(bases)):
            if x.ndim and not x.flags.c_contiguous:
                steps = [stride // x.itemsize for stride in x.strides]
                strides.append(ir.DeclareStrides(f"p{slot}", x.ndim, steps[-1] == 1))
                span = bases[slot][GUARD + self.views[slot].skew :]
                words = np.int64([*x.shape, *steps])
                x = span[: 1 + np.dot(np.subtract(x.shape, 1), steps)]
            else:
                words = ()
            spans |= {len(args): x} if x.ndim else {}
            args += x, *words
        program = with_strides(self.program, strides)
        outcome = target.run(Case(program, args, self.grid, self.group))
        for position, span in spans.items():
            span[...] = outcome.args[position]
        return bases, outcome.faulted

    def check(self, bases, faulted, method):
        """Fails with a line for each wrong array."""
        wanted, should_fault = self.expected
        lines = [f"faulted is {faulted}"] * (faulted != should_fault)
        for slot in self.views:
            lines += self._differences(slot, bases[slot], wanted[slot])
        if lines:
            title = f"seed {self.seed} on {method}, {self.group} threads, {self.program.index}"
            how = f"list it with: PYTHONPATH=tests python -m programs.tile_generator {self.seed}"
            raise AssertionError("\n".join([title, *lines, how]))

    def _differences(self, slot, got, want):
        bits, view = f"u{want.itemsize}", self.views[slot]
        with np.errstate(invalid="ignore"):
            same = (got.view(bits) == want.view(bits)) | ((got != got) & (want != want))
            wrong = ~(same | (got == want) if slot in self.loose_zeros else same)
        if not wrong.any():
            return
        inside = view.of(wrong)
        yield f"p{slot} {want.dtype} {view}: {self.notes.get(slot, 'an input')}"
        if strays := wrong.sum() - inside.sum():
            yield f"  {strays} elements outside the view have changed"
        if len(places := np.argwhere(inside)):
            first = tuple(places[:4].T)
            yield (
                f"  {len(places)} of {inside.size} wrong, at {' x '.join(map(_spans, places.T))}; "
                f"{places[:4].tolist()} are {view.of(got)[first]}, not {view.of(want)[first]}"
            )

    def listing(self):
        """The program as text, with its arguments."""
        lines = [f"{self.groups} groups of {self.group}, index {self.program.index}"]
        for slot, arg in enumerate(self.args):
            lines.append(f"p{slot}: {arg.dtype} {self.views.get(slot, arg)}")
        return "\n".join([*lines, *_lines(self.program.entry, "")])


def _spans(numbers):
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return f"[{','.join(spans[:6])}{',...' * (len(spans) > 6)}]"


def _text(node):
    match node:
        case ir.Var(name):
            return name
        case ir.Const(dtype):
            return f"{node.value}:{dtype}"
        case ir.Apply(op, operands):
            return op.name.lower() + _text(operands)
        case ir.Cast(dtype, value):
            return f"{dtype}({_text(value)})"
        case tuple():
            return f"({', '.join(map(_text, node))})"
        case _ if is_dataclass(node) and not isinstance(node, fr.DType):
            names = (f.name for f in fields(node) if f.compare and f.name not in _BLOCKS)
            return type(node).__name__ + _text(tuple(getattr(node, name) for name in names))
    return str(node)


_BLOCKS = ("body", "then", "otherwise")


def _lines(block, indent):
    for statement in block:
        if not isinstance(statement, ir.DeclareRank):
            yield indent + _text(statement)
        for name in _BLOCKS:
            if inner := getattr(statement, name, ()):
                yield from [f"{indent}else"] * (name == "otherwise")
                yield from _lines(inner, indent + "    ")
