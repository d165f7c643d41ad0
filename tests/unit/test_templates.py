"""Templates: what `specialize` gives, remembers and refuses. The interpreter runs the kernels."""

import copy
import dataclasses
import enum
import gc
import pickle
import subprocess
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

import ferrule as fr
from ferrule._lang.dispatchable import Origin
from ferrule._lang.kernel import op_kernel
from programs import Case, interpret, python_source


def result(kernel, dtype=np.float32):
    """What a kernel of one array makes of [10]."""
    finished = kernel._for_dtypes([fr.f32 if dtype is np.float32 else fr.i32])
    case = Case(finished.program, [np.array([10], dtype)], (1, 1, 1), (1, 1, 1))
    return interpret(case).args[0][0]


@fr.kernel
def affine(x: fr.InOut[Any], *, SCALE, SHIFT=0):
    """Scales and shifts."""
    x[0] = x[0] * SCALE + SHIFT


def test_the_same_choices_give_the_same_kernel():
    one = affine.specialize(SCALE=2, SHIFT=1, x=fr.f32, workgroup_size=64)
    assert result(one) == 21 and one.program.workgroup_size == (64, 1, 1)
    assert (type(one), one.__name__, one.__doc__) == (fr.Kernel, "affine", "Scales and shifts.")
    assert one is affine.specialize(workgroup_size=[64, 1], x=np.float32, SHIFT=1, SCALE=2)
    partial = affine.specialize(SCALE=5, workgroup_size=64).specialize(SHIFT=1, SCALE=2)
    assert partial._takes_any_dtype and not one._takes_any_dtype
    assert one is partial._for_dtypes([fr.f32]) is one._for_dtypes([fr.f16])
    assert affine.specialize() is affine.specialize(SHIFT=0, checked=1) is affine


def test_equal_constants_of_other_types_or_signs_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Box:
        value: float

    one = enum.IntEnum("Number", "one").one
    numbers = [1, 1.0, True, one, np.int32(1), np.float32(0.0), np.float32(-0.0), 0.0, -0.0, None]
    constants = [*numbers, *((x,) for x in numbers), *map(Box, numbers)]
    assert len({affine.specialize(SCALE=x) for x in constants}) == len(constants)
    assert affine.specialize(SCALE=float("nan")) is affine.specialize(SCALE=float("nan"))


def test_a_kernel_with_defaults_is_translated_at_once():
    @fr.kernel
    def add(x: fr.InOut[fr.f32], *, TABLE=[1, 2], AT: int = 1):  # noqa: B006
        x[0] += TABLE[AT]

    assert [result(k) for k in (add, add.specialize(AT=0), add.specialize(TABLE=(3, 4)))] == [
        12,
        11,
        14,
    ]
    with pytest.raises(fr.ProgramError, match="index 2 is out of range") as caught:
        add.specialize(AT=2)
    assert caught.value.__notes__ == ["  in add.specialize(AT=2)"]
    with pytest.raises(fr.ProgramError, match="index 1 is out of range"):

        @fr.kernel
        def wrong(x: fr.InOut[fr.f32], *, AT=1):
            x[0] = (1,)[AT]


def test_a_dtype_converts_a_constant():
    @fr.kernel
    def add(x: fr.InOut[fr.f32], *, BYTE: fr.u8, OTHER: "Unknown" = 0.5):  # noqa: F821
        x[0] += BYTE + OTHER

    assert result(add.specialize(BYTE=2.9)) == 12.5


def test_a_constant_that_is_named_after_an_option_is_that_option():
    def size(x: fr.InOut[fr.f32], *, workgroup_size, checked):
        x[0] = workgroup_size + checked

    def preferred(x: fr.InOut[fr.f32], *, workgroup_size=32):
        x[0] = workgroup_size

    assert result(fr.kernel(size)) == 257
    assert result(fr.kernel(workgroup_size=64)(size)) == 65
    assert result(fr.kernel(workgroup_size=64)(size).specialize(workgroup_size=8, checked=0)) == 8
    for given, threads in ({}, 32), ({"workgroup_size": 8}, 8), ({"workgroup_size": 256}, 256):
        kernel = fr.kernel(**given)(preferred)
        assert result(kernel) == kernel.program.workgroup_size[0] == threads


def test_any_kernel_takes_options():
    @fr.kernel(checked=False)
    def plain(x: fr.InOut[fr.f32]):
        assert x[0] < 0

    program = plain.specialize(checked=True, index=fr.i64, fast_math=True).program
    assert (program.checked, program.index, program.fast_math) == (True, fr.i64, True)
    assert isinstance(program.entry[-1], fr.ir.Assert)

    bare = fr.Kernel(plain.program, "bare")
    small = bare.specialize(workgroup_size=8)
    assert (small.__name__, small.program.workgroup_size) == ("bare", (8, 1, 1))
    assert small is bare.specialize(workgroup_size=(8,))
    assert small.specialize(workgroup_size=256) is bare
    with pytest.raises(fr.ProgramError, match=r"no other 'index'; choose that in @fr\.kernel"):
        bare.specialize(index=fr.i64)


def test_a_template_sees_its_outer_names_as_they_were():
    kernels, settings, table = [], SimpleNamespace(), [0]
    for n, T in (1, fr.i32), (2, fr.f32):
        settings.n, table[0] = 10 * n, 100 * n

        @fr.func
        def inner():
            return 1000 * n  # noqa: B023

        @fr.func
        def outer(helper=inner):
            return helper()

        @fr.kernel
        def put(x: fr.InOut[Any]):
            half: T = 0.5  # noqa: B023
            x[0] = n + settings.n + table[0] + outer() + half + later  # noqa: B023

        kernels.append(put)
    later = 10000
    assert [result(kernel) for kernel in kernels] == [11111, 12222.5]


class Settings:
    pass


def test_objects_and_helpers_are_seen_as_they_were_however_they_are_reached():
    @fr.func
    def field(owner):
        return owner.n

    kernels, named, listed, given = [], Settings(), [Settings()], Settings()
    for n in 1, 2:
        named.n, listed[0].n, given.inner = n, 10 * n, SimpleNamespace(n=100 * n)

        @fr.func
        def helper():
            return 1000 * n  # noqa: B023

        @fr.kernel
        def put(x: fr.InOut[Any], *, GIVEN, HELPER):
            x[0] = field(named) + listed[0].n + GIVEN.inner.n + HELPER()

        kernels.append(put.specialize(GIVEN=given, HELPER=helper))
    assert [result(kernel) for kernel in kernels] == [1111, 2222]


def test_a_plain_kernel_does_not_keep_what_it_closed_over():
    def define(model):
        @fr.kernel
        def put(x: fr.InOut[fr.f32]):
            x[0] = model.n

        return put

    model = Settings()
    model.n, alive = 3, weakref.ref(model)
    kernel = define(model)
    del model
    gc.collect()
    assert alive() is None and result(kernel.specialize(workgroup_size=8, checked=False)) == 3


def test_an_unpickled_kernel_refuses_an_option_that_shaped_its_code():
    @fr.kernel(checked=False)
    def put(x: fr.InOut[fr.f32], *, workgroup_size):
        assert x[0] > 0
        x[0] = workgroup_size

    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(put))))
    assert loaded.specialize(fast_math=True).program.fast_math
    for option in "workgroup_size", "checked":
        with pytest.raises(fr.ProgramError, match=f"takes fast_math but no other '{option}'"):
            loaded.specialize(**{option: 1})


def test_an_error_in_a_helper_quotes_each_call():
    @fr.func
    def inner(x):
        return x[0.5]

    @fr.func
    def outer(x):
        return inner(x)

    def put(x: fr.InOut[fr.f32]):
        x[0] = outer(x)

    with pytest.raises(fr.ProgramError) as caught:
        fr.kernel(put)
    quoted = [line.strip() for line in str(caught.value).splitlines() if line.startswith("    ")]
    assert quoted == ["return x[0.5]", "return inner(x)", "x[0] = outer(x)"]


@fr.kernel
def fill(value: Any, out: fr.Out[Any, 2], n: fr.i32):
    out[0, n] = value


def test_a_scalar_takes_its_type_from_specialize():
    finished = fill.specialize(value=float)._for_dtypes([None, fr.bf16, None])
    assert [b.element for b in finished.program.buffers] == [fr.f32, fr.bf16, fr.i32]
    assert not fill.specialize(out=fr.f32)._takes_any_dtype


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: affine.program, r"'SCALE' and a type for 'x'; .*\(SCALE=\.\.\., x=fr\.f32\)"),
        (lambda: affine._for_dtypes([fr.f32]), r"constant 'SCALE'; use affine\.specialize\(SCALE="),
        (lambda: affine.specialize(SCAL=1), "no constant 'SCAL'; specialize takes SCALE, SHIFT, x"),
        (lambda: affine.specialize(SCALE=[1]), "'SCALE' is a list .* use a tuple"),
        (lambda: affine.specialize(SCALE=(np.ones(2),)), "cannot be hashed"),
        (lambda: affine.specialize(x=3), "type of 'x': a dtype such as"),
        (lambda: affine.specialize(x=np.float64), "type of 'x': .*not supported"),
        (lambda: affine.specialize(workgroup_size=0), "1 to 1024"),
        (lambda: fill.specialize(n=3), "'n' is an argument .* put it after \\*"),
    ],
)
def test_a_bad_choice_is_refused(misuse, message):
    with pytest.raises(fr.ProgramError, match=message):
        misuse()


@pytest.mark.parametrize(
    ("given", "dtypes", "message"),
    [
        ({}, [None, fr.f32, None], r"type for 'value'.*fill\.specialize\(value=fr\.f32\)"),
        ({"value": int}, [None] * 3, r"only a tensor .*fill\.specialize\(out=fr\.f32\)"),
        ({"value": int}, [], r"no tensors .*fill\.specialize\(out=fr\.f32\)"),
        ({"value": int}, [None, fr.f32], r"takes 3 arguments \(value, out, n\), but got 2"),
    ],
)
def test_a_dispatch_must_give_each_open_type(given, dtypes, message):
    with pytest.raises(fr.BindError, match=message):
        fill.specialize(**given)._for_dtypes(dtypes)


def test_a_templates_signature_is_checked_when_it_is_defined():
    def untyped(x: fr.In[Any], n):
        pass

    with pytest.raises(fr.ProgramError, match="'n' needs a type"):
        fr.kernel(untyped)


def test_pickles_and_copies(tmp_path, monkeypatch):
    source = """\
import typing, ferrule as fr
@fr.kernel
def scale(x: fr.InOut[typing.Any], *, BY):
    x[0] *= BY
"""
    monkeypatch.setitem(sys.modules, "scaling", python_source.load(tmp_path / "scaling.py", source))
    triple = sys.modules["scaling"].scale.specialize(BY=3)
    assert pickle.loads(pickle.dumps(triple)) is triple
    finished = triple.specialize(x=fr.f32)
    stored = pickle.dumps(finished)
    assert b"_imported" not in stored and pickle.loads(stored).program == finished.program
    script = """import pickle, sys
print(pickle.load(sys.stdin.buffer).specialize(x="f32").program.fingerprint().hex())"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps(triple), cwd=tmp_path
    )
    assert printed.decode().strip() == finished.program.fingerprint().hex()

    @fr.kernel
    def local(x: fr.InOut[Any]):
        x[0] = 1

    assert result(copy.deepcopy(local)) == result(copy.copy(local)) == 1
    with pytest.raises(pickle.PicklingError, match="top level of a module, or specialize it"):
        pickle.dumps(local)


def test_an_ops_kernel_is_translated_at_first_use():
    @op_kernel(Origin.ELEMENTWISE_OP, checked=False)
    def _put(x: fr.InOut[fr.f32], *, N=1):
        x[0] = N + later

    later = 2
    other = _put.specialize(N=2)
    assert (result(_put), result(other)) == (3, 4)
    assert (other.__name__, other._origin) == ("put", Origin.ELEMENTWISE_OP)
    assert not other.program.checked


def test_a_kernel_is_indexed_but_is_no_sequence():
    for kernel in affine, fr.NativeKernel("f", [], cpu=""):
        with pytest.raises(TypeError, match="not iterable"):
            list(kernel)
        with pytest.raises(TypeError, match=r"\[threads\]\(\*args\)"):
            kernel()
