"""What `assert` and `print` translate to. The reference interpreter runs the result."""

import textwrap

import numpy as np
import pytest

import ferrule as fr
from ferrule import ir
from ferrule.ir._walk import nodes
from programs import Case, interpret, python_source


def run(kernel, *args):
    return interpret(Case(kernel.program, list(args), (1, 1, 1), (1, 1, 1)))


def found(kernel, kind):
    return [node for node in nodes(kernel.program.entry) if isinstance(node, kind)]


MODULE = """\
import ferrule as fr
WIDTH, NAMES = 7, ["a", ("b", 2)]

def show(text):
    print("shown:", text)

def body(n, r, big):
{lines}

in_python, show_in_python, show = body, show, fr.func(show)
body = fr.func(body)

@fr.kernel
def k(n: fr.i32, r: fr.f32, big: fr.u64):
    body(n, r, int(big))
"""


@pytest.mark.parametrize(
    "lines",
    [
        "print()",
        "print('text', 1, 2.5, None, True, fr.f16, (1, 'a'), (), NAMES)",
        "print(n, r, big, n > 0, n < 0)",
        "print((n,), (n, (r, 'a')), *(n, r))",
        "print(n, r, sep=', ', end='!\\n', flush=True, file=None)",
        "print(n, r, sep=None, end=None)",
        "print('', n, '', sep='|')",
        "print(f'{n}\\n', end='')\nprint(end='')",
        "print('{}', '{0!r} }{', f'{{{n}}}', sep='{')",
        "print('100%s \\\\ \"\\0\u00e9')",
        "print(f'{n:5d}|{n:<5}|{n:#x}|{big:,}|{r:.3f}|{r:+e}|{r:.0%}|{n > 0:d}|{n:.1f}')",
        "print(f'{r:{WIDTH}.{WIDTH - 5}f} {WIDTH:03} {NAMES[0]:>3}')",
        "print(f'{n=} {r = :.1f} {n + 1=!s} {n!r} {NAMES[0]!r:>5} {NAMES[0]=}')",
        "print(f\"<{f'{n}'}>\")",
        "print('%d of %s' % (3, 'x'), '{:.1f}'.format(2), str(WIDTH) + repr('a'))",
        "text = f'n was {n}'\nif r > 0:\n    n += 1\nshow(text)\nshow(n)",
        "if r > 0:\n    n += 1\ntext = f'{n}'\nif r > 0:\n    n += 1\nprint(text, n)",
        "a = b = None\nif r > 0:\n    a = n\nif r < 0:\n    b = n\nprint(a, b, f'{a:3} {b}')",
        "for j in range(3):\n    print(j, (5, 6, 7)[j], f'{n:{j + 3}}', ('a', 'b', 'c')[j])",
        "for j in range(-n):\n    if j == 1:\n        continue\n    print(j, (n, 6, 7)[j])",
        "k = 0\nif k:\n    print('a dry run')\nprint(k)",
    ],
)
def test_print_reads_as_pythons(tmp_path, capsys, lines):
    source = MODULE.format(lines=textwrap.indent(lines, "    "))
    module = python_source.load(tmp_path / "a.py", source)
    module.show = module.show_in_python
    module.in_python(-3, 1.25, 2**64 - 1)
    printed = run(module.k, np.int32(-3), np.float32(1.25), np.uint64(2**64 - 1)).printed
    assert printed == capsys.readouterr().out


def test_print_takes_vectors_shapes_and_typed_constants():
    tenth = np.float32(0.1)

    @fr.kernel
    def show(x: fr.In[fr.f16, 2]):
        pair = fr.load(x, (0, 1), 2)
        print(pair, f"{pair:.2f}", *pair, x.shape, x.dtype, tenth, fr.local(fr.u8, (2, 3)).shape)

    printed = run(show, np.array([[0, 1.5, 2]], np.float16)).printed
    assert printed == "(1.5, 2.0) (1.50, 2.00) 1.5 2.0 (1, 3) f16 0.1 (2, 3)\n"


def test_print_keeps_each_values_type():
    dtypes = (fr.bool_, fr.i8, fr.u16, fr.i64, fr.u64, fr.f16, fr.bf16, fr.f32)

    @fr.kernel
    def show(n: fr.i32):
        for j in range(len(dtypes)):
            print(dtypes[j](n))

    assert [x.dtypes for x in ir.lower_for_emit(show.program).formats] == [(t,) for t in dtypes]


def test_an_assertion_has_its_message_and_line():
    limit = 4

    @fr.func
    def check(value, what):
        assert value < limit, f"{what} is below {limit:02} {{}}"

    @fr.kernel
    def checks(x: fr.In[fr.i32]):
        assert x[0]
        check(x[1], "x[1]")
        assert limit > 0, "always true"
        assert x[2] != 1, limit

    assert [s.message for s in found(checks, ir.Assert)] == ["", "x[1] is below 04 {}", "4"]
    assert found(checks, ir.Assert)[1].location.text.startswith("assert value < limit")
    for values, fails in ([1, 3, 0], False), ([0, 3, 0], True), ([1, 4, 0], True):
        assert run(checks, np.array(values, np.int32)).faulted == fails


def test_a_false_constant_fails_only_if_it_is_reached():
    @fr.kernel
    def checks(n: fr.i32):
        if n:
            assert False, "unreachable"  # noqa: B011

    assert [run(checks, np.int32(n)).faulted for n in (0, 1)] == [False, True]


def test_an_unchecked_kernel_has_nothing_of_an_assertion():
    @fr.kernel(checked=False)
    def checks(x: fr.In[fr.i32]):
        assert fr.simd_sum(x[99]) > 0, "text"

    assert checks.program.entry == ()


def test_a_side_with_an_assertion_or_a_print_is_not_speculated():
    @fr.func
    def asserted(n):
        assert n > 0
        return n

    @fr.func
    def printed(n):
        print(n)
        return n

    @fr.kernel
    def choose(n: fr.i32, out: fr.Out[fr.i32]):
        pair = n, n + 1
        for j in range(2):  # the unroller also turns branches into selects
            out[j] = asserted(pair[j]) if pair[j] > 0 else 7
            out[j] += printed(pair[j]) if pair[j] > 0 else 7

    outcome = run(choose, np.int32(0), np.zeros(2, np.int32))
    assert (outcome.faulted, outcome.printed, outcome.args[1].tolist()) == (False, "1\n", [14, 2])


def test_an_index_in_an_assertion_or_a_print_is_unrolled():
    @fr.kernel
    def checks(x: fr.In[fr.f32]):
        four = fr.load(x, 0, 4)
        for j in range(4):
            assert j < 4
            assert four[j] >= 0
        for j in range(4):
            print(four[j])

    assert len(found(checks, ir.Assert)) == len(found(checks, ir.Print)) == 4
    assert len(checks.program.buffers) == 1
