"""The backend when Metal is missing, refuses an object, or fails a commit."""

import itertools
import time

import numpy as np
import pytest

import ferrule as fr
from ferrule import _core


@fr.kernel
def increment(x: fr.InOut[fr.i32]):
    x[fr.global_id()] += 1


def work(dev, x):
    cb = dev.command_buffer()
    cb.dispatch(increment, [x], x.size)
    return cb


def native(body):
    source = f"#include <metal_stdlib>\nkernel void k(device int* x [[buffer(0)]]) {{ {body} }}"
    return fr.NativeKernel("k", [fr.InOut[fr.i32]], metal=source, workgroup_size=1)


@pytest.mark.parametrize(
    ("system", "reason"),
    [
        ({"macos": 1306}, "needs macOS 14, and this is Version 13.6"),
        ({"has_gpu": 0}, "no GPU"),
        ({"unified_memory": 0}, "does not share the CPU's memory"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_unfit_mac_says_why_and_another_backend_serves(sim, monkeypatch, system, reason):
    sim.set(**system)
    assert reason in fr.devices()[0].reason
    for call in lambda: fr.Device("metal"), lambda: _core._metal_probe("icbs", 1):
        with pytest.raises(fr.UnavailableError, match=reason):
            call()
    monkeypatch.delenv("FERRULE_DEVICE")
    with fr.Device() as dev:
        assert dev.backend != "metal"


def test_there_is_one_gpu():
    with pytest.raises(fr.UnavailableError, match="no metal:1"):
        fr.Device("metal:1")


@pytest.mark.parametrize(
    ("path", "code", "advice"),
    [
        ("4", 1, "too long or touched invalid.*FERRULE_METAL_MAX_WORK.*AGX_RELAX_CDM"),
        ("4", 3, "did not fit"),
        ("4", 5, "denies"),
        ("4", 6, "MTL_DEBUG_LAYER"),
        ("classic", 1, "MTL_DEBUG_LAYER"),
        ("classic", 2, "too long or touched invalid"),
        ("classic", 3, "touched invalid memory"),
        ("classic", 4, "denies"),
        ("classic", 8, "did not fit"),
    ],
    indirect=["path"],
)
def test_a_fault_reaches_everyone(path, sim, code, advice):
    with fr.Device() as dev:
        x, event, heard = dev.zeros(4, fr.i32), dev.event(), []
        buffers = [work(dev, x) for _ in range(3)]
        buffers[2].signal_event(event, 1)
        sim.set(hold=1, fail_commit=2, failure_code=code)
        sim.set(feedback_delay_us=2000)
        good, *failed = (cb.commit_then(heard.append) for cb in buffers)
        sim.set(hold=0)
        for wait in *(pending.wait for pending in failed), lambda: event.wait(1), x.numpy:
            with pytest.raises(fr.DeviceLostError, match=f"code {code}.*{advice}"):
                wait()
        assert len(heard) == 3 and [type(e) for e in heard[1:]] == [fr.DeviceLostError] * 2
        assert good.done
        with pytest.raises(fr.DeviceLostError):
            dev.zeros(1)


def test_success_waits_for_late_feedback(path, dev, sim):
    cb = work(dev, dev.zeros(4, fr.i32))
    sim.set(feedback_delay_us=300_000)
    start, submitted = time.monotonic(), cb.commit()
    with pytest.raises(TimeoutError):
        submitted.wait(0.001)
    submitted.wait()
    assert time.monotonic() - start >= 0.3


def test_a_stray_store_loses_the_device(path):
    with fr.Device() as dev:
        cb = dev.command_buffer()
        cb.dispatch_groups(native("x[1024] = 1;"), [dev.zeros(1024, fr.i32)], 1)
        with pytest.raises(fr.DeviceLostError, match="page fault"):
            cb.commit().wait()


def everything(path):
    with fr.Device() as dev:
        x = dev.native_tensor(4, fr.i32) if path == "4" else dev.zeros(4, fr.i32)
        y = dev.from_dlpack(np.zeros(4, np.int32))
        icb = dev.indirect_command_buffer(1)
        icb.set(0, increment, [x], 1, 4)
        work(dev, x).capture().replay().wait()
        cb = work(dev, y)
        with cb.binder() as b:
            b.execute_icb(icb, 0, 1)
        cb.commit().wait()
        with dev.profile():
            work(dev, x).commit().wait()
        assert (x.numpy().tolist(), y.numpy().tolist()) == ([3] * 4, [1] * 4)


def test_metal_may_refuse_any_one_object(path, sim):
    before, refusals = sim.settle(0), set()
    for n in itertools.count(1):
        sim.set(refuse_object=n)
        try:
            everything(path)
        except (fr.OutOfMemoryError, fr.UnavailableError, BufferError) as error:
            refusals.add(str(error))
        assert sim.settle(before) == before, f"refusing object {n} leaks"
        if sim["refuse_object"]:
            break
    assert len(refusals) >= {"4": 12, "classic": 6}[path]


def test_the_working_set_is_not_exceeded(path, sim):
    sim.set(memory_mib=64)
    with fr.Device() as dev:
        kept = dev.buffer(40 << 20)
        with pytest.raises(fr.OutOfMemoryError, match=r"of the GPU's 67108864 are in use"):
            dev.buffer(40 << 20)
        with pytest.raises(BufferError, match=r"of the GPU's 67108864 are in use"):
            dev.from_dlpack(np.zeros(40 << 20, np.uint8))
        del kept
        for _ in range(20):  # freed memory that still waits for a residency commit must count
            assert len([dev.buffer(12 << 20) for _ in range(5)]) == 5


def test_another_simd_width_is_refused(path, dev, sim):
    @fr.kernel(workgroup_size=32)
    def total(x: fr.InOut[fr.i32]):
        x[0] = fr.simd_sum(x[0])

    sim.set(simd_width=16)
    with pytest.raises(fr.CompileError, match=r"SIMD groups of 16.*needs 32"):
        dev.pipeline(total)


@pytest.mark.parametrize(
    "body",
    [
        "int* p = x;",
        "threadgroup int* p = x;",
        "constant int* p = x;",
        "*(threadgroup int*)x = 0;",
        "double d = 0;",
        "x[0] = metal::simd_sum(1l);",
        "float4 v = int4(1);",
        "x[0] = as_type<int>(half(1));",
    ],
)
def test_what_msl_forbids_does_not_compile(path, dev, body):
    with pytest.raises(fr.CompileError, match="error"):
        dev.pipeline(native(body))


def test_threadgroup_memory_that_only_metal_can_count(path, dev):
    source = """kernel void k(threadgroup int* sized [[threadgroup(0)]]) {
        threadgroup int fixed[4096];
        fixed[0] = sized[0] = 1;
    }"""
    kernel = fr.NativeKernel("k", [], metal=source, workgroup_size=1, dynamic_shared=1)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(kernel, [], 1, threadgroup_memory=[16384])
        with pytest.raises(fr.DispatchError, match="32768"):
            cb.dispatch_groups(kernel, [], 1, threadgroup_memory=[16385])


def test_a_missing_entry_is_named(path, dev):
    with pytest.raises(fr.CompileError, match="no kernel absent"):
        dev.pipeline(fr.NativeKernel("absent", [], metal="kernel void present() {}"))


@pytest.mark.parametrize(
    ("macos", "has"), [(2600, "INT8"), (2604, "INT8 INT4"), (2700, "INT8 INT4 FP8_E8M0")]
)
def test_native_types_follow_macos_and_matmul_does_not(dev, sim, macos, has):
    sim.set(macos=macos)
    for qdtype, ready in dev.quant_readiness().items():
        assert ready.native_tensor == (qdtype.name in has.split())
        if not ready.native_tensor:
            with pytest.raises(fr.UnavailableError, match=r"needs macOS 2.*this is Version 26"):
                dev.tensor_support((4, 256), qdtype)
        w, out = dev.quantize(np.ones((4, 32)), qdtype), dev.empty(4)
        with dev.command_buffer() as cb:
            fr.ops.matmul(cb, dev.tensor(np.ones(32)), w, out)
        np.testing.assert_allclose(out, w.dequantize().sum(-1))
