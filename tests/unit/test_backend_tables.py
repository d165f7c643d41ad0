"""What differs between backends is in tables: `TRAITS`, and the ops' planners."""

import ast

import pytest

import ferrule as fr
from ferrule._compile.sources import PACKAGE
from ferrule._compile.traits import TRAITS
from ferrule.ops import _choice
from ferrule.ops._operands import Operands
from ferrule.ops._plans import Plan
from impostor import Impostor

TABLES = {k: v for k, v in vars(_choice).items() if k.isupper() and isinstance(v, dict)}


def is_backend_name(node):
    """A literal such as "cuda" or "cuda:1", or a literal collection that has one."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_backend_name, node.elts))
    return isinstance(node, ast.Constant) and str(node.value).partition(":")[0] in TRAITS


def compared(node):
    match node:
        case ast.Compare(ast.Attribute(ast.Attribute(attr="device"), "type")):
            return []  # a torch device's type, which has names of its own
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.MatchValue(value):
            return [value]
        case ast.Call(ast.Attribute(attr="startswith" | "endswith"), arguments):
            return arguments
    return []


def name_tests(source):
    """The lines that compare something with a backend's name."""
    nodes = ast.walk(ast.parse(source))
    return [node.lineno for node in nodes if any(map(is_backend_name, compared(node)))]


def test_no_module_tests_a_backends_name():
    paths = sorted(PACKAGE.rglob("[!.]*.py"))
    assert PACKAGE / "ops/_attention.py" in paths
    found = [f"{path}:{line}" for path in paths for line in name_tests(path.read_text("utf-8"))]
    assert not found, "add a field to Traits instead:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        'dev.backend == "cpu"',
        '"metal" != name',
        'backend not in ("cuda", "metal")',
        'backend.startswith("cuda:")',
        'match backend:\n case "tpu" | "cpu": pass',
    ],
)
def test_each_way_to_test_a_name_is_found(source):
    assert name_tests(source)


def test_the_native_module_refuses_an_unknown_backend():
    with pytest.raises(fr.UnavailableError, match="no backend 'tpu'"):
        fr._core.Device("tpu", 0, None, 0, "")


@pytest.mark.parametrize("operation", TABLES)
def test_each_operation_lists_every_backend_and_refuses_another(operation):
    table = TABLES[operation]
    assert table.keys() == TRAITS.keys()
    with Impostor("tpu", "") as dev:
        for tuned in True, False:
            with pytest.raises(KeyError, match="tpu"):
                _choice.tuned_on(Plan("op", dev, tuned, Operands([])), table)


@pytest.mark.parametrize(
    ("backend", "target", "tuned"),
    [
        ("cpu", "avx2", ("matvec_vectors", "matmul")),
        ("cuda", "sm_80", ("matvec_streamed", "matmul")),
    ],
)
def test_tuned_kernels_are_chosen_unless_turned_off(backend, target, tuned, monkeypatch):
    with Impostor(backend, target) as dev:
        for setting, expected in ("1", tuned), ("0", ("matvec", "matmul")):
            monkeypatch.setenv("FERRULE_TUNED", setting)
            readiness = dev.quant_readiness()[fr.QuantDType.INT8]
            assert (readiness.decode_kernel, readiness.prefill_kernel) == expected
