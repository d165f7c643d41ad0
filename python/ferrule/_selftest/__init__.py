"""`python -m ferrule selftest`: tries each feature against NumPy, and prints a report."""

import platform
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np

import ferrule as fr
from ferrule._runtime import verdicts
from ferrule._selftest import compiler_bugs, figures, language, model, probes, runtime
from ferrule._selftest.check import Check

CHECKS = [*runtime.CHECKS, *language.CHECKS, *compiler_bugs.CHECKS, *model.CHECKS]


def run(device: str | None, probe_seconds: float) -> bool:
    """Prints the report, and returns whether every check passed. Metal's probes cannot fail it."""
    verdicts.reads_cache = False
    with fr.Device(device) as dev:
        backend, name, needs_probes = dev.backend, dev.name, dev._traits.needs_probes
        runs_metal4 = dev._path == "4"
    print(f"ferrule {fr.__version__} on {backend}: {name}")
    print(f"{platform.platform()}, Python {platform.python_version()}, NumPy {np.__version__}")

    print("\nChecks")
    failures = sum(not _passes(check, device) for check in CHECKS)
    if needs_probes:
        print(f"  {_trials()}")
    if "stand-in" in name:
        print("\nSpeed of the stand-in, which says nothing about any GPU")
    else:
        print("\nSpeed")
    failures += sum(not _passes(figure, device) for figure in figures.CHECKS)
    # The probes come last, since a probe may hang or fault the GPU.
    if runs_metal4 and probe_seconds:
        print("\nOpen questions about Metal 4; ferrule relies on none of the answers")
        for question, answer in probes.answers(probe_seconds):
            print(f"  {question}\n{textwrap.indent(answer, '      ')}", flush=True)

    total = len(CHECKS) + len(figures.CHECKS)
    print(f"\n{failures} of {total} checks FAILED" if failures else f"\nAll {total} checks passed")
    return not failures


def _trials() -> str:
    """How many trials passed, and why each of the others failed. What fails is not used."""
    failures = [(trial.subject, why) for trial, why in verdicts.known.items() if why]
    total = len(verdicts.known)
    reasons = sorted({f"\n      {subject}: {why[:400]}" for subject, why in failures})
    return f"{total - len(failures)} of {total} trials passed" + "".join(reasons)


def _passes(check: Check, device: str | None) -> bool:
    """Runs one check on a new device, prints its line of the report, and says whether it passed."""
    # Print the name before running the check, so that a crash or a hang shows which check it was.
    print(f"  {check.__name__.replace('_', ' '):28}", end="", flush=True)
    start = time.perf_counter()
    try:
        with fr.Device(device) as dev:  # a new device, so that a fault fails only this check
            note = check(dev)
            dev.synchronize()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next((f for f in frames if f.name == check.__name__), frames[-1])
        print(f"FAILED at {Path(place.filename).name}:{place.lineno}")
        print(textwrap.indent(f"{type(error).__name__}: {error}", "      "))
        return False
    print(f"ok {time.perf_counter() - start:5.1f} s  {note or ''}".rstrip())
    return True
