"""Finds the loops whose copies can run ahead.

A copy can if every iteration makes it, the kernel never writes its array, and its window can be
found for a later iteration: from the counter, from values that the loop does not change, and from
arrays that the kernel never writes, such as a page table.
"""

from __future__ import annotations

from ferrule._compile.emit.cuda_tiles import steps as c
from ferrule._compile.emit.cutting import jumps_out
from ferrule._compile.emit.hoisting import degree_of
from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder
from ferrule.ir._nodes import Const
from ferrule.ir._tiles import steps as t

_Subject = d.Operand | d.Check


def pipeline(block: d.Block, builder: Builder) -> d.Block:
    steps = (builder.rebuilt(step, lambda inner: pipeline(inner, builder)) for step in block)
    return tuple(builder.like(s, _pipelined(s)) if isinstance(s, d.Repeat) else s for s in steps)


def _outputs(step: d.Step) -> tuple[_Subject, ...]:
    if isinstance(step, d.TileStep):
        return step.written
    if isinstance(step, d.Set):
        return (step.variable,)
    return (step,) if isinstance(step, d.Check) else d.results_of(step)


def _inputs(step: d.Step) -> tuple[_Subject, ...]:
    if isinstance(step, d.TileStep):
        return step.operands
    return (*d.inputs_of(step), *(step.place.checks if isinstance(step, d.Read) else ()))


def _is_repeatable(step: d.Step) -> bool:
    """Whether the step gives the same results whenever it runs with the same inputs."""
    match step:
        case d.Compute(_, op):
            return not op.startswith("simd_")
        case d.Read(_, place):
            return not place.array.writable
        case t.Load(_, window) | c.CopyIn(_, window):
            return not window.array.writable
    return isinstance(step, d.Check | t.Map)


def _pipelined(loop: d.Repeat) -> d.Repeat:
    if any(map(jumps_out, loop.body)) or (isinstance(loop.count, Const) and loop.count.bits < 2):
        return loop
    unknown = {x for step in d.walk(loop.body) for x in _outputs(step)}
    copies = []
    for step in loop.body:
        if not (_is_repeatable(step) and unknown.isdisjoint(_inputs(step))):
            continue
        if isinstance(step, c.CopyIn):
            copies.append(step)
        else:
            unknown -= {x for x in _outputs(step) if not (isinstance(x, d.Value) and x.mutable)}
    if not copies:
        return loop
    ahead: list[d.Step] = []
    needed: set[_Subject] = set()
    for step in reversed(loop.body):
        if step in copies or not (needed - unknown).isdisjoint(_outputs(step)):
            needed.update(_inputs(step))
            ahead.append(step)
    body = tuple(step for step in loop.body if step not in copies)
    ahead.reverse()
    blocks = body, tuple(ahead), _regular(loop.counter, ahead), _invariant(loop)
    return c.Pipelined(loop.counter, loop.count, *blocks, _can_overlap(body))


def _invariant(loop: d.Repeat) -> d.Block:
    changing = {loop.counter, *(x for step in d.walk(loop.body) for x in _outputs(step))}
    steps: list[d.Step] = []
    for step in loop.body:
        is_scalar = isinstance(step, d.Compute | d.Check) and _is_repeatable(step)
        if is_scalar and changing.isdisjoint(_inputs(step)):
            changing -= {x for x in _outputs(step) if not (isinstance(x, d.Value) and x.mutable)}
            steps.append(step)
    return tuple(steps) if any(isinstance(step, d.Check) for step in steps) else ()


def _regular(counter: d.Value, ahead: list[d.Step]) -> d.Block:
    """A degree is 0 for a value that the loop does not change, and 1 for one with a fixed step."""
    degrees: dict[_Subject, int] = {x: 2 for step in ahead for x in _outputs(step)} | {counter: 1}
    steps: list[d.Step] = []
    for step in ahead:
        if isinstance(step, d.Compute):
            degrees[step.result] = degree_of(step, [degrees.get(x, 0) for x in step.operands])
            steps += [step] if degrees[step.result] <= 1 else []
        elif isinstance(step, c.CopyIn) and not isinstance(step.window.top, d.Tile):
            w = step.window
            fixed = w.offset, w.row_stride, w.column_stride, w.rows, w.columns
            moves = max(degrees.get(w.top, 0), degrees.get(w.left, 0))
            steps += [step] if moves <= 1 and not any(map(degrees.get, fixed)) else []
    return tuple(steps)


def _can_overlap(body: d.Block) -> bool:
    """Whether nothing in an iteration needs its products to have ended.

    An operand in registers does: ptxas lets the next iteration overwrite those, even if the source
    first copies them.
    """
    steps = [step for step in d.walk(body) if isinstance(step, d.TileStep)]
    products = [step for step in steps if isinstance(step, c.Product)]
    sums = {product.result for product in products}
    staged_here = {tile for step in steps for tile in c.staged(step.written)}
    others = (step for step in steps if step not in products)
    return (
        bool(products)
        and all(p in body and p.is_wgmma and p.sums is p.result for p in products)
        and all(isinstance(a.tile, c.Staged) for p in products for a, _ in p.pairs)
        and all(staged_here.isdisjoint(product.read) for product in products)
        and all(sums.isdisjoint((*step.read, *step.written)) for step in others)
        and not any(isinstance(step, c.Pipelined) for step in d.walk(body))
    )
