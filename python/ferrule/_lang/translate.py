"""From a kernel function to a validated `Program`."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, i32
from ferrule._lang import values as v
from ferrule._lang.annotations import ArrayType, scalar_type
from ferrule._lang.body import Body
from ferrule._lang.plan import Plan
from ferrule._lang.source import Source
from ferrule._lang.statements import Call
from ferrule._lang.unrolling import BUDGET, Survey, Unroller
from ferrule.errors import ProgramError
from ferrule.ir._layout import check_rank
from ferrule.ir._nodes import error_at


@dataclass(frozen=True)
class Options:
    workgroup_size: tuple[int, int, int] = (256, 1, 1)
    checked: bool = True
    fast_math: bool = False
    index: DType = i32


def parameter_type(annotation: object) -> ArrayType | DType:
    if isinstance(annotation, ArrayType):
        return annotation
    if dtype := scalar_type(annotation):
        return dtype
    raise ProgramError(
        f"a parameter's type must be fr.In[T], fr.Out[T], fr.InOut[T] or a scalar type such as "
        f"fr.f32, not {annotation!r}"
    )


def translate(
    source: Source, options: Options, given: Mapping[str, Any] | None = None
) -> ir.Program:
    """`given` makes a template concrete: it has the element type of each `In[Any]` parameter, and
    the value of each keyword-only one."""
    plan, definition = Plan(), source.locate(source.tree)
    while True:
        body = Body(options.index, plan)
        body.location = definition
        try:
            _translate_body(body, source, given or {})
            if not plan.outdated:
                return _program(body, options)
        except ProgramError as error:
            if not plan.revise():
                raise error if "\n" in str(error) else error_at(definition, str(error)) from None
        except RecursionError:
            raise error_at(body.location, "this is nested too deeply; split it up") from None
        else:
            plan.revise()


def _translate_body(body: Body, source: Source, given: Mapping[str, Any]) -> None:
    try:
        Call(body, source).run(_parameters(body, source, source.tree.args, given))
    except ProgramError as error:
        raise error_at(body.location, str(error)) from None


def _program(body: Body, options: Options) -> ir.Program:
    def validated(entry: Sequence[ir.Stmt]) -> ir.Program:
        program = ir.Program(
            tuple(body.buffers.values()),
            options.workgroup_size,
            tuple(entry),
            checked=options.checked,
            fast_math=options.fast_math,
            index=options.index,
        )
        program.validate()
        return program

    if not body.picks and all(b.kind is not ir.MemoryKind.LOCAL for b in body.buffers.values()):
        return validated(body.statements)
    survey, rolled, buffers = Survey(body), body.statements, dict(body.buffers)
    chosen = survey.choose(BUDGET)
    try:
        return validated(Unroller(body, survey.assigned, chosen).entry(rolled))
    except ProgramError:
        # Registers take no local memory, and only they can be seen to agree at a barrier.
        if (more := survey.choose(16 * BUDGET)) == chosen:
            raise
    body.buffers = buffers
    return validated(Unroller(body, survey.assigned, more).entry(rolled))


def _parameters(
    body: Body, source: Source, declared: ast.arguments, given: Mapping[str, Any]
) -> dict[str, Any]:
    arguments = {a.arg: v.from_python(given[a.arg]) for a in declared.kwonlyargs if a.arg in given}
    if (
        declared.vararg
        or declared.kwarg
        or declared.defaults
        or declared.kwonlyargs[len(arguments) :]
    ):
        raise ProgramError("a kernel's parameters must be positional, with no defaults")
    for slot, parameter in enumerate(declared.posonlyargs + declared.args):
        name = parameter.arg
        body.location = source.locate(parameter)
        if parameter.annotation is None:
            raise ProgramError(f"parameter {name!r} needs a type, such as fr.In[fr.f32] or fr.i32")
        annotation = source.annotation(name)
        kind = parameter_type(given.get(name) if annotation is Any else annotation)
        if isinstance(kind, DType):
            decl = ir.BufferDecl(name, slot, ir.Access.READ_ONLY, ir.MemoryKind.PUSH, kind)
            arguments[name] = v.Scalar(ir.Load(name), kind)
        else:
            element = kind.element or given.get(name)
            if element is None:
                raise ProgramError(f"parameter {name!r} needs an element type, such as fr.f32")
            read_only = kind.access is ir.Access.READ_ONLY
            memory = ir.MemoryKind.READONLY if read_only else ir.MemoryKind.GLOBAL
            decl = ir.BufferDecl(name, slot, kind.access, memory, element)
            arguments[name] = v.Array(decl, kind.rank)
            if kind.rank != 1:
                check_rank(name, kind.rank)
                body.add(ir.DeclareRank, name, kind.rank)
        body.buffers[name] = decl
    return arguments
