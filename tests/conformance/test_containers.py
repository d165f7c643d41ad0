"""A container's CPU quota and memory limit, read from mock cgroup files."""

import os
import sys
import textwrap

import pytest

from common import passes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's"),
]

MIB = 1 << 20
V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "5:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n2:cpuset:/other"}
# Where a hierarchy is mounted at a place of its own, from a group below its top.
ELSEWHERE = V1 | {
    "proc/self/mountinfo": "30 20 0:9 /pod /mnt/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct"
}


def write(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith(("proc/", "mnt/")) else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def v1_quota(folder, quota, period=100_000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


def test_workers_follow_the_cpu_quota(tmp_path):
    cores = len(os.sched_getaffinity(0))
    if cores < 2:
        pytest.skip("one core is every quota's result")
    cases = [
        (cores, {}),
        (cores, V2 | {"pod/app/cpu.max": "max 100000"}),
        (cores, V2 | {"pod/app/cpu.max": "nonsense", "pod/cpu.max": "5 0"}),
        (cores, V2 | {"pod/app/cpu.max": "900000000 1000", "pod/other/cpu.max": "1 10"}),
        (1, V2 | {"pod/app/cpu.max": "25000 100000"}),
        (2, V2 | {"pod/app/cpu.max": "75000 50000"}),
        (1, V2 | {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "100000 100000"}),
        (1, V2 | {"cpu.max": "100000 100000"}),  # the container sees its own group at the top
        (cores, V1 | v1_quota("cpu/pod/app", -1) | v1_quota("cpu/other", 1000)),
        (1, V1 | v1_quota("cpu/pod/app", -1) | v1_quota("cpu/pod", 200_000, 200_000)),
        (2, V1 | v1_quota("cpu", 110_000)),
        (1, ELSEWHERE | v1_quota("mnt/cpu/app", 50_000)),
    ]
    for number, (_, files) in enumerate(cases):
        write(tmp_path / str(number), files)
    printed = passes(
        "cpu",
        f"""
        for number in range({len(cases)}):
            fr._core._mock_cgroups(f"{tmp_path}/{{number}}")
            print(fr.Device().limits.compute_units)
        os.environ["FERRULE_THREADS"] = "3"
        print(fr.Device().limits.compute_units)
        """,
        FERRULE_THREADS="",
    )
    assert list(map(int, printed.split())) == [workers for workers, _ in cases] + [3]


@pytest.fixture(params=["v1", "v2"])
def limited(request, backend, tmp_path):
    """Runs a program whose group's parent has 256 MiB. There, `report` sets that parent's usage."""
    if backend.startswith("cuda"):
        pytest.skip("a container does not limit a GPU's own memory")
    if request.param == "v1":
        limit, usage, none = "memory.limit_in_bytes", "memory.usage_in_bytes", 2**63 - 4096
        groups, parent, statistics = V1, "memory/pod", "inactive_file 0\ntotal_inactive_file %d\n"
    else:
        limit, usage, none = "memory.max", "memory.current", "max"
        groups, parent, statistics = V2, "pod", "anon 1\nactive_file %d\n"
    write(tmp_path, groups | {f"{parent}/{limit}": 256 * MIB, f"{parent}/app/{limit}": none})
    opening = f"""
        def report(used, file_cache=0):
            folder = Path({str(tmp_path / "sys/fs/cgroup" / parent)!r})
            (folder / "new").write_text(str(used << 20))
            (folder / "new").rename(folder / {usage!r})
            (folder / "memory.stat").write_text({statistics!r} % (file_cache << 20))

        def refused(mebibytes):
            with pytest.raises(fr.OutOfMemoryError) as caught:
                dev.empty(mebibytes << 20, fr.u8)
            assert "container's memory limit" in str(caught.value), caught.value
            assert "268435456" in str(caught.value)

        report(0)
        fr._core._mock_cgroups({str(tmp_path)!r})
        dev = fr.Device()
        """
    return lambda source: passes(backend, textwrap.dedent(opening) + textwrap.dedent(source))


def test_an_allocation_beyond_the_memory_limit_is_refused(limited):
    limited(
        """
        assert dev.limits.max_buffer_bytes == 256 << 20
        refused(257)

        report(200)
        refused(64)
        report(200, file_cache=100)  # which the system can drop
        dev.empty(64 << 20, fr.u8)

        report(100)
        untouched = dev.zeros(96 << 20, fr.u8)  # not in the usage yet
        refused(96)
        if dev.backend == "cpu":  # where reading takes no memory, unlike in a shared mapping
            untouched.numpy()
        refused(96)
        untouched.write(1)
        report(100 + 96 - 64)  # the rest of the container has shrunk
        second = dev.empty(96 << 20, fr.u8)
        del untouched, second

        report(0)
        small = []
        with pytest.raises(fr.OutOfMemoryError, match="container"):
            while len(small) < 300:
                small.append(dev.empty(1 << 20, fr.u8))
        assert 240 < len(small) <= 256
        small.clear()
        assert fr.Device().empty(240 << 20, fr.u8).nbytes  # the first device's pool makes way
        """
    )


def test_the_pool_follows_the_memory_limit(limited):
    limited(
        """
        tensors = [dev.empty(8 << 20, fr.u8) for _ in range(24)]
        tensors.clear()
        assert 32 << 20 <= dev.stats().bytes_pooled <= 64 << 20

        report(170)  # something else in the container has grown
        more = dev.empty(6 << 20, fr.u8)
        assert dev.stats().bytes_pooled <= 24 << 20
        """
    )


def test_freeing_near_the_limit_does_not_count_every_page_each_time(tmp_path):
    write(tmp_path / "near", V2 | {"pod/memory.max": 4400 * MIB})
    write(tmp_path / "far", V2 | {"pod/memory.max": 1 << 50})
    printed = passes(
        "cpu",
        f"""
        for place in "near", "far":
            fr._core._mock_cgroups(f"{tmp_path}/{{place}}")
            with fr.Device() as dev:
                tensors = [dev.empty(1 << 20, fr.u8) for _ in range(4000)]
                began = time.process_time()
                tensors.clear()
                print(time.process_time() - began)
        """,
    )
    near, far = map(float, printed.split())
    assert near < 25 * far  # it would be over 100 times


def in_pod(prefix, **mebibytes):
    return {prefix + name.replace("__", "."): size * MIB for name, size in mebibytes.items()}


SWAP = {"proc/meminfo": "MemTotal:  999999 kB\nSwapTotal:      102400 kB"}
OF_V1, OF_V2 = "memory/pod/memory.", "pod/memory."
FULL_V1 = V1 | in_pod(OF_V1, limit_in_bytes=64, usage_in_bytes=64)
FULL_V2 = V2 | in_pod(OF_V2, max=64, current=64)


@pytest.mark.parametrize(
    ("files", "room"),
    [
        (FULL_V1 | in_pod(OF_V1, kmem__usage_in_bytes=40), 40),
        (FULL_V1 | SWAP | in_pod(OF_V1, memsw__limit_in_bytes=128, memsw__usage_in_bytes=84), 44),
        (FULL_V1 | SWAP, 100),
        (FULL_V2 | SWAP | in_pod(OF_V2, swap__max=64, swap__current=20), 44),
        (FULL_V2 | SWAP | {OF_V2 + "swap.max": "max"}, 100),
        (FULL_V2 | in_pod(OF_V2, current=24, swap__max=64), 40),  # the host has no swap
    ],
)
def test_swap_and_the_kernels_caches_count_as_room(tmp_path, files, room):
    write(tmp_path, files)
    passes(
        "cpu",
        f"""
        fr._core._mock_cgroups({str(tmp_path)!r})
        dev = fr.Device()
        with pytest.raises(fr.OutOfMemoryError, match="container"):
            dev.empty({room} << 20, fr.u8)
        dev.empty({room} - 8 << 20, fr.u8)
        """,
    )
