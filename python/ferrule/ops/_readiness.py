"""What `Device.quant_readiness` reports, found by trying each quantized type on the device."""

import numpy as np

from ferrule._core import allows_tuned_kernels
from ferrule._dtypes import BLOCK, QuantDType, f32
from ferrule._runtime.device import Device
from ferrule._runtime.native_tensor import PACKED_PITCH, QuantReadiness
from ferrule.errors import UnavailableError
from ferrule.ops import _tile_matmul
from ferrule.ops._choice import choose_matvec
from ferrule.ops._operands import Operands
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._weights import Weights


def readiness(dev: Device) -> dict[QuantDType, QuantReadiness]:
    return {q: QuantReadiness(_has_native_type(dev, q), *_kernel_names(dev, q)) for q in QuantDType}


def _has_native_type(dev: Device, qdtype: QuantDType) -> bool:
    try:
        dev.native_tensor((2, 2 * PACKED_PITCH), qdtype)
    except UnavailableError:
        return False
    return True


def _kernel_names(dev: Device, qdtype: QuantDType) -> tuple[str, str]:
    """The names of the kernels that multiply these weights by one f32 row and by many rows."""
    size = 2 * BLOCK
    w = dev.quantize(np.zeros((size, size), np.float32), qdtype)
    weights = Weights(qdtype.value, w.shape, w.data, w.scales)
    x, out = dev.zeros((1, size), f32), dev.zeros((1, size), f32)
    plan = Plan("matmul", dev, allows_tuned_kernels(), Operands([]))
    one = choose_matvec(plan, MatmulProblem(x, weights, out))
    return one.kernel.__name__, _tile_matmul.matmul.__name__
