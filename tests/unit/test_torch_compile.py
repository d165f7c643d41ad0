"""Under torch.compile, each public call breaks the graph and does what it does eagerly."""

import asyncio
import inspect
import subprocess
import sys

import numpy as np
import pytest

import ferrule as fr
from common import affine, bump, passes
from ferrule.ops import add

torch = pytest.importorskip("torch")


pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace"),
]


@pytest.fixture
def dev():
    with fr.Device("cpu") as device:
        yield device


# Each ends with `x * 2`, which is compiled only if Dynamo has traced all that stands before it.


def memory(dev, x):
    t = dev.tensor(x.numpy().astype(np.float64))
    z, buffer = dev.zeros((2, 2), fr.u32), dev.buffer(16)
    z.write([1, 2, 3, 4])
    buffer.write(np.arange(4, dtype=np.int32))
    e = dev.empty(4).reshape(2, -1).view(fr.i32)
    facts = t.shape, t.ndim, t.size, t.offset, e.shape, z.overlaps(z), t.device is dev, dev.backend
    arrays = t.numpy(), z.numpy(), buffer.view(fr.i32, 4).numpy(), buffer.numpy()
    dev.empty_cache()
    return facts, arrays, x * 2


def sharing(dev, x):
    cpu, own = fr.Device("cpu"), x + 1
    out = torch.from_dlpack(cpu.tensor(x)) + 1
    cpu.from_dlpack(own).write(7)
    copied = cpu.from_dlpack(own + 1, copy=True).numpy()
    cpu.close()
    return out, own, copied, x * 2


def commands(dev, x):
    a, b = dev.zeros(4, fr.u32), dev.zeros(4, fr.u32)
    cb = dev.command_buffer(barriers="auto")
    cb.fill(a, 2)
    cb.dispatch(affine, [fr.Write(b), fr.Read(a), 1], threads=a.size)
    cb.dispatch_groups(dev.pipeline(bump), [b], 1, 4)
    cb.dispatch_threads(affine, [b, fr.Same(0, 0), 1], (2,))
    cb.copy(b, a)
    counts = cb.barriers(), cb.explain().levels
    commit = cb.commit
    commit().wait(timeout=60)
    dev.command_buffer().abandon()
    return counts, a.numpy(), x * 2


def tapes(dev, x):
    a, b, cb = dev.zeros(4, fr.u32), dev.zeros(4, fr.u32), dev.command_buffer()
    cb.dispatch(affine, [a, a, fr.Param("k")], fr.Param("n"))
    tape = cb.capture()
    tape.replay(k=1, n=4)
    tape.rebind(a, b)
    outer = dev.command_buffer()
    outer.execute(tape, k=2, n=3)
    outer.commit()
    return tape.barriers(), tape.explain().svg(), a.numpy(), b.numpy(), x * 2


def binder(dev, x):
    a, icb = dev.zeros(4, fr.u32), dev.indirect_command_buffer(1)
    icb.set(0, bump, [a], 1, 4)
    table, b = dev.argument_table([a, a, 5]), dev.binder("explicit")
    b.__enter__()
    b.set_pipeline(affine)
    b.adopt_argument_table(table)
    b.dispatch_1d(4)
    b.barrier()
    b.bind_tensor(a, 0)
    b.bind_addr(b.materialize_bytes(b"12345678"), 1)
    b.bind_u32(1, 2)
    b.dispatch(1, 2)
    b.execute_icb(icb, 0, 1)
    b.__exit__(None, None, None)
    return a.numpy(), x * 2


def completion(dev, x):
    event, seen, cb = dev.event(), [], dev.command_buffer()
    cb.wait_event(event, 1)
    cb.signal_event(event, 2)
    pending, deferred = cb.enqueue_then(seen.append)
    deferred.commit()
    event.signal(1)
    reached = event.wait(2)
    asyncio.run(asyncio.wait_for(pending, 60))
    dev.command_buffer().commit_then(seen.append).wait()
    dev.synchronize()
    return reached, seen, x * 2


def kernels_and_ops(dev, x):
    @fr.kernel
    def twice(y: fr.InOut[fr.f32]):
        y[fr.global_id()] *= 2

    t, out, cb = dev.tensor(x), dev.empty(4), dev.command_buffer()
    cb.dispatch(twice, [t], 4)
    add(cb, t, t, out)
    cb.commit()
    return out.numpy(), x * 2


def other_tensors(dev, x):
    weights = dev.quantize(x.repeat(8).reshape(1, 32).numpy(), fr.QuantDType.INT8)
    native = dev.native_tensor((2, 32), fr.f32)
    return weights.dequantize(), native.numpy(), dev.stats().barriers, fr.devices(), x * 2


# Dynamo cannot resume after these, and runs the rest of the function as it is.


def blocks(dev, x):
    a = dev.zeros(4, fr.u32)
    with dev.profile() as profile:
        for _ in range(2):
            with dev.command_buffer() as cb:
                x = x + 1
                cb.dispatch(bump, [a], 4)
    return len(profile.timings), a.numpy(), x


def errors(dev, x):
    try:
        dev.command_buffer().dispatch(bump, [], 1)
    except fr.BindError as error:
        return str(error), x * 2


def check(function, *args):
    """Says whether the function's last result came from a compiled graph."""
    outputs = []

    def recording(graph, inputs):
        return lambda *tensors: outputs.extend(found := graph(*tensors)) or found

    torch.compiler.reset()
    *found, last = torch.compile(function, backend=recording)(*args, torch.arange(4.0))
    assert repr((*found, last)) == repr(function(*args, torch.arange(4.0)))
    return any(output is last for output in outputs)


@pytest.mark.parametrize(
    "use", [memory, sharing, commands, tapes, binder, completion, kernels_and_ops, other_tensors]
)
def test_a_call_breaks_the_graph_and_compiling_resumes_after_it(dev, use):
    assert check(use, dev)


@pytest.mark.parametrize("use", [blocks, errors])
def test_with_and_try_give_the_right_results(dev, use):
    check(use, dev)


def test_every_property_and_operator_gives_the_right_result(dev):
    t, cb = dev.zeros((2, 2), fr.u32), dev.command_buffer()
    tape, work = dev.command_buffer().capture(), dev.command_buffer().commit()
    things = dev, t, t.buffer, cb, cb.binder(), tape, work, dev.event(), dev.pipeline(bump), bump
    for thing in things:
        for name, member in inspect.getmembers(type(thing)):
            if isinstance(member, property) and not name.startswith("_"):
                check(lambda thing, name, x: (getattr(thing, name), x * 2), thing, name)
    check(lambda t, x: (t[1], x * 2), t)
    check(lambda t, x: ([*t], len(t), x * 2), t)
    check(lambda t, x: (np.asarray(t).tolist(), x * 2), t)
    check(lambda tape, x: (len(tape), x * 2), tape)
    check(lambda n, x: (2 * n + 1, n // 2 - n, x * 2), fr.Param("n"))


def test_plain_facts_need_no_graph_break(dev):
    t, weights = dev.zeros((3, 2)), dev.quantize(np.ones((5, 32)), fr.QuantDType.INT8)

    def scaled(x):
        sizes = len(t), t.size, weights.shape[0], weights.qdtype.bytes_per_element
        return x * sum(sizes) + len(t.dtype.name + dev.backend)

    torch.compiler.reset()
    assert torch.compile(scaled, backend="eager", fullgraph=True)(torch.ones(1)).item() == 21


def test_the_tracer_may_be_imported_before_ferrule():
    source = """if True:
        import torch, torch._dynamo, ferrule as fr
        dev = fr.Device("cpu")
        def double(x):
            dev.from_dlpack(x)[:1].write(5)
            dev.synchronize()
            return x * 2
        print(torch.compile(double, backend="eager")(torch.ones(2)).tolist())
        """
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[10.0, 2.0]\n"


def test_ferrule_does_not_import_torch():
    passes("cpu", "fr.Device().zeros(1).numpy(), fr.ops.add; assert 'torch' not in sys.modules")
