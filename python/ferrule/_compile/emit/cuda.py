"""The CUDA C++ dialect. kernels/cuda/abi.h describes the entry point."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from ferrule._compile.emit.cutting import cut, jumps_out, weight
from ferrule._compile.emit.printer import ENTRY, ThreadPrinter, array_name
from ferrule._compile.emit.registers import loops_to_unroll
from ferrule._compile.sources import kernel_source
from ferrule._dtypes import f32
from ferrule.ir import _descriptor as d
from ferrule.ir._tiles.steps import Map

# A value that two pieces share lives in memory instead of a register. So a kernel is cut only if
# NVRTC would take over ten seconds on it. NVRTC's time grows as weight * (loops + 100).
MAX_WHOLE = 8_000_000  # the largest weight * (loops + 100) that is not cut
MAX_PIECE = 1000  # the largest `weight` of a piece
IS_CUT = "// ferrule: cut into pieces\n"  # the first line of a cut kernel
_MAX_STATIC_SHARED = 48 << 10  # kMaxStaticShared in csrc/cuda/kernel.h


def prelude() -> str:
    return kernel_source("cuda/abi.h") + kernel_source("cuda/prelude.h")


def emit(kernel: d.KernelDescriptor) -> str:
    loops = sum(isinstance(step, d.Repeat | d.Forever) for step in d.walk(kernel.body))
    is_cut = weight(kernel.body) * (loops + 100) > MAX_WHOLE
    return (IS_CUT if is_cut else "") + prelude() + "\n" + CudaPrinter(kernel, is_cut).source()


def _must_follow_wait(step: d.Step) -> bool:
    """Whether `fr_await_predecessors()` must come before the step."""
    if isinstance(step, d.Read | d.Write | d.Atomic):
        return step.place.array.space is d.Space.GLOBAL
    return isinstance(step, d.TileStep | d.Print) and not isinstance(step, Map)


def _uses(block: d.Block) -> Counter[d.Operand | d.Check]:
    uses: Counter[d.Operand | d.Check] = Counter()
    for step in d.walk(block):
        uses.update(d.inputs_of(step))
        if isinstance(step, d.Read | d.Write | d.Atomic | d.Prefetch):
            uses.update((step.place.length, *step.place.checks))
    return uses


class CudaPrinter(ThreadPrinter):
    launch = "block.launch"

    def __init__(self, kernel: d.KernelDescriptor, is_cut: bool) -> None:
        super().__init__(kernel)
        self._cutting, self._has_waited = is_cut, False
        self._uses = _uses(kernel.prologue + kernel.body if self._cutting else ())
        self._unrolled = frozenset() if is_cut else loops_to_unroll(kernel.body)
        # Results of the current piece that later code uses. They are declared before its lambda.
        self._declared: set[d.Value | d.Check] = set()

    def source(self) -> str:
        kernel = self.kernel
        bounds = f"__launch_bounds__({self._launch_bounds()}) " if kernel.cooperative else ""
        block = f"const __grid_constant__ FrBlock<{kernel.words}> block"
        with self.out.braces(f'extern "C" __global__ void {bounds}{ENTRY}({block})'):
            self.out.line("fr_launch_successors();")  # first, since reading an argument can miss
            self._arrays()
            if not kernel.cooperative:
                with self.out.braces("if (fr_outside_grid(block.launch))"):
                    self.out.line("fr_await_predecessors();")
                    self.out.line("return;")
            self.body()
        return self.out.text()

    def _launch_bounds(self) -> str:
        return str(math.prod(self.kernel.workgroup_size))

    def _shared_alignment(self, array: d.Array) -> int:
        """Only the kernel's first shared array may ask for more than this."""
        return 16

    def _arrays(self) -> None:
        # Only dynamic shared memory may exceed 48 KiB on every GPU. If the static arrays need more,
        # they go at the start of dynamic shared memory, and the backend adds their size to each
        # launch.
        static_bytes = sum(array.shared_bytes for array in self.kernel.arrays)
        in_dynamic, static_offset = static_bytes > _MAX_STATIC_SHARED, 0
        offset = ["fr_dynamic_shared", *([str(static_bytes)] if in_dynamic else [])]
        for array in self.kernel.arrays:
            name, storage = array_name(array), array.storage.name
            if array.space is d.Space.GLOBAL:
                pointer = f"{'' if array.writable else 'const '}{storage}*"
                self.out.line(
                    f"{pointer} const {name} = fr_global<{storage}>({self.word(array.word)});"
                )
            elif array.is_dynamic:
                start = " + ".join(offset)
                self.out.line(f"{storage}* const {name} = reinterpret_cast<{storage}*>({start});")
                offset.append(f"fr_padded({self.word(array.word)})")
            elif array.space is d.Space.SHARED and in_dynamic:
                is_aligned = self._shared_alignment(array) > 16
                start = (
                    "fr_aligned_shared" if is_aligned else f"fr_dynamic_shared + {static_offset}"
                )
                self.out.line(f"{storage}* const {name} = reinterpret_cast<{storage}*>({start});")
                static_offset += array.shared_bytes
            else:
                aligned = f"__shared__ __align__({self._shared_alignment(array)}) "
                shared = aligned if array.space is d.Space.SHARED else ""
                self.out.line(f"{shared}{storage} {name}[{array.count}];")

    def expression(self, step: d.Compute) -> str:
        # With `/`, NVRTC folds `q == q` to true even where q has folded to 0.0 / 0.0, a NaN.
        if step.op == "div" and step.result.dtype is f32 and not self.kernel.fast_math:
            return f"__fdiv_rn({', '.join(map(self.operand, step.operands))})"
        return super().expression(step)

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

    def _outermost(self, block: d.Block) -> None:
        # Wait as late as is safe, so that index arithmetic and prefetches overlap earlier kernels.
        late = (i for i, step in enumerate(block) if any(map(_must_follow_wait, d.walk([step]))))
        first = next(late, len(block))
        self._block(block[:first])
        self.out.line("fr_await_predecessors();")
        self._has_waited = True
        self._block(block[first:])

    def _inline_steps(self, block: d.Block) -> Iterable[d.Step]:
        runs = cut(block, MAX_PIECE, jumps_out) if self._cutting else [(block, False)]
        for run, is_piece in runs:
            if is_piece:
                self._piece(run)
            else:
                yield from run

    def _before_loop(self, loop: d.Repeat) -> None:
        if loop in self._unrolled:
            self.out.line("#pragma unroll")

    def _piece(self, run: d.Block) -> None:
        """Prints the steps as a lambda that is never inlined, and calls the lambda."""
        inside = _uses(run)
        for step in run:
            for subject in (step,) if isinstance(step, d.Check) else d.results_of(step):
                if self._uses[subject] > inside[subject]:
                    self.out.line(f"{self._declaration(subject)};")
                    self._declared.add(subject)
        self._cutting = False
        with self.out.braces("[&]() __attribute__((noinline))", "();"):
            self._block(run)
        self._cutting = True
        self._declared.clear()

    def _define(self, subject: d.Value | d.Check, text: str) -> None:
        if subject in self._declared:
            return self.out.line(f"{self._name(subject)} = {text};")
        super()._define(subject, text)

    def leave(self) -> None:
        if not self._has_waited:
            self.out.line("fr_await_predecessors();")
        if self.kernel.sites:
            with_thread = "<true>" if self.reports_thread else ""
            self.out.line(f"fr_report{with_thread}(block.launch, fault);")

    def any_in_group(self, condition: str) -> str:
        return f"__syncthreads_or({condition})"
