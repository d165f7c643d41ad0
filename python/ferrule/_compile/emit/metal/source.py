"""The Metal Shading Language dialect. kernels/metal/abi.h describes the entry point."""

from __future__ import annotations

from ferrule._compile.emit.printer import ENTRY, ThreadPrinter, array_name
from ferrule._compile.sources import kernel_source
from ferrule.ir import _descriptor as d

_BLOCK_SLOT = 30  # kBlockSlot in csrc/core/base/abi.h
_IDS = {
    "global_id": "thread_position_in_grid",
    "local_id": "thread_position_in_threadgroup",
    "group_id": "threadgroup_position_in_grid",
    "group_count": "threadgroups_per_grid",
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


class MetalPrinter(ThreadPrinter):
    launch = "block"

    def prelude(self) -> str:
        return kernel_source("metal/abi.h") + kernel_source("metal/prelude.h")

    def source(self) -> str:
        with self.out.braces(
            f"kernel void {ENTRY}(\n    " + ",\n    ".join(self.parameters()) + ")"
        ):
            for array in self.kernel.arrays:
                if array.count:
                    space = "threadgroup " if array.space is d.Space.SHARED else ""
                    self.out.line(
                        f"{space}{array.storage.name} {array_name(array)}[{array.count}];"
                    )
            if shares_faults(self.kernel):
                self.out.line("threadgroup metal::atomic_uint faulted;")
                self.out.line(
                    "metal::atomic_store_explicit(&faulted, 0u, metal::memory_order_relaxed);"
                )
                self.out.line("fr_barrier();")
            self.body()
        return self.prelude() + "\n" + self.out.text()

    def parameters(self) -> list[str]:
        arrays = self.kernel.arrays
        parameters = [
            f"{pointer_type(array)} {array_name(array)} [[buffer({array.id})]]"
            for array in arrays
            if array.space is d.Space.GLOBAL
        ]
        parameters += [
            f"{pointer_type(array)} {array_name(array)} [[threadgroup({index})]]"
            for index, array in enumerate(array for array in arrays if array.is_dynamic)
        ]
        parameters.append(f"constant FrBlock<{self.kernel.words}>& block [[buffer({_BLOCK_SLOT})]]")
        parameters += [f"uint3 {name} [[{attribute}]]" for name, attribute in _IDS.items()]
        if self.kernel.has_simd:
            parameters.append("uint lane_id [[thread_index_in_simdgroup]]")
        return parameters

    def word(self, position: int) -> str:
        return f"block.rest[{position - 1}]"

    def thread_id(self, op: str, axis: int) -> str:
        name = "xyz"[axis]
        if op == "lane_id":
            # Metal's own lane id closes the gaps in a partial group, which renumbers the threads. A
            # kernel with SIMD operations runs only in whole groups, so it can use Metal's id.
            linear = "local_id.x + group_size.x * (local_id.y + group_size.y * local_id.z)"
            return "lane_id" if self.kernel.has_simd else f"({linear}) % {d.SIMD_WIDTH}u"
        if op == "global_id" and self.kernel.index.itemsize == 8:
            return f"u64(group_id.{name}) * group_size.{name} + local_id.{name}"
        return f"{op}.{name}"

    def leave(self) -> None:
        if self.reports_thread:
            ids = ", ".join(self.thread_id("global_id", axis) for axis in range(3))
            self.out.line(f"if (fr_report(block, fault)) fr_report_thread(block, {ids});")
        elif self.kernel.sites:
            self.out.line("fr_report(block, fault);")

    def any_in_group(self, condition: str) -> str:
        return f"fr_group_any(&faulted, {condition})"
