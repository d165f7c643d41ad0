"""The Metal Shading Language dialect. kernels/metal/abi.h describes the entry point."""

from __future__ import annotations

import functools

from ferrule._compile.emit.printer import ENTRY, ThreadPrinter, array_name
from ferrule._compile.sources import kernel_source
from ferrule.ir import _descriptor as d

_BLOCK_SLOT = 30  # kBlockSlot in csrc/core/base/abi.h
# Metal's ids start from 0 in each slice of a dispatch.
_IDS = {
    "slice_id": "thread_position_in_grid",
    "slice_group": "threadgroup_position_in_grid",
    "local_id": "thread_position_in_threadgroup",
    "group_size": "dispatch_threads_per_threadgroup",  # the full size, even in a partial group
}


def pointer_type(array: d.Array) -> str:
    if array.space is d.Space.SHARED:
        return f"threadgroup {array.storage.name}*"
    return f"device {'' if array.writable else 'const '}{array.storage.name}*"


def shares_faults(kernel: d.KernelDescriptor) -> bool:
    """Whether some loop will call `any_in_group`, which needs a flag in shared memory."""
    return bool(kernel.sites and kernel.has_barriers) and any(
        loop.ends_on_fault and uniformity is d.Uniformity.GROUP
        for loop, uniformity in kernel.loop_uniformities.items()
    )


def carried_arrays(kernel: d.KernelDescriptor) -> set[d.Array]:
    """The global arrays that one loop both reads and writes, which need coherent accesses."""
    carried: set[d.Array] = set()
    pending = list(kernel.body)
    while pending:
        step = pending.pop()
        if not isinstance(step, d.Repeat | d.Forever):
            pending += (inner for block in d.blocks_of(step) for inner in block)
            continue
        steps = list(d.walk(step.body))
        read = {s.place.array for s in steps if isinstance(s, d.Read)}
        carried |= read & {s.place.array for s in steps if isinstance(s, d.Write | d.Atomic)}
    return {array for array in carried if array.space is d.Space.GLOBAL}


class MetalPrinter(ThreadPrinter):
    launch = "block"

    @functools.cached_property
    def _carried(self) -> set[d.Array]:
        return carried_arrays(self.kernel)

    def prelude(self) -> str:
        fast = "#define FR_FAST_MATH\n" * self.kernel.fast_math
        return fast + kernel_source("metal/abi.h") + kernel_source("metal/prelude.h")

    def source(self) -> str:
        with self.out.braces(
            f"kernel void {ENTRY}(\n    " + ",\n    ".join(self.parameters()) + ")"
        ):
            for array in self.kernel.arrays:
                self._declare(array)
            if shares_faults(self.kernel):
                self.out.line("threadgroup metal::atomic_uint faulted;")
                self.out.line(
                    "metal::atomic_store_explicit(&faulted, 0u, metal::memory_order_relaxed);"
                )
                self.out.line("fr_barrier();")
            self.body()
        return self.prelude() + "\n" + self.out.text()

    def _declare(self, array: d.Array) -> None:
        name = array_name(array)
        if array.space is d.Space.GLOBAL:
            pointer = pointer_type(array)
            self.out.line(
                f"{pointer} {name} = reinterpret_cast<{pointer}>({self.word(array.word)});"
            )
        elif array.space is d.Space.LOCAL:
            self.out.line(f"{array.storage.name} {name}[{array.count}] FR_LOCAL_START;")
        elif array.count:
            self.out.line(f"threadgroup {array.storage.name} {name}[{array.count}];")

    def parameters(self) -> list[str]:
        parameters = [
            f"{pointer_type(array)} {array_name(array)} [[threadgroup({index})]]"
            for index, array in enumerate(a for a in self.kernel.arrays if a.is_dynamic)
        ]
        parameters.append(f"constant FrBlock<{self.kernel.words}>& block [[buffer({_BLOCK_SLOT})]]")
        parameters += [f"uint3 {name} [[{attribute}]]" for name, attribute in _IDS.items()]
        if self.kernel.has_simd:
            parameters.append("uint lane_id [[thread_index_in_simdgroup]]")
        return parameters

    def word(self, position: int) -> str:
        return f"block.word[{position}]"

    def thread_id(self, op: str, axis: int) -> str:
        name = "xyz"[axis]
        if op == "lane_id":
            # Metal's own lane id closes the gaps in a partial group, which renumbers the threads. A
            # kernel with SIMD operations runs only in whole groups, so it can use Metal's id.
            linear = "local_id.x + group_size.x * (local_id.y + group_size.y * local_id.z)"
            return "lane_id" if self.kernel.has_simd else f"({linear}) % {d.SIMD_WIDTH}u"
        first = f"block.first_group[{axis}]"
        match op:
            case "group_id":
                return f"slice_group.{name} + {first}"
            case "group_count":
                return f"fr_group_count(block, {axis})"
            case "global_id" if self.kernel.index.itemsize == 8:
                return f"u64(slice_group.{name} + {first}) * group_size.{name} + local_id.{name}"
            case "global_id":
                return f"slice_id.{name} + {first} * group_size.{name}"
        return f"{op}.{name}"

    def _endless_loop(self, stop: str | None) -> str:
        # Apple's compiler is reported to crash on a loop with no counter, if the loop's exit does
        # not depend on the iteration.
        return f"for (u64 turn = 0; turn < ~0ul{f' && !{stop}' if stop else ''}; ++turn)"

    def _access_suffix(self, array: d.Array) -> str:
        return "_coherent" if array in self._carried else ""

    def leave(self) -> None:
        if self.reports_thread:
            ids = ", ".join(self.thread_id("global_id", axis) for axis in range(3))
            self.out.line(f"if (fr_report(block, fault)) fr_report_thread(block, {ids});")
        elif self.kernel.sites:
            self.out.line("fr_report(block, fault);")

    def any_in_group(self, condition: str) -> str:
        return f"fr_group_any(&faulted, {condition})"
