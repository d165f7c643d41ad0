"""Barriers. The gangs of a workgroup are coroutines that take turns on one worker thread.

At a barrier a gang saves its live variables and pauses. The entry resumes that gang once every
other gang has had a turn. These C names belong to this file alone:

    gangs        a `struct FrGang` for each gang of the workgroup
    saved        the running gang's struct
    .resume      where the gang goes on: 0 at the start, N + 1 after barrier N, -1 once it has ended
    .atN         the variables that the gang saved at barrier N
    waiting      whether a gang paused in this round, so that another round is needed
    any_faulted  nonzero once a lane of any gang has failed a check
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function
from ferrule._compile.emit.cpu.plan import Plan
from ferrule._compile.emit.writer import Writer

STRUCT, ARRAY = "struct FrGang", "gangs"


def declare_struct(plan: Plan, out: Writer) -> None:
    with out.braces(STRUCT, ";"):
        with out.braces("union", ";"):
            for number, variables in plan.saved.items():
                fields = "".join(f"{c_type} {name}; " for name, c_type in variables)
                out.line(f"struct {{ {fields}}} at{number};")
        out.line("int resume;")


@contextmanager
def taking_turns(plan: Plan, code: Function, each_gang: str) -> Iterator[None]:
    """Runs the code that is printed inside for each gang, in rounds, until no gang pauses.

    `each_gang` is the head of a loop over the workgroup's gangs.
    """
    code.line(f"for (int g = 0; g < {plan.gangs}; ++g) {ARRAY}[g].resume = 0;")
    code.line("u32 any_faulted = 0;")
    with code.braces("for (bool waiting = true; waiting;)"):
        code.line("waiting = false;")
        with code.braces(each_gang):
            code.line(f"{STRUCT}* const saved = {ARRAY} + {names.THREAD} / FR_GANG;")
            yield
            faulted = code.ref(names.FAULTED)
            code.line(f"saved->resume = -1, any_faulted |= {faulted}; continue;")
            code.label("paused")
            code.line(f"waiting = true, any_faulted |= {faulted}; continue;")
            code.label("resume")
            # A gang that has faulted leaves any loop that `ends_on_fault`. Other gangs must too,
            # or they could spin for ever on a store that the faulted gang will not make.
            code.assign(faulted, "any_faulted ? FR_ALL : 0")
            with code.braces("switch (saved->resume)"):
                for number in plan.saved:
                    code.line(f"case {number + 1}: goto resume{number};")


def resume_if_started(code: Function) -> None:
    """Comes before the kernel's body, inside `taking_turns`."""
    code.line("if (saved->resume) goto resume;")


def pause(plan: Plan, code: Function, number: int) -> None:
    """A barrier in the masked copy."""
    slots = {f"saved->at{number}.{v.name}": code.ref(v) for v in plan.saved[number]}
    code.label(f"pause{number}")
    for slot, variable in slots.items():
        code.assign(slot, variable)
    code.line(f"saved->resume = {number + 1}; goto paused;")
    code.label(f"resume{number}")
    for slot, variable in slots.items():
        code.assign(variable, slot)


def go_to_pause(code: Function, number: int) -> None:
    """A barrier in the unmasked copy, which borrows the masked copy's code to save and restore."""
    code.line(f"{code.ref(names.FAULTED)} = 0; goto pause{number};")
