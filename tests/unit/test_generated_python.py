"""Generated Python, translated and then interpreted, gives what CPython gives."""

import random
import re

import pytest

import ferrule as fr
from programs import Case, interpret, python_source, seeds

pytestmark = pytest.mark.slow


def interpreted(kernel, args):
    grid = python_source.THREADS, 1, 1
    outcome = interpret(Case(kernel.program, args, grid, grid))
    assert not outcome.faulted
    return outcome.args[-1].tolist()


def test_generated_kernels_are_accepted_and_give_what_python_gives(tmp_path):
    for seed in seeds(150):
        source, args = python_source.module(seed), python_source.arguments(seed)
        kernel = python_source.load(tmp_path / f"m{seed}.py", source).make()
        assert interpreted(kernel, args) == python_source.in_cpython(source, args), f"seed {seed}"


def test_an_edit_after_the_import_never_reaches_a_generated_kernel(tmp_path):
    refused = 0
    for seed in seeds(20):
        source, args = python_source.module(seed), python_source.arguments(seed)
        module = python_source.load(path := tmp_path / f"m{seed}.py", source)
        digits = re.compile(r"(?<= )[1-8]").finditer(source, source.index("def main"))
        digit = random.Random(seed).choice(list(digits))
        path.write_text(f"{source[: digit.start()]}{int(digit[0]) + 1}{source[digit.end() :]}")
        try:
            kernel = module.make()
        except fr.ProgramError as error:
            assert "as it was imported" in str(error)
            refused += 1
            continue
        assert interpreted(kernel, args) == python_source.in_cpython(source, args), f"seed {seed}"
    assert refused
