"""No order of calls kills the process. FERRULE_TEST_CALLS makes the runs longer."""

import os

import pytest

import any_order
from common import child, is_classic_metal

pytestmark = pytest.mark.slow


def test_random_calls(backend, dev):
    count, succeeded = int(os.environ.get("FERRULE_TEST_CALLS", 6000)), set()
    for seed in range(2):
        source = f"import any_order; any_order.main({seed}, {count})"
        result = child(backend, source, timeout=120 + count / 100)
        assert result.returncode == 0, f"seed {seed}: {result.stderr[-3000:]}"
        succeeded.update(result.stdout.split())
    # Were a call only ever refused, the run would say little about it.
    never = {any_order.label(*call) for call in any_order.CALLS} - succeeded
    absent = set() if backend == "cuda" else {"Device.ordered_with"}
    if is_classic_metal(dev):
        absent |= {"Device.native_tensor", "Device.tensor_support"}
        absent |= {"NativeTensor.resource_id", "Binder.bind_resource_id"}
    assert never == absent
