"""An op's scratch memory is its own, costs little, and its dispatches are recorded as one."""

import sys
import threading

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ops import _scratch
from ops_reference import assert_close, exact, normal


def recorder(dev, op):
    """A function that records one use of `op`, on inputs that it shares with every other use."""
    x, w, cache = normal(dev, (40, 32)), normal(dev, (32, 32)), normal(dev, (1, 2048, 32))
    codes = dev.zeros((32, 32), fr.i8)
    return {
        "matmul": lambda cb: ops.matmul(cb, x, w, dev.empty(x.shape), norm=w[0]),
        "gated_matmul": lambda cb: ops.gated_matmul(cb, x, w, w, dev.empty(x.shape), norm=w[0]),
        "views": lambda cb: ops.matmul(cb, w[::4], w.T, dev.empty((8, 64))[:, :32]),
        "gemm_i8_dequant": lambda cb: ops.gemm_i8_dequant(cb, codes, codes, dev.empty(w.shape), 2),
        "attention": lambda cb: ops.attention(
            cb, x[0].reshape(1, 1, 32), cache, cache, dev.empty((1, 1, 32))
        ),
        "argmax": lambda cb: ops.argmax(cb, x, dev.empty(len(x), fr.i32)),
        "sample": lambda cb: ops.sample(cb, x, dev.empty(len(x), fr.i32), seed=1),
    }[op]


@pytest.mark.parametrize(
    "op", ["matmul", "gated_matmul", "views", "gemm_i8_dequant", "attention", "argmax", "sample"]
)
def test_independent_ops_need_no_more_barriers_than_one(dev, op):
    record, cb, counts = recorder(dev, op), dev.command_buffer(barriers="auto"), set()
    for _ in range(8):
        record(cb)
        counts.add(cb.barriers())
    assert len(counts) == 1


def test_a_chain_of_ops_holds_the_scratch_memory_of_one(dev):
    x, hidden, w = normal(dev, (8, 32)), dev.empty((8, 32)), normal(dev, (32, 32))
    cb, held = dev.command_buffer(), []
    for _ in range(30):
        ops.gated_matmul(cb, x, w, w, hidden, norm=w[0])
        ops.matmul(cb, hidden, w, x, residual=x)
        held.append(dev.stats().bytes_in_use)
    assert max(held) == held[0]


def test_packing_the_weights_does_not_wait_for_an_earlier_op(dev):
    xs, w = normal(dev, (4, 1024, 32)), normal(dev, (32, 64))
    cb = dev.command_buffer(barriers="auto")
    for n in range(3):
        ops.matmul(cb, xs[n], w[:, ::2], xs[n + 1])
    assert cb.barriers() == 3  # all the copies, and then each product


def test_two_ops_after_one_stay_independent(dev):
    x, w, outs = normal(dev, (8, 32)), normal(dev, (32, 32)), dev.empty((3, 8, 32))
    cb = dev.command_buffer(barriers="auto")
    for source, out in zip((x, outs[0], outs[0]), outs, strict=True):
        ops.matmul(cb, source, w, out, norm=w[0])
    assert cb.barriers() == 3


def test_past_the_budget_ops_take_turns(dev, monkeypatch):
    xs, w, outs = normal(dev, (12, 8, 32)), normal(dev, (32, 32)), dev.empty((12, 8, 32))
    monkeypatch.setattr(_scratch, "MAX_PRIVATE_BYTES", 3 * xs[0].nbytes)
    with dev.command_buffer() as cb:
        before = dev.stats().bytes_in_use
        for x, out in zip(xs, outs, strict=True):
            ops.matmul(cb, x, w, out, norm=w[0])
        assert dev.stats().bytes_in_use - before <= 4 * xs[0].nbytes
    assert_close(exact(outs), ref.rms_norm(exact(xs), exact(w[0]), 1e-5) @ exact(w).T)


@pytest.mark.parametrize("budget", [0, _scratch.MAX_PRIVATE_BYTES])
def test_threads_on_one_command_buffer_get_their_own_results(dev, monkeypatch, budget):
    monkeypatch.setattr(_scratch, "MAX_PRIVATE_BYTES", budget)
    logits, outs, cb = dev.tensor(np.eye(3)), dev.zeros((3, 100), fr.i32), dev.command_buffer()

    def record(row):
        for start in range(100):
            ops.argmax(cb, logits[row], outs[row], start)

    record(0)  # compiles
    threads = [threading.Thread(target=record, args=[row]) for row in (1, 2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    cb.commit()
    assert (outs.numpy().T == [0, 1, 2]).all()


def test_an_op_whose_last_kernel_fails_to_build_records_nothing(dev, monkeypatch):
    build = fr.Device._pipeline_id

    def refuse_the_last(self, kernel, key):
        if kernel.__name__ in ("matmul", "win"):
            raise fr.CompileError("the disk is full")
        return build(self, kernel, key)

    monkeypatch.setattr(fr.Device, "_pipeline_id", refuse_the_last)
    with fr.Device(dev.backend) as fresh:
        cb = fresh.command_buffer()
        for op in "gated_matmul", "argmax":
            with pytest.raises(fr.CompileError, match="disk is full"):
                recorder(fresh, op)(cb)
        assert len(cb.capture()) == 0
