"""Probes: experiments on a Metal GPU, for behaviour that Apple's documentation does not specify.

Most are in csrc/metal/system.h. A probe may fault or abort, so each runs in its own process.
"""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import ferrule as fr
from ferrule import _core

# By probe name. The probes that are most likely to hang or fault the GPU come last.
QUESTIONS = {
    "archive": "How much compile time does a pipeline archive save?",
    "int4_order": "Which half of a byte is the first element of an Int4 tensor?",
    "odd_blits": "Do copies and fills work at any offset and size?",
    "icbs": "Do indirect command buffers with their own buffers work?",
    "icb_table": "Does an argument table override an ICB's own buffers?",
    "icb_offset": "Does an ICB keep an offset above 4 GiB?",
    "icb_residency": "Must a pipeline that only an ICB names be made resident?",
    "tensor_residency": "Must a tensor over a resident buffer be made resident too?",
    "queue_wait": "Does work survive a long wait for an event on the queue?",
    "failed_commit": "Does the queue signal, and take more work, after a commit has failed?",
    "watchdog": "How long may one dispatch run?",
}

_FIRST_COLUMN = fr.NativeKernel(
    "first_column",
    [fr.In[fr.f16], fr.TensorArg[fr.QuantDType.INT4], fr.Out[fr.f32]],  # type: ignore[valid-type]
    workgroup_size=32,
    cooperative=True,
    metal="""
        #include <metal_tensor>
        #include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
        using namespace metal;
        using namespace mpp::tensor_ops;
        typedef dextents<int, 2> Extents;

        kernel void first_column(device half* picks [[buffer(0)]],
                                 tensor<device int4b_format, Extents> codes [[buffer(1)]],
                                 device float* out [[buffer(2)]]) {
          tensor<device half, Extents, tensor_inline> left(picks, Extents(256, 32));
          constexpr auto shape = matmul2d_descriptor(32, 32, int(dynamic_extent), false, true);
          matmul2d<shape, execution_simdgroups<1>> op;
          typedef remove_addrspace_t<decltype(left)> Left;
          typedef remove_addrspace_t<decltype(codes)> Right;
          auto sums = op.get_destination_cooperative_tensor<Left, Right, float>();
          op.run(left, codes, sums);
          for (ushort i = 0; i < sums.get_capacity(); ++i) {
            if (sums.is_valid_element(i) && sums.get_multidimensional_index(i)[0] == 0) {
              out[sums.get_multidimensional_index(i)[1]] = sums[i];
            }
          }
        }""",
)


def answers(seconds: float) -> Iterator[tuple[str, str]]:
    """Runs each probe in a child process, and yields its question and its answer."""
    for name, question in QUESTIONS.items():
        command = [sys.executable, "-m", "ferrule._selftest", name, str(seconds)]
        limit = 2 * seconds + 45
        try:
            child = subprocess.run(command, capture_output=True, errors="replace", timeout=limit)
        except subprocess.TimeoutExpired:
            yield question, f"no answer in {limit:g} s"
            continue
        last_words = "\n".join(child.stderr.splitlines()[-3:])
        died = f"the probe ended with status {child.returncode}: {last_words}"
        yield question, died if child.returncode else child.stdout.strip()


def ask(name: str, seconds: float) -> str:
    """Runs one probe in this process. It may hold the GPU for about `seconds`."""
    try:
        return _int4_order() if name == "int4_order" else _core._metal_probe(name, seconds)  # type: ignore[attr-defined]
    except fr.Error as error:
        return f"it could not be tried: {error}"


def _int4_order() -> str:
    """Multiplies Int4 codes by an identity matrix, to see which half of a byte comes first."""
    with fr.Device("metal") as dev:
        codes = dev.native_tensor((32, 256), fr.QuantDType.INT4)
        out = dev.zeros(32, fr.f32)
        with dev.command_buffer() as cb:
            cb.fill(codes, 0xE1)
            picks = dev.tensor(np.eye(32, 256, dtype=np.float16))
            cb.dispatch_groups(_FIRST_COLUMN, [picks, codes, out], 1)
        seen = out.numpy()[:2].tolist()
    order = "the low half, as in a QuantTensor" if seen == [1, -2] else "not as in a QuantTensor"
    return f"0xE1 reads as {seen[0]:g} and {seen[1]:g}: {order}"
