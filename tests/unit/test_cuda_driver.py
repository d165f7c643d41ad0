"""The CUDA backend on mock_cuda.c: old drivers and cards, graph capture, and calls that fail."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from common import child, passes
from ferrule._compile.toolchain import nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")

HERE = Path(__file__).parent
OPENING = """
import ctypes
from ferrule._compile.toolchain import nvrtc
from common import *

class Mock:
    library = ctypes.CDLL("libcuda.so.1")
    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value
    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

def install_only(*majors, candidates=nvrtc._candidates):
    nvrtc._candidates = lambda: [p for p in candidates() if int(p.name.split(".")[2]) in majors]

def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)

mock, UNPOOLED = Mock(), 2 << 20
"""


@pytest.fixture(scope="module")
def mock_folder(tmp_path_factory):
    """A folder that holds the mock, as libcuda.so.1."""
    folder, source = tmp_path_factory.mktemp("mock"), (HERE / "mock_cuda.c").read_text()
    wanted = re.findall(r'X\((\w+), "(\w*)"', (HERE.parents[1] / "csrc/cuda/driver.h").read_text())
    for symbol in (f"cu{name}{suffix}" for name, suffix in wanted):
        if f"int {symbol}(" not in source:
            source += f"int {symbol}() {{ return 0; }}\n"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


@pytest.fixture(scope="module")
def on_mock(mock_folder):
    folders = [str(mock_folder), os.environ.get("LD_LIBRARY_PATH")]
    search_path = os.pathsep.join(filter(None, folders))

    def run(source, *, needs=(), runner=passes):
        present = {found.version[0] for found in nvrtc.installed()}
        if not present or not present >= set(needs):
            pytest.skip(f"this needs NVRTC {needs or ''}, and the installed ones are {present}")
        return runner("", OPENING + textwrap.dedent(source), LD_LIBRARY_PATH=search_path)

    return run


def test_what_cannot_be_served_is_unavailable_and_the_default_falls_back(on_mock):
    on_mock(
        r"""
        def is_refused(*words):
            found = {d.backend: d for d in fr.devices()}["cuda"]
            assert not found.available and all(word in found.reason for word in words), found
            assert fr.Device().backend == "cpu"
            with pytest.raises(fr.UnavailableError) as refusal:
                fr.Device("cuda")
            assert str(refusal.value) == found.reason

        install_only(13)
        mock.driver_version = 12020
        is_refused("driver is for CUDA 12.2", "550")
        mock.driver_version = 12080
        is_refused("NVRTC 13", "CUDA 12.8", "ferrule[cuda12]", "580")
        """,
        needs=[13],
    )
    on_mock(
        r"""
        install_only(13)
        for capability, fix in (61, "sm_70 or later"), (70, "[cuda12]"), (990, "--upgrade"):
            mock.capability = capability
            assert fr.Device().backend == "cpu"
            with pytest.raises(fr.UnavailableError, match=f"sm_{capability}") as refusal:
                fr.Device("cuda")
            assert fix in str(refusal.value) and fr.devices()[1].reason == str(refusal.value)
        mock.capability = 75
        assert fr.Device().backend == "cuda"

        install_only()
        assert "not found" in fr.devices()[1].reason and fr.Device().backend == "cpu"
        dev = fr.Device("cuda")
        assert values(u32(dev, [1, 2])) == [1, 2]
        with pytest.raises(fr.UnavailableError, match=r"ferrule\[cuda\]"):
            dev.pipeline(bump)
        """,
        needs=[13],
    )


@pytest.mark.parametrize(
    ("driver", "capability", "major"), [(13000, 90, 13), (13000, 70, 12), (12040, 90, 12)]
)
def test_of_two_compilers_the_one_that_serves_is_taken(
    on_mock, driver, capability, major, tmp_path
):
    on_mock(
        f"""
        mock.driver_version, mock.capability = {driver}, {capability}
        import locale
        os.environ["FERRULE_CACHE_DIR"] = "{tmp_path}"
        dev, encoding = fr.Device(), locale.getencoding()
        dev.pipeline(bump)
        assert dev.stats().compiles == 1
        assert locale.getencoding() == encoding
        assert dev._compiled.compiler._toolchain.identity()[1].startswith("NVRTC {major}.")
        """,
        needs=[12, 13],
    )


def test_nvrtc_is_found_in_a_conda_environment(on_mock, tmp_path):
    library = next(nvrtc._candidates())
    (tmp_path / "lib").mkdir()
    for file in library.parent.glob("libnvrtc*"):
        (tmp_path / "lib" / file.name).symlink_to(file)
    on_mock(
        f"""
        import site
        site.getsitepackages, site.ENABLE_USER_SITE = list, False  # hides the wheels
        os.environ["CONDA_PREFIX"] = "{tmp_path}"
        assert str(next(nvrtc._candidates()).parent) == "{tmp_path}/lib"
        assert fr.Device().backend == "cuda"
        """
    )


def test_the_newer_nvrtc_is_taken_although_the_older_is_loaded_already(on_mock):
    older = next(path for path in nvrtc._candidates() if ".so.12" in path.name)
    on_mock(
        f"""
        ctypes.CDLL("{older}")
        assert nvrtc.choose("sm_90a", 13000).version[0] == 13
        """,
        needs=[12, 13],
    )


def test_an_older_nvrtc_is_found_by_its_name_alone(on_mock):
    older = next(path for path in nvrtc._candidates() if ".so.12" in path.name)
    on_mock(
        f"""
        ctypes.CDLL("{older}")  # the loader now knows the name, as it would from LD_LIBRARY_PATH
        nvrtc.glob = nvrtc._pathfinder_choice = lambda *_: ()
        os.environ["CUDA_HOME"] = os.devnull
        assert nvrtc.choose("sm_90a", 12040).version[0] == 12
        """,
        needs=[12],
    )


def test_a_module_of_the_user_s_that_is_named_cuda_does_no_harm(on_mock):
    on_mock(
        """
        sys.modules["cuda"] = type(sys)("cuda")
        assert fr.Device().backend == "cuda"
        """
    )


def test_no_call_invalidates_a_capture(on_mock):
    on_mock(
        """
        mock.capturing = mock.capture_is_blocking = 1
        mock.captured_stream = stream = 4096
        dev = fr.Device("cuda")
        x, before = u32(dev, [1, 2]), mock.live_allocations
        dev.empty(UNPOOLED, fr.u8)
        eventually(lambda: mock.live_allocations == before)
        mock.stalled = 1
        pending = run(dev, bump, [x], 2)
        eventually(lambda: mock.queries)

        # A capturing consumer cannot wait for us, so the host does.
        threading.Timer(0.1, setattr, [mock, "stalled", 0]).start()
        x.__dlpack__(stream=stream)
        assert not mock.stalled
        x.__cuda_array_interface__
        cb = dev.command_buffer()
        cb.dispatch(bump, [x], 2)
        for foreign in stream, 0:
            with dev.ordered_with(foreign), pytest.raises(fr.StateError, match="capturing"):
                x.numpy()
        with dev.ordered_with(stream), pytest.raises(fr.StateError, match="capturing"):
            cb.commit()
        run(dev, bump, [x], 2).wait()
        assert values(x) == [1, 2]
        dev.close()
        del dev, x, cb, pending
        gc.collect()
        eventually(lambda: mock.live_allocations == 0)
        assert (mock.invalidated, mock.library.thread_mode()) == (0, 0)
        """
    )


def test_exported_memory_is_freed_after_the_default_streams_work(on_mock):
    on_mock(
        """
        dev = fr.Device("cuda")
        before = mock.live_allocations
        dev.empty(UNPOOLED, fr.u8)
        eventually(lambda: mock.live_allocations == before)
        assert mock.legacy_waits == 0
        dev.empty(4).__dlpack__()
        eventually(lambda: mock.live_allocations == before)
        assert mock.legacy_waits_at_last_free == 1

        capsule = dev.empty(4).__dlpack__()
        mock.capturing = mock.capture_is_blocking = 1
        del capsule
        dev.empty(UNPOOLED, fr.u8)  # freed later, so once it has gone the capsule's was tried
        eventually(lambda: mock.live_allocations == before + 1)
        assert (mock.legacy_waits, mock.invalidated) == (1, 0)
        mock.capturing = 0
        dev.empty(UNPOOLED, fr.u8)
        eventually(lambda: mock.live_allocations == before)
        assert mock.legacy_waits == 2
        """
    )


def test_only_a_sticky_error_loses_the_device_and_a_failed_free_is_printed(on_mock):
    done = on_mock(
        """
        dev = fr.Device("cuda")
        x = u32(dev, [0])
        mock.stalled, mock.query_error = 1, 900
        pending = run(dev, bump, [x], 1)
        eventually(lambda: mock.queries >= 2)
        mock.stalled = 0
        pending.wait()
        mock.stalled, mock.query_error = 1, 700
        with pytest.raises(fr.DeviceLostError, match="700"):
            run(dev, bump, [x], 1).wait()

        other, mock.free_error = fr.Device("cuda"), 1
        other.empty(UNPOOLED, fr.u8)
        del other
        mock.free_error = 0
        """,
        runner=child,
    )
    assert done.returncode == 0, done.stderr
    assert "ferrule: CUDA failed while freeing memory: error 1\n" in done.stderr


def test_a_kernel_marks_the_end_where_a_stream_cannot_write_values(on_mock):
    on_mock(
        """
        for supported, allowed, published in (1, "1", 0), (0, "1", 1), (1, "0", 2):
            mock.can_write_values, os.environ["FERRULE_CUDA_MEMOPS"] = supported, allowed
            dev = fr.Device("cuda")
            run(dev, bump, [u32(dev, [0])], 1).wait()
            assert mock.published == published
        """
    )


def test_a_launch_asks_for_large_static_arrays_as_dynamic_memory(on_mock):
    on_mock(
        """
        from shared_arrays import mixer
        mock.capability = 80
        dev = fr.Device("cuda")
        out, limit = dev.empty(64, fr.u32), dev.limits.max_threadgroup_memory
        for nbytes, dynamic, asked in [
            (48 << 10, 256, 256), (49 << 10, 256, 256 + (49 << 10)), (limit, 0, limit)
        ]:
            mock.allowed_shared_bytes, cb = 0, dev.command_buffer()
            sizes = [dynamic] if dynamic else []
            cb.dispatch_groups(mixer(nbytes, dynamic), [out], 1, threadgroup_memory=sizes)
            cb.commit().wait()
            assert (mock.launch_shared_bytes, mock.allowed_shared_bytes) == (asked, limit)
        with pytest.raises(fr.CompileError, match=f"{limit + 16} bytes.* {limit}; use smaller"):
            dev.pipeline(mixer(limit + 16, 0))
        """
    )


def test_an_export_to_the_host_is_a_marked_copy_of_any_type(on_mock):
    on_mock(
        f"""
        sys.path.append({str(HERE.parent / "conformance")!r})
        from test_dlpack import test_an_export_to_the_host
        test_an_export_to_the_host(fr.Device("cuda"))
        """
    )


def test_each_submission_gets_its_own_print_log(on_mock):
    printed = on_mock(
        r"""
        from ferrule import ir
        dev = fr.Device("cuda")
        x = u32(dev, [0])
        say = ir.Program([], (1, 1, 1), [ir.Print("first\n"), ir.Print("second\n")])
        pinned = mock.pinned_allocations
        run(dev, bump, [x], 1).wait()
        assert (mock.pinned_allocations, mock.longest_read) == (pinned, 0)

        mock.pin_error = 2
        with pytest.raises(fr.OutOfMemoryError, match="print log"):
            run(dev, say, [], 1).wait()
        mock.pin_error, mock.stalled, mock.print_words = 0, 1, 1
        for mock.print_format in 0, 1, 0:
            run(dev, say, [], 1)
        mock.stalled = 0
        dev.synchronize()

        mock.print_format, mock.launch_error = 1, 1
        with pytest.raises(fr.DispatchError):
            run(dev, say, [], 1).wait()
        mock.print_format, mock.launch_error = 2, 0  # the kernel has no such format
        run(dev, say, [], 1).wait()
        assert mock.pinned_allocations == pinned + 3
        """
    )
    *lines, notice = printed.splitlines()
    assert lines == ["first", "second", "first", "second"]
    assert notice.startswith("ferrule: a kernel overwrote the print log")


def test_transfers_of_rows(mock_folder, tmp_path):
    csrc, program = HERE.parents[1] / "csrc", tmp_path / "transfers"
    sources = [HERE / "cuda_transfers.cpp", csrc / "cuda/transfer.cpp", csrc / "cuda/driver.cpp"]
    command = ["c++", "-std=c++20", f"-I{csrc}", f"-I{HERE.parent / 'native'}", *sources]
    subprocess.run([*command, mock_folder / "libcuda.so.1", "-ldl", "-o", program], check=True)
    subprocess.run([program], env=os.environ | {"LD_LIBRARY_PATH": str(mock_folder)}, check=True)


def test_a_rebind_that_keeps_the_hazards_only_patches_the_graph(on_mock):
    on_mock(
        """
        dev = fr.Device("cuda")
        a, b, c, other = (dev.zeros(4, fr.u32) for _ in range(4))
        cb = dev.command_buffer()
        for tensor in a, b, b, c:
            cb.dispatch(bump, [tensor], 4)
        tape = cb.capture()
        tape.replay().wait()
        for old, new, instantiations, patches in (b, other, 1, 2), (other, b, 1, 4), (a, c, 2, 4):
            tape.rebind(old, new)
            tape.replay().wait()
            tape.replay().wait()
            assert (mock.instantiations, mock.patches) == (instantiations, patches)
        """
    )


ON_TORCH = """
        from torch_impostor import CUDA, Tensor, reader, replays, torch

        def record(cb, *tensors):
            constant = dev.zeros(4, fr.u32)
            for tensor in 4 * tensors:
                cb.dispatch(affine, [tensor, constant, 1], 4)

        dev = fr.Device("cuda")
        run = replays(dev, record, [0, 1])
        a, b, c = (Tensor(CUDA, 4096 * n, 4) for n in (1, 2, 3))
"""


def test_work_on_torchs_tensors_is_launched_on_its_stream(on_mock):
    on_mock(
        ON_TORCH
        + """
        for torch.stream, args, patches, waits in [
            (0, (a, b), 0, 1),
            (0, (a, b), 0, 1),
            (0, (a, c), 4, 1),
            (77, (c, a), 12, 2),
            (77, (c, a), 12, 2),
        ]:
            run(*args)
            assert mock.launch_stream == (torch.stream or 1)
            assert (mock.instantiations, mock.patches, mock.stream_waits) == (1, patches, waits)
        reader(dev).dispatch(bump, (a,), 4)
        assert (mock.launch_stream, mock.stream_waits) == (77, 2)
        bump[4](dev.zeros(4, fr.u32)).wait()
        assert mock.launch_stream != 77 and mock.stream_waits == 3

        # The launcher thread takes over when the driver's queue is long, and the call waits for it.
        import threading
        mock.stalled, before = 1, mock.launches
        threading.Timer(0.3, setattr, (mock, "stalled", 0)).start()
        for count in range(1, 300):
            reader(dev).dispatch(bump, (a,), 4)
            assert mock.launches == before + count
        """
    )


def test_torchs_graph_captures_the_work_and_owns_its_memory(on_mock):
    on_mock(
        ON_TORCH
        + """
        @fr.kernel
        def chatty(x: fr.InOut[fr.u32]):
            print(x[0])

        torch.stream = mock.captured_stream = 77
        mock.capturing = 1
        run(a, b)
        assert (mock.launches, mock.launch_stream, mock.invalidated) == (8, 77, 0)
        with pytest.raises(fr.StateError, match="prints cannot be captured"):
            reader(dev).dispatch(chatty, (a,), 1)
        mock.capturing = 0
        del run
        assert dev.stats().submissions == 0 and dev.stats().bytes_in_use > 0
        mock.library.destroy_graph()
        eventually(lambda: dev.stats().bytes_in_use == 0)
        """
    )
