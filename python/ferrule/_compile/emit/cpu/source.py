"""Assembles a kernel's C file: the settings, the preludes, the declarations and the functions."""

from __future__ import annotations

from ferrule._compile.emit.cpu import barriers, names
from ferrule._compile.emit.cpu.entry import print_entry
from ferrule._compile.emit.cpu.functions import Function, Unit
from ferrule._compile.emit.cpu.plan import Plan
from ferrule._compile.emit.writer import Writer
from ferrule._compile.sources import kernel_source
from ferrule._dtypes import i64
from ferrule.ir import _descriptor as d
from ferrule.ir._tiles.steps import Map

_PRELUDES = ("cpu/abi.h", "cpu/prelude.h", "cpu/memory.h", "cpu/math.h")
_TILE_PRELUDES = ("cpu/tiles.h", "cpu/packing.h", "cpu/dot.h")
_AMX_PRELUDES = ("cpu/amx_instructions.h", "cpu/amx.h")
# The FR_SERIES functions of math.h.
_SERIES = ("exp", "exp2", "log", "log2", "tanh", "sin", "cos", "erf")
_MAX_INLINED = 32  # calls to one family of large functions; with more, the family is not inlined
# A worker's stack has 8 MiB, and also holds the shared arrays and the compiler's spills.
_MAX_STACK_BYTES = 1 << 20
_MAX_TILE_STACK_BYTES = 3 << 20


def emit(kernel: d.KernelDescriptor, width: int) -> str:
    """`width` is how many 32-bit lanes a native vector has: 4, 8 or 16."""
    plan = Plan(kernel, width)
    unit = _print_functions(plan)

    out = Writer()
    _define_settings(plan, out)
    out.lines += [*map(kernel_source, _preludes(plan)), *unit.macros, ""]
    out.lines += [f"FR_OUTLINE void {name}{text}" for text, name in unit.tile_functions.items()]
    if unit.pieces:
        with out.braces(names.FRAME_STRUCT, ";"):
            names.declare(unit.frame, out)
    for number, piece in enumerate(unit.pieces, 1):
        with out.braces(names.piece_signature(number)):
            _add_body(piece, out)
    if plan.gangs > 1:
        barriers.declare_struct(plan, out)
    with out.braces("FR_ENTRY"):
        _allocate_state(plan, unit, out)
        _add_body(unit.entry, out)
    return out.text()


def _preludes(plan: Plan) -> tuple[str, ...]:
    if not plan.tiles:
        return _PRELUDES
    return *_PRELUDES, *_TILE_PRELUDES, *(_AMX_PRELUDES if plan.tiles.uses_amx else ())


def _print_functions(plan: Plan) -> Unit:
    """A first pass makes every variable a local. If functions turn out to share variables, as in a
    cut kernel, a second pass prints the same code with those variables in the frame."""
    unit = Unit(frame=[])
    print_entry(plan, unit)
    if shared := unit.shared_locals():
        unit = Unit(frame=shared)
        print_entry(plan, unit)
    return unit


def _define_settings(plan: Plan, out: Writer) -> None:
    """The macros that the preludes expect."""
    out.line(f"#define FR_V {plan.width}")
    out.line(f"#define FR_GANG {plan.gang}")
    out.line(f"#define FR_WIDE_INDEX {int(plan.kernel.offset is i64)}")
    if plan.tiles:
        out.line(f"#define FrRowNumber {plan.kernel.index}")
    steps = list(d.walk(plan.kernel.body))
    # A map has one part, where the rest has several, and is printed once.
    in_maps = sum(s.op in _SERIES for step in steps if isinstance(step, Map) for s in step.body)
    calls = {
        "MASKED": 0,  # not counted: a masked load or store is small
        "GATHER": sum(
            isinstance(s, d.Read | d.Write) and plan.values.is_varying(s.place.index) for s in steps
        ),
        "SERIES": sum(isinstance(s, d.Compute) and s.op in _SERIES for s in steps)
        + in_maps // len(plan.parts),
    }
    is_huge = not all(piece.has_unmasked_copy for piece in plan.pieces)
    for family, count in calls.items():
        inlined = not is_huge and count * len(plan.parts) <= _MAX_INLINED
        out.line(f"#define FR_{family} {'FR_INLINE' if inlined else 'FR_OUTLINE'}")


def _allocate_state(plan: Plan, unit: Unit, out: Writer) -> None:
    """Allocates the local arrays, the paused gangs and the frame: on the stack if they all fit."""
    local_arrays = [array for array in plan.kernel.arrays if array.space is d.Space.LOCAL]
    threads = plan.gang * plan.gangs  # those in progress at once; each has its own local arrays
    state = [(a.storage.name, names.elements(a), a.count * threads) for a in local_arrays]
    if plan.gangs > 1:
        state.append((barriers.STRUCT, barriers.ARRAY, plan.gangs))
    if unit.pieces:
        state.append((names.FRAME_STRUCT, names.FRAME, 1))

    saved = max(map(len, plan.saved.values()), default=0) * plan.gangs
    variable_bytes = (saved + len(unit.frame)) * plan.width * i64.itemsize  # an upper bound
    array_bytes = sum(a.count * a.storage.itemsize for a in local_arrays) * threads
    macro = "FR_ON_STACK" if variable_bytes + array_bytes <= _MAX_STACK_BYTES else "FR_ON_HEAP"
    for c_type, name, count in state:
        out.line(f"{macro}({c_type}, {name}, {count});")
    if plan.tiles:
        macro = "FR_ON_STACK" if plan.tiles.nbytes <= _MAX_TILE_STACK_BYTES else "FR_ON_HEAP"
        out.line(f"{macro}(u8, {names.TILE_BYTES}, {plan.tiles.nbytes});")


def _add_body(function: Function, out: Writer) -> None:
    names.declare(function.locals, out)
    out.lines += function.lines
