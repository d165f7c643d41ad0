"""Includes in csrc point down. The Python layers are held by the contract in pyproject.toml."""

import re
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
CORE_LAYERS = ["base", "seam", "pool", "schedule", "record", "queue", "api"]  # lowest first
BACKENDS_MAY_INCLUDE = ("core/base/", "core/seam/", "core/schedule/dependencies.h")


def is_allowed(source, header):
    top, folder, *_ = source.split("/")
    if top == "core":
        below = CORE_LAYERS[: CORE_LAYERS.index(folder) + 1]
        return header.startswith(tuple(f"core/{layer}/" for layer in below))
    if top == "bindings":
        return header.startswith(("core/", "bindings/", "metal/system.h"))
    return header.startswith((f"{top}/", *BACKENDS_MAY_INCLUDE))


def test_includes_point_down():
    includes = [
        (str(path.relative_to(CSRC)), header)
        for path in CSRC.rglob("[!.]*.*")
        for header in re.findall(r'^#(?:include|import) "(.*)"', path.read_text("utf-8"), re.M)
    ]
    assert ("core/queue/queue.h", "core/seam/backend.h") in includes
    assert [include for include in includes if not is_allowed(*include)] == []


def test_an_upward_or_sideways_include_is_refused():
    assert not is_allowed("core/seam/batch.h", "core/record/marshal.h")
    assert not is_allowed("cuda/kernel.h", "core/record/marshal.h")
    assert not is_allowed("cuda/kernel.h", "cpu/thread_pool.h")
    assert not is_allowed("core/api/device.h", "bindings/objects.h")
