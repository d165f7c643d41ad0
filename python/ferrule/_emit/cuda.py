"""The CUDA C++ dialect. kernels/cuda/abi.h describes the entry point."""

from __future__ import annotations

from ferrule._emit.printer import ENTRY, ThreadPrinter, array_name
from ferrule._resources import kernel_source
from ferrule.ir import _descriptor as d


def emit(kernel: d.KernelDescriptor) -> str:
    prelude = kernel_source("cuda/abi.h") + kernel_source("cuda/prelude.h")
    return prelude + "\n" + _Cuda(kernel).source()


def _must_follow_wait(step: d.Step) -> bool:
    if isinstance(step, d.Read | d.Write | d.Update):
        return step.place.array.space is d.Space.GLOBAL
    return isinstance(step, d.Jump) and step.keyword == "return"


class _Cuda(ThreadPrinter):
    _waited = False

    def source(self) -> str:
        kernel = self.kernel
        x, y, z = kernel.workgroup_size
        bounds = f"__launch_bounds__({x * y * z}) " if kernel.cooperative else ""
        block = f"const __grid_constant__ FrBlock<{kernel.words}> block"
        with self.braces(f'extern "C" __global__ void {bounds}{ENTRY}({block})'):
            self._arrays()
            if not kernel.cooperative:
                with self.braces("if (fr_outside_grid(block.launch))"):
                    self.line("fr_await_predecessors();")
                    self.line("return;")
            self.body()
        return self.text()

    def _arrays(self) -> None:
        offset = ["fr_dynamic_shared"]
        for array in self.kernel.arrays:
            name, storage = array_name(array), array.storage.name
            if array.space is d.Space.GLOBAL:
                pointer = f"{'' if array.writable else 'const '}{storage}*"
                self.line(
                    f"{pointer} const {name} = fr_global<{storage}>({self.word(array.word)});"
                )
            elif array.is_dynamic:
                start = " + ".join(offset)
                self.line(f"{storage}* const {name} = reinterpret_cast<{storage}*>({start});")
                offset.append(f"fr_padded({self.word(array.word)})")
            else:
                shared = "__shared__ __align__(16) " if array.space is d.Space.SHARED else ""
                self.line(f"{shared}{storage} {name}[{array.count}];")

    def word(self, position: int) -> str:
        return f"block.words[{position}]"

    def thread_id(self, op: str, axis: int) -> str:
        name = "xyz"[axis]
        return {
            "global_id": f"u64(blockIdx.{name}) * blockDim.{name} + threadIdx.{name}",
            "local_id": f"threadIdx.{name}",
            "group_id": f"blockIdx.{name}",
            "group_count": f"gridDim.{name}",
            "group_size": f"blockDim.{name}",
            "lane_id": "fr_lane()",
        }[op]

    def before_outermost(self, step: d.Step) -> None:
        # As late as is safe: index arithmetic and prefetches overlap the kernels before this one.
        if not self._waited and any(map(_must_follow_wait, d.walk([step]))):
            self._wait()

    def _wait(self) -> None:
        self.line("fr_await_predecessors();")
        self._waited = True

    def leave(self) -> None:
        if not self._waited:
            self._wait()
        if self.kernel.sites:
            self.line("fr_report(block.launch, fault);")

    def any_in_group(self, condition: str) -> str:
        return f"__syncthreads_or({condition})"
