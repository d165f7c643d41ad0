"""The choice between Metal 4, classic Metal and the CPU, and what trials remember."""

import runpy
import subprocess
import sys
import time

import numpy as np
import pytest

import ferrule as fr
from common import bump, child, passes, run, u32, values
from ferrule._compile import cache
from ferrule._runtime import verdicts

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def first_run(sim, monkeypatch):
    monkeypatch.delenv("FERRULE_DEVICE")
    verdicts.known.clear()


def default_device():
    """The end of the default device's name, once it has run a kernel."""
    with fr.Device() as dev:
        x = u32(dev, [1])
        run(dev, bump, [x], 1)
        assert values(x) == [2]
        return dev.name.rpartition(", ")[2] if dev.backend == "metal" else "another backend"


@pytest.mark.parametrize(
    ("mac", "chosen", "lack"),
    [
        ({}, "Metal 4", None),
        ({"macos": 1400}, "classic Metal", "Metal 4 needs macOS 26, and this is Version 14.0"),
        ({"has_metal4": 0, "gpu_cores": 0}, "classic Metal", "lacks Metal 4"),
    ],
)
def test_the_best_path_that_a_mac_has(sim, monkeypatch, mac, chosen, lack):
    sim.set(**mac)
    assert default_device() == chosen and fr.devices()[0].name.endswith(chosen)
    monkeypatch.setenv("FERRULE_METAL", "classic")
    assert default_device() == "classic Metal"
    monkeypatch.setenv("FERRULE_METAL", "4")
    if lack:
        with pytest.raises(fr.UnavailableError, match=f"{lack}.*unset FERRULE_METAL"):
            fr.Device("metal")
    else:
        assert default_device() == "Metal 4"


def test_info_names_the_path(path):
    report = subprocess.check_output([sys.executable, "-m", "ferrule", "info"], text=True)
    assert {"4": "), Metal 4\n", "classic": "), classic Metal\n"}[path] in report


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FERRULE_METAL", "3", "'3'; it must be 4 or classic"),
        *(("FERRULE_METAL_MAX_WORK", v, f"'{v}'.*1e5 to 1e18") for v in ("5", "1e9x", "nan")),
    ],
)
def test_a_bad_setting_is_an_error_and_no_fallback(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(fr.DispatchError, match=f"{variable} is {message}"):
        fr.Device()


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ({"broken_metal4": 1}, "wrong result"),
        ({"fail_commit": 2}, "injected fault"),
        ({"refuse_object": 1}, "could not create"),
    ],
)
def test_classic_metal_takes_over_from_a_metal_4_that_fails(sim, trouble, why):
    sim.set(**trouble)
    with pytest.warns(RuntimeWarning, match=f"Metal 4 failed.*classic Metal takes.*{why}") as heard:
        assert default_device() == default_device() == "classic Metal"
    assert len(heard) == 1


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ({"broken_metal4": 1, "broken_classic": 1}, "wrong result"),
        ({"has_compiler": 0}, "service cannot be reached"),
        ({"simd_width": 16}, "SIMD groups of 16"),
    ],
)
def test_the_cpu_takes_over_from_a_metal_that_cannot_start(sim, trouble, why):
    sim.set(**trouble)
    with pytest.warns(RuntimeWarning) as heard:
        assert default_device() == "another backend"
    assert "Metal cannot start" in str(heard[-1].message) and why in fr.devices()[0].reason
    with pytest.raises(
        fr.UnavailableError, match=f"(?s)Metal 4 failed.*classic Metal failed.*{why}"
    ):
        fr.Device("metal")


def test_a_named_path_that_cannot_compile_is_unavailable_too(path, sim):
    sim.set(has_compiler=0)
    with pytest.raises(fr.UnavailableError, match="service cannot be reached"):
        fr.Device("metal")
    with pytest.warns(RuntimeWarning, match="Metal cannot start"):
        assert default_device() == "another backend"


PRODUCTS = """
    import ctypes
    with fr.Device() as dev, dev.command_buffer() as cb:
        for rows in 1, 16:
            fr.ops.matmul(cb, dev.ones((rows, 64)), dev.ones((8, 64)), dev.empty((rows, 8)))
    print(dev.name.rpartition(", ")[2], ctypes.CDLL(fr._core.__file__).metal_sim_get(b"commits"))
"""


def later_process(settings=""):
    """Its path, whether it ran any trial, and its warnings. Its own work is five commits."""
    result = child("metal", PRODUCTS, METAL_SIM=settings)
    path, commits = result.stdout.rsplit(maxsplit=1)
    return path, int(commits) > 5, result.stderr


def test_verdicts_last_until_macos_changes_or_the_cache_is_cleared():
    assert later_process() == ("Metal 4", True, "")
    assert later_process() == ("Metal 4", False, "")
    assert later_process("macos=2701") == ("Metal 4", True, "")
    cache.trim(0)
    assert later_process() == ("Metal 4", True, "")


def test_a_wrong_result_is_remembered_and_each_process_is_warned():
    for settings, tries in ("broken_metal4=1", True), ("", False):
        path, tried, said = later_process(settings)
        assert (path, tried) == ("classic Metal", tries) and "Metal 4 failed its trial" in said
    selftest = "from ferrule import _selftest as s; s.CHECKS[:] = s.figures.CHECKS[:] = []; "
    assert "Metal 4" in child("metal", selftest + "s.run(None, 0)").stdout.splitlines()[0]
    assert later_process()[::2] == ("Metal 4", "")


def test_an_error_is_remembered_once_it_has_come_twice_and_then_for_a_day(monkeypatch):
    assert later_process("fail_commit=1")[0] == "classic Metal"
    assert later_process()[::2] == ("Metal 4", "")
    cache.trim(0)
    for settings in "fail_commit=1", "fail_commit=1", "":
        assert later_process(settings)[0] == "classic Metal"
    tomorrow = time.time() + 24 * 60 * 60
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert default_device() == "Metal 4"


def test_trials_run_after_the_main_thread_has_ended():
    source = """
        def work():
            threading.main_thread().join()
            with fr.Device() as dev:
                cb = dev.command_buffer()
                fr.ops.matmul(cb, dev.ones((16, 64)), dev.ones((8, 64)), out := dev.empty((16, 8)))
                cb.commit()
                print(out.numpy().max())
        threading.Thread(target=work).start()
    """
    assert passes("metal", source) == "64.0\n"


@pytest.mark.parametrize(("reported", "units"), [(40, 40), (0, 7)])
def test_the_cores_come_from_the_registry(path, sim, reported, units):
    sim.set(gpu_cores=reported)
    with fr.Device("metal") as dev:
        assert dev.limits.compute_units == units


def test_more_cores_split_a_decode_further(sim):
    def kernels(cores):
        sim.set(gpu_cores=cores)
        with fr.Device("metal") as dev:
            q, out, cache = dev.ones((1, 32, 16)), dev.empty((1, 32, 16)), dev.ones((32, 1024, 16))
            cb = dev.command_buffer()
            fr.ops.attention(cb, q, cache, cache, out, 1023)
            return len(cb.capture())

    assert (kernels(8), kernels(40)) == (1, 2)


def test_classic_metal_refuses_what_needs_metal_4(monkeypatch):
    monkeypatch.setenv("FERRULE_METAL", "classic")
    empty = "kernel void k() {}"
    kernels = [fr.NativeKernel("k", [fr.TensorArg[fr.i32]], metal=empty)]
    for header in "metal_tensor", "MetalPerformancePrimitives/MetalPerformancePrimitives.h":
        kernels.append(fr.NativeKernel("k", [], metal=f"#include <{header}>\n{empty}"))
    guarded = f"#if __METAL_VERSION__ >= 400\n#include <metal_tensor>\n#endif\n{empty}"
    with fr.Device("metal") as dev:
        for kernel in kernels:
            with pytest.raises(fr.UnavailableError, match=r"needs Metal 4.*runs classic Metal"):
                dev.pipeline(kernel)
        dev.pipeline(fr.NativeKernel("k", [], metal=guarded))
        assert not any(ready.native_tensor for ready in dev.quant_readiness().values())
    monkeypatch.setenv("FERRULE_TILES", "tensor_ops")
    with fr.Device("metal") as dev, pytest.raises(fr.UnavailableError, match="'simdgroup'"):
        x = dev.ones((16, 16))
        fr.ops.matmul(dev.command_buffer(), x, x, dev.empty((16, 16)))


def test_an_argument_block_too_long_for_set_bytes(path, tmp_path):
    names = [f"x{n}" for n in range(29)]
    parameters = ", ".join(f"{name}: fr.In[fr.i32, 8]" for name in names)
    total = " + ".join(f"{name}[1, 0, 1, 0, 1, 0, 1, 0]" for name in names)
    text = f"def add({parameters}, out: fr.Out[fr.i32]):\n    out[0] = {total}\n"
    (tmp_path / "add.py").write_text("import ferrule as fr\n@fr.kernel\n" + text)
    kernel = runpy.run_path(str(tmp_path / "add.py"))["add"]
    data = np.arange(3**8, dtype=np.int32).reshape((3,) * 8)
    with fr.Device("metal") as dev:
        view, out = dev.tensor(data)[(slice(None, None, 2),) * 8], dev.zeros(1, fr.i32)
        kernel[1](*[view] * len(names), out)
        assert out.item() == len(names) * data[2, 0, 2, 0, 2, 0, 2, 0]
