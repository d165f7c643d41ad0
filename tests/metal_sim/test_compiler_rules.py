"""The stand-in's compiler has the rules and the reported bugs of Apple's, which the emitter avoids.

Each case is a check of the selftest. Here it must fail once the emitter's precaution is gone.
"""

import pytest

import ferrule as fr
from ferrule._compile.emit.metal.source import MetalPrinter
from ferrule._compile.emit.printer import ThreadPrinter
from ferrule._selftest import compiler_bugs


@pytest.mark.parametrize(
    ("check", "precaution", "complaint"),
    [
        (compiler_bugs.loops_with_no_counter, "_endless_loop", "no counter can crash"),
        (compiler_bugs.stores_in_a_loop, "_access_suffix", "may not see its own stores"),
    ],
)
def test_a_loop_without_its_precaution_is_refused(
    path, sim, monkeypatch, check, precaution, complaint
):
    monkeypatch.setattr(MetalPrinter, precaution, getattr(ThreadPrinter, precaution))
    with fr.Device() as dev, pytest.raises(fr.CompileError, match=complaint):
        check(dev)


def test_only_an_array_that_one_loop_loads_and_stores_is_coherent(dev):
    @fr.kernel
    def scan(x: fr.InOut[fr.i32], y: fr.InOut[fr.i32], z: fr.InOut[fr.i32]):
        z[0] += 1
        if len(x) > 1:
            for k in range(1, len(x)):
                x[k] += x[k - 1] + y[k]
                z[k] = k
        y[0] = 0

    body = dev.pipeline(scan).source.partition("fr_main")[2]
    assert [name for name in ("a0_x", "a1_y", "a2_z") if f"_coherent({name}" in body] == ["a0_x"]
    assert "a0_x[" not in body


def native(source, *signature):
    return fr.NativeKernel("k", list(signature), metal=source, workgroup_size=1)


def test_buffer_arguments_are_assumed_not_to_overlap(path, dev):
    source = """kernel void k(device const int* x [[buffer(0)]], device int* y [[buffer(1)]]) {
        y[0] = x[0] + 1;
        y[1] = x[0];
    }"""
    t = dev.tensor([5, 0], fr.i32)
    native(source, fr.In[fr.i32], fr.InOut[fr.i32])[1](t, t)
    assert t.tolist() == [6, 5]
    compiler_bugs.aliased_arguments(dev)


@pytest.mark.parametrize(
    ("pragma", "fuses"), [("", True), ("#pragma METAL fp contract(off)", False)]
)
def test_safe_math_fuses_within_a_statement(dev, pragma, fuses):
    source = pragma + "\nkernel void k(device float* x [[buffer(0)]]) { *x = *x * *x - 1.0f; }"
    x = dev.tensor([1 + 2**-13])
    native(source, fr.InOut[fr.f32])[1](x)
    assert x.item() == 2**-12 + fuses * 2**-26


@pytest.mark.parametrize(
    "body", ["if constexpr (true) {}", "coherent(device) device int* p = x;"], ids=["c++17", "3.2"]
)
def test_language_3_1_lacks_what_came_later(path, dev, body):
    kernel = native(f"kernel void k(device int* x [[buffer(0)]]) {{ {body} }}", fr.InOut[fr.i32])
    if path == "4":
        assert dev.pipeline(kernel).name == "k"
    else:
        with pytest.raises(fr.CompileError, match="error"):
            dev.pipeline(kernel)


def test_an_operands_type_may_not_have_an_address_space(dev):
    source = "// op.get_destination_cooperative_tensor<decltype(a), B, float>()\nkernel void k() {}"
    with pytest.raises(fr.CompileError, match="address space"):
        dev.pipeline(native(source))
