"""Generated functions against eager PyTorch. FERRULE_TEST_GRAPHS=first:end sets the seeds."""

import os

import pytest

torch = pytest.importorskip("torch")

from torch_cases import to_cpu  # noqa: E402
from torch_graphs import copied, make_function, make_inputs  # noqa: E402

pytestmark = pytest.mark.slow
SEEDS = range(*map(int, os.environ.get("FERRULE_TEST_GRAPHS", "0:40").split(":")))


def sharing(tensors):
    """For each tensor, the first that has its memory."""
    addresses = [t.untyped_storage().data_ptr() for t in tensors]
    return [addresses.index(address) for address in addresses]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_function_matches_eager(target, seed):
    inputs = make_inputs(seed)
    function, source = make_function(seed, inputs)
    compiled = target.compile(function, dynamic=seed % 4 == 0)
    for _ in range(2):  # the second call has other addresses, and replays
        ours, theirs = copied(inputs, target.where), copied(inputs)
        actual, expected = (
            [*compiled(target.where, *ours), *ours],
            [*function("cpu", *theirs), *theirs],
        )
        torch.testing.assert_close(
            to_cpu(actual), expected, rtol=0, atol=0, msg=lambda m: f"{m}\n{source}"
        )
        assert sharing(actual) == sharing(expected), source
