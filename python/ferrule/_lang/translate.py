"""Runs the front end's passes, from a kernel's source to a validated `Program`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType
from ferrule._lang import values as v
from ferrule._lang.annotations import ArrayType, scalar_type
from ferrule._lang.body import Body, statements_in
from ferrule._lang.options import Options
from ferrule._lang.plan import Plan
from ferrule._lang.snapshot import Snapshot
from ferrule._lang.source import Source
from ferrule._lang.statements import FunctionTranslator
from ferrule._lang.unroll_survey import BUDGET, Survey
from ferrule._lang.unrolling import Unroller
from ferrule.errors import ProgramError
from ferrule.ir._layout import check_rank
from ferrule.ir._nodes import error_at
from ferrule.ir._tiles.nodes import DECLARING


def parameter_type(annotation: object) -> ArrayType | DType:
    if isinstance(annotation, ArrayType):
        return annotation
    if dtype := scalar_type(annotation):
        return dtype
    raise ProgramError(
        f"a parameter's type must be fr.In[T], fr.Out[T], fr.InOut[T] or a scalar type such as "
        f"fr.f32, not {annotation!r}"
    )


def parameter_types(source: Source) -> dict[str, ArrayType | DType | None]:
    """The type of each of a kernel's positional parameters. None is a scalar annotated `Any`."""
    declared, location = source.tree.args, source.locate(source.tree)
    types: dict[str, ArrayType | DType | None] = {}
    try:
        if declared.vararg or declared.kwarg or declared.defaults:
            raise ProgramError(
                "a kernel's parameters must be positional, with no defaults, or else be constants "
                "after a bare *, as in (x: fr.In[fr.f32], *, BLOCK=64)"
            )
        for parameter in declared.posonlyargs + declared.args:
            name, location = parameter.arg, source.locate(parameter)
            if parameter.annotation is None:
                raise ProgramError(
                    f"parameter {name!r} needs a type, such as fr.In[fr.f32] or fr.i32"
                )
            annotation = source.annotation(name)
            kind = types[name] = None if annotation is Any else parameter_type(annotation)
            if isinstance(kind, ArrayType):
                check_rank(name, kind.rank)
    except ProgramError as error:
        raise error_at(location, str(error)) from None
    return types


def translate(
    source: Source,
    snapshot: Snapshot,
    options: Options,
    types: Mapping[str, ArrayType | DType],
    constants: Mapping[str, Any],
) -> ir.Program:
    """Translates a kernel, in as many attempts as its `Plan` needs.

    `types` has the whole type of each positional parameter, and `constants` the value of each
    keyword-only one.
    """
    source = snapshot.source(source)
    plan, definition = Plan(), source.locate(source.tree)
    while True:
        body = Body(options, snapshot, plan)
        body.location = definition
        try:
            _translate_body(body, source, types, constants)
            if not plan.outdated:
                return _program(body)
        except ProgramError as error:
            if not plan.revise():
                quotes_a_line = "\n" in str(error)
                raise error if quotes_a_line else error_at(definition, str(error)) from None
        except RecursionError:
            raise error_at(body.location, "this is nested too deeply; split it up") from None
        else:
            plan.revise()


def _translate_body(
    body: Body, source: Source, types: Mapping[str, ArrayType | DType], constants: Mapping[str, Any]
) -> None:
    try:
        values = {name: _constant(source, name, value) for name, value in constants.items()}
        FunctionTranslator(body, source).run(values | _declare(body, source, types))
    except ProgramError as error:
        callers = "".join(f"\ncalled from:\n  {site}" for site in reversed(body.call_sites))
        raise ProgramError(f"{error_at(body.location, str(error))}{callers}") from None


def _program(body: Body) -> ir.Program:
    """Unrolls the translated body, if anything could gain from that, and validates the result."""
    if not body.picks and all(b.kind is not ir.MemoryKind.LOCAL for b in body.buffers.values()):
        return _validated(body, body.statements)
    survey, rolled, buffers = Survey(body), body.statements, dict(body.buffers)
    chosen = survey.choose(BUDGET)
    try:
        return _validated(body, Unroller(body, survey.assigned, chosen).entry(rolled))
    except ProgramError:
        # More unrolling can make a kernel valid. A `Pick` that is not folded takes local memory,
        # which is limited. And a load from a local array counts as varying between threads, so a
        # barrier under a test of such a value is refused.
        more = survey.choose(16 * BUDGET)
        if more == chosen:
            raise
    body.buffers = buffers  # without the arrays that the first try added
    return _validated(body, Unroller(body, survey.assigned, more).entry(rolled))


def _validated(body: Body, entry: Sequence[ir.Stmt]) -> ir.Program:
    # A variable is named after its declaration is built, as in `y = x[i]`, where the load is first.
    for statement in statements_in(entry):
        if isinstance(statement, (ir.Let, ir.DeclareVariable, ir.For, ir.Atomic, *DECLARING)):
            object.__setattr__(statement, "known_as", body.known_as.get(statement.name))
    options = body.options
    program = ir.Program(
        tuple(body.buffers.values()),
        options.workgroup_size,
        (*body.shapes, *entry),
        checked=options.checked,
        fast_math=options.fast_math,
        index=options.index,
    )
    program.validate()
    return program


def _declare(
    body: Body, source: Source, types: Mapping[str, ArrayType | DType]
) -> dict[str, v.Scalar | v.Array]:
    """Declares the kernel's positional parameters in `body`, and returns their values by name."""
    arguments: dict[str, v.Scalar | v.Array] = {}
    for slot, parameter in enumerate(source.tree.args.posonlyargs + source.tree.args.args):
        name, kind, body.location = parameter.arg, types[parameter.arg], source.locate(parameter)
        if isinstance(kind, DType):
            decl = ir.BufferDecl(name, slot, ir.Access.READ_ONLY, ir.MemoryKind.PUSH, kind)
            arguments[name] = v.Scalar(ir.Load(name), kind)
        else:
            assert kind.element
            read_only = kind.access is ir.Access.READ_ONLY
            memory = ir.MemoryKind.READONLY if read_only else ir.MemoryKind.GLOBAL
            decl = ir.BufferDecl(name, slot, kind.access, memory, kind.element)
            arguments[name] = v.Array(decl, kind.rank)
            if kind.rank != 1:
                body.add(ir.DeclareRank, name, kind.rank)
        body.buffers[name] = decl
    return arguments


def _constant(source: Source, name: str, given: Any) -> Any:
    """A keyword-only parameter's value. Only an annotation such as `fr.f16` converts it."""
    value, annotation = v.from_python(given), None
    with suppress(ProgramError):  # any other annotation is for type checkers, and need not resolve
        annotation = source.annotation(name)
    if value is None or not isinstance(annotation, DType):
        return value
    return v.converted(value, annotation)
