"""The stand-in must fail when the backend omits a step. These tests remove steps, one by one."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# For each step: the paths, the file, the text to remove, its replacement, and the workload's error.
STEPS = {
    "barrier_between_levels": (
        "4 classic",
        "encoder.mm",
        "if (!make_room(work) && first != batch.order.begin()) barrier();",
        "",
        "wrong result",
    ),
    "keep_alive": (
        "4 classic",
        "backend.mm",
        "encode(submission, context);",
        "encode(submission, context); lock.lock(); in_flight_.back() = resource_pool_.take(0);",
        "while committed work uses it",
    ),
    "queue_barrier": (
        "4",
        "metal4/encoder.mm",
        "[encoder_ barrierAfterQueueStages:kStages beforeStages:kStages "
        "visibilityOptions:visibility_];",
        "",
        "wrong result",
    ),
    "blit_stage": (
        "4",
        "metal4/encoder.mm",
        " | MTLStageBlit",
        "",
        "wrong result|no barrier after its optimiz",
    ),
    "residency_commit": ("4", "metal4/encoder.mm", "residency_.commit();", "", "is not resident"),
    "shared_allocator": (
        "4",
        "metal4/allocators.mm",
        "busy_.front().last_serial <= serial",
        "true",
        "a command allocator was re",
    ),
    "memory_barrier": (
        "classic",
        "classic/encoder.mm",
        "[encoder_ memoryBarrierWithScope:MTLBarrierScopeBuffers];",
        "",
        "wrong result",
    ),
    "fence_wait": (
        "classic",
        "classic/encoder.mm",
        "[encoder_ waitForFence:queue_.fence];",
        ";",
        "wrong result",
    ),
    "fence_update": (
        "classic",
        "classic/encoder.mm",
        "[encoder_ updateFence:queue_.fence];",
        "",
        "a fence that no earlier work updates",
    ),
    "use_resource": (
        "classic",
        "classic/encoder.mm",
        "[encoder_ useResource:Location::start_of(memory).buffer() usage:usage];",
        "",
        "the device was lost",
    ),
}

VIOLATIONS = {
    "no_pool": "no autorelease pool",
    "default_language": "language version was left to its default",
    "not_resident": "is not resident",
    "slot_31": "slot 31 is outside",
    "unbound_slot": "slot 1 of store is unbound",
    "oversized_group": "1056 threads is too large",
    "reset_in_flight": "was reset while committed work uses it",
    "released_in_flight": "was released while committed work uses it",
    "evicted_in_flight": "was evicted while committed work uses it",
    "reused_options": "options are nil or reused",
    "left_resident": "still holds 1 allocations",
    "relaxed_math": "relaxed math folds NaN",
    "unflushed_alias": "a barrier does not flush aliases",
}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def built(build, name):
    return next(build.rglob(name))


@pytest.mark.parametrize("max_work", [[], ["1e5"]], ids=["whole", "cut"])
def test_the_whole_backend_passes(path, max_work, build):
    result = run(built(build, "metal_workload"), path, *max_work)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("step", STEPS)
def test_a_backend_without_one_step_fails(step, build, tmp_path):
    paths, name, text, replacement, complaint = STEPS[step]
    backend = Path(shutil.copytree(ROOT / "csrc/metal", tmp_path / "metal"))
    source = (backend / name).read_text()
    assert source.count(text) == 1
    (backend / name).write_text(source.replace(text, replacement))

    unit = tmp_path / "unit.mm"
    sources = [path for path in backend.rglob("*") if path.suffix in (".mm", ".cpp")]
    unit.write_text("".join(f'#include "{path}"\n' for path in sources))
    library = built(build, "libmetal_sim.a")
    headers = [
        tmp_path,
        ROOT / "csrc",
        ROOT / "tests/metal_sim/include",
        ROOT / "tests/metal_sim/include-metal4",
        library.parent / "include",
    ]
    subprocess.run(
        [
            *("clang++-19", "-std=c++20", "-w", "-fblocks", "-fobjc-runtime=objfw"),
            *("-fobjc-arc", "-fobjc-arc-exceptions", *(f"-I{path}" for path in headers), unit),
            *(built(build, "workload.cpp.o"), build / "libferrule_core.a", library),
            *(
                "-lobjc",
                "-lBlocksRuntime",
                "-Wl,--wrap=__objc_exec_class",
                "-o",
                tmp_path / "mutant",
            ),
        ],
        check=True,
    )
    for path in paths.split():
        result = run(tmp_path / "mutant", path)
        assert result.returncode != 0 and re.search(complaint, result.stderr), path


@pytest.mark.parametrize("mistake", VIOLATIONS)
def test_a_broken_rule_aborts(mistake, build):
    result = run(built(build, "metal_violations"), mistake)
    assert result.returncode < 0 and VIOLATIONS[mistake] in result.stderr


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_leaked_object_fails_the_run(tmp_path, workers):
    test = tmp_path / "test_leak.py"
    test.write_text("import ferrule\nKEPT = ferrule.Device()\ndef test_nothing(): pass\n")
    result = run(sys.executable, "-m", "pytest", "-p", "stand_in", "-n", workers, test)
    assert result.returncode == 1 and "objects are alive after the last test" in result.stdout


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("if (i < 5) metal::threadgroup_barrier(metal::mem_flags::mem_none);", "not every thread"),
        ("x[0] = 2147483647 + int(i);", "what MSL leaves undefined"),
    ],
)
def test_an_undefined_kernel_aborts(body, complaint):
    source = (
        "kernel void k(device int* x [[buffer(0)]], uint i [[thread_position_in_grid]]) "
        f"{{ {body} }}"
    )
    program = (
        "import sys, ferrule as fr; dev = fr.Device(); cb = dev.command_buffer(); "
        "kernel = fr.NativeKernel('k', [fr.Out[fr.i32]], metal=sys.argv[1]); "
        "cb.dispatch_groups(kernel, [dev.zeros(1, fr.i32)], 1); cb.commit().wait()"
    )
    result = run(sys.executable, "-c", program, source)
    assert result.returncode < 0 and complaint in result.stderr


def test_constants_are_read_only_when_the_work_runs(build):
    program = built(build, "metal_violations")
    assert run(program, "none").returncode == 0
    assert run(program, "constant_overwritten").returncode == 1
