"""What `help()` shows: a docstring for all that is public, public names, and examples that run."""

import builtins
import collections.abc
import doctest
import inspect
import re
import typing

import numpy as np
import numpy.typing
import pytest

import ferrule as fr
from ferrule import llm

# Those that a newcomer looks up first.
NEED_AN_EXAMPLE = [
    *("kernel", "func", "NativeKernel", "Param", "Device", "Tensor", "Event", "Tape", "Binder"),
    *("CommandBuffer", "CommandBuffer.dispatch", "CommandBuffer.capture", "CommandBuffer.explain"),
    *("Tape.replay", "Tape.rebind", "Device.tensor", "Device.from_dlpack", "Device.quantize"),
    *("Device.profile", "shared", "simd_sum", "atomic_add", "ir.Program"),
    *("ops.matmul", "ops.attention", "ops.rms_norm", "ops.sample"),
]
KNOWN_NAMES = {
    name for module in (builtins, typing, collections.abc, numpy.typing) for name in dir(module)
} | {*fr.__all__, *fr.ir.__all__, *llm.__all__}


def members(cls):
    """The public methods and properties that ferrule defines, on the class or on a base."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("ferrule")]
    found = {name: value for base in reversed(bases) for name, value in vars(base).items()}
    for name, value in found.items():
        is_routine = inspect.isroutine(value) or isinstance(value, property)
        if is_routine and not name.startswith("_"):
            yield name, getattr(value, "__func__", value)


def public():
    """Each public object, by its name after `fr.`."""
    objects = {}
    for prefix, module in ("", fr), ("ir.", fr.ir), ("ops.", fr.ops), ("llm.", llm):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) and value.__module__.startswith("ferrule"):
                objects |= {f"{prefix}{name}.{member}": v for member, v in members(value)}
            elif not (inspect.isroutine(value) or inspect.ismodule(value)):
                continue  # a constant or a type alias
            objects[prefix + name] = value
    return objects


PUBLIC = public()


def signatures(value):
    """As `help()` prints them. A class's is that of its constructor."""
    if inspect.ismodule(value):
        return []
    if isinstance(value, property):
        value = value.fget
    elif inspect.isclass(value):
        value = value.__init__
    if hasattr(value, "__nb_signature__"):
        return [overload[0].removeprefix("def ") for overload in value.__nb_signature__]
    return [f"{value.__name__}{inspect.signature(value)}"] if inspect.isfunction(value) else []


def docstring(value):
    """Without the text that nanobind or `dataclass` makes up."""
    if hasattr(value, "__nb_signature__"):
        return "\n\n".join(inspect.cleandoc(o[1]) for o in value.__nb_signature__ if o[1])
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    is_made_up = re.fullmatch(r"\w*(\(.*\)( -> .*)?)?", text or "")
    return "" if is_made_up else inspect.cleandoc(text)


def parameters(signature):
    flat = signature[signature.index("(") + 1 : signature.rindex(")")]
    while "[" in flat:
        flat = re.sub(r"\[[^][]*\]", "", flat)
    return set(re.findall(r"(?:^|, )\**([a-zA-Z]\w*)", flat)) - {"self", "cls"}


def faults(value):
    text = docstring(value)
    if not text:
        yield "has no docstring"
    if inspect.isclass(value) and "._" in value.__module__:
        yield f"reports the module {value.__module__}"
    if inspect.isclass(value) and "Args:" not in text:
        return  # users get one from a method, and do not call its constructor
    for signature in signatures(value):
        # Either under "Args:", or as code in the prose.
        for name in parameters(signature):
            if not re.search(rf"`\**{name}\b|^ +(\**\w+, )*\**{name}[:,]", text, re.MULTILINE):
                yield f"does not describe {name}"
        types = re.sub(r"Literal\[.*?\]", "", signature[signature.index("(") :])
        for name in re.findall(r"[\w.]+", types):
            is_type = name[0].isupper() and "." not in name
            if re.search(r"(^|\.)_\w", name) or (is_type and name not in KNOWN_NAMES):
                yield f"shows the private name {name}"


def test_all_that_is_public_is_documented_with_public_names():
    assert {"Device.zeros", "Tape.replay", "Tensor.nbytes", "ir.If", "ops.add"} <= PUBLIC.keys()
    found = [f"{name} {fault}" for name, value in PUBLIC.items() for fault in faults(value)]
    assert not found, "\n".join(found)


def test_each_kind_of_fault_is_found():
    def vague(x: "_Index", shape: "Shape") -> fr.Tensor:  # noqa: F821
        """Takes `x`."""

    assert sorted(faults(vague)) == [
        "does not describe shape",
        "shows the private name Shape",
        "shows the private name _Index",
    ]
    assert list(faults(property(lambda self: 1))) == ["has no docstring"]


def test_the_main_ones_have_an_example():
    assert [name for name in NEED_AN_EXAMPLE if ">>> " not in docstring(PUBLIC[name])] == []


EXAMPLES = {name: docstring(v) for name, v in PUBLIC.items() if ">>> " in docstring(v)}


@pytest.mark.parametrize("name", ["ferrule", *EXAMPLES])
def test_examples(name, dev, monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_DEVICE", dev.backend)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "np": np, "fr": fr, "dev": dev}
    text, report = EXAMPLES.get(name, fr.__doc__), []
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(
        example, out=report.append
    )
    assert not report, "".join(report)


def test_the_torch_module_is_documented_and_its_example_runs():
    pytest.importorskip("torch")
    import ferrule.torch

    for name in ferrule.torch.__all__:
        function = getattr(ferrule.torch, name)
        assert [fault for fault in faults(function) if "private name" not in fault] == []
    example = doctest.DocTestParser().get_doctest(
        docstring(ferrule.torch.op), {"__name__": "__main__", "fr": fr}, "op", None, None
    )
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
