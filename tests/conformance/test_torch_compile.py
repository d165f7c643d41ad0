"""Under torch.compile, each public call breaks the graph and does what it does eagerly."""

import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule as fr
from common import affine, bump, passes

torch = pytest.importorskip("torch")


def memory(dev, x):
    t = dev.tensor(x.numpy().astype(np.float64))
    z, buffer = dev.zeros((2, 2), fr.u32), dev.buffer(16)
    z[1].write([3, 4])
    buffer.write(np.arange(4, dtype=np.int32))
    e = dev.empty(4).reshape(2, -1).view(fr.i32)
    facts = t.shape, t.ndim, t.size, t.nbytes, t.offset, t.read_only, len(z), e.shape, repr(t.dtype)
    places = z.overlaps(z[0]), z[1].gpu_address - z.gpu_address, t.device is dev, t.buffer.nbytes
    arrays = t.numpy(), np.asarray(z), buffer.view(fr.i32, 4).numpy(), buffer.numpy()
    return facts, places, [a.tolist() for a in arrays], [row.shape for row in z]


def sharing(dev, x):
    out = torch.from_dlpack(dev.tensor(x)) if dev.backend != "metal" else x
    with fr.Device("cpu") as cpu:
        own = x.clone()
        cpu.from_dlpack(own)[1:].write(7)
        view = np.from_dlpack(cpu.from_dlpack(own, copy=True))
    return out.tolist(), (own * 2).tolist(), view.tolist()


def commands(dev, x):
    a, b = dev.zeros(4, fr.u32), dev.zeros(4, fr.u32)
    cb = dev.command_buffer(barriers="auto")
    cb.fill(a, 2)
    cb.dispatch(affine, [fr.Write(b), fr.Read(a), np.uint32(1)], threads=4)
    cb.dispatch_groups(dev.pipeline(bump), [b], 1, 4)
    cb.dispatch_threads(affine, [b, fr.Same(0, 0), 1], (2,))
    cb.copy(b, a)
    counts = cb.barriers(), len(cb.explain().barriers), cb.device is dev
    commit = cb.commit
    work = commit()
    work.wait(timeout=60)
    dev.command_buffer().abandon()
    return counts, work.done, a.numpy().tolist()


def blocks(dev, x):
    a, total = dev.zeros(4, fr.u32), x
    with dev.profile() as profile:
        for _ in range(2):
            with dev.command_buffer() as cb:
                total = total + 1
                cb.dispatch(bump, [a], 4)
    with dev.command_buffer().commit() as work:
        pass
    return len(profile.timings), work.done, a.numpy().tolist(), total.tolist()


def tapes(dev, x):
    a, b, cb = dev.zeros(4, fr.u32), dev.zeros(4, fr.u32), dev.command_buffer()
    cb.dispatch(affine, [a, a, 2 * fr.Param("k") + 1], fr.Param("n") // 2)
    tape = cb.capture()
    tape.replay(k=1, n=8)
    tape.rebind(a, b)
    outer = dev.command_buffer()
    outer.execute(tape, k=2, n=4)
    outer.commit()
    return len(tape), tape.barriers(), tape.explain().levels, a.numpy().tolist(), b.numpy().tolist()


def binder(dev, x):
    a, icb = dev.zeros(4, fr.u32), dev.indirect_command_buffer(1)
    icb.set(0, bump, [a], 1, 4)
    table, b = dev.argument_table([a, a, 5]), dev.binder("explicit")
    b.__enter__()  # a with block would run eagerly as a whole
    b.set_pipeline(affine)
    b.adopt_argument_table(table)
    b.dispatch_1d(4)
    b.barrier()
    b.bind_tensor(a, 0)
    b.bind_addr(a.gpu_address, 1)
    b.bind_u32(1, 2)
    b.dispatch(1, 2)
    b.execute_icb(icb, 0, len(icb))
    b.__exit__(None, None, None)
    b.submitted.wait()
    return b.needs_explicit_barriers, a.numpy().tolist()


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
    return reached, event.value, seen


def kernels_and_ops(dev, x):
    @fr.kernel
    def twice(y: fr.InOut[fr.f32]):
        y[fr.global_id()] *= 2

    t, out, cb = dev.tensor(x), dev.empty(4), dev.command_buffer()
    cb.dispatch(twice, [t], 4)
    fr.ops.add(cb, t, t, out)
    cb.commit()
    pipeline = dev.pipeline(fr.ir.Program.from_wire(twice.program.to_wire()))
    return out.numpy().tolist(), pipeline.max_threads, pipeline.simd_width


def devices_and_other_tensors(dev, x):
    weights = dev.quantize(x.repeat(8).reshape(1, 32).numpy(), fr.QuantDType.INT8)
    native = dev.native_tensor((2, 32), fr.f32)
    facts = dev.backend, dev.name, dev.limits.max_slots, dev.stats().bytes_in_use > 0
    return facts, weights.dequantize().tolist(), native.shape, fr.devices()[-1].available


def errors(dev, x):
    try:
        dev.command_buffer().dispatch(bump, [], 1)
    except fr.BindError as error:
        return str(error)


USES = memory, sharing, commands, blocks, tapes, binder, completion, kernels_and_ops, errors


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("use", [*USES, devices_and_other_tensors])
def test_a_compiled_function_gives_what_the_plain_one_does(dev, use):
    graphs = []

    def layer(x):
        y = x + 1
        found = use(dev, y)
        return y * 2, found

    def recording(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    x = torch.arange(4.0)
    doubled, found = torch.compile(layer, backend=recording)(x)
    assert doubled.tolist() == [2, 4, 6, 8] and found == use(dev, x + 1)
    assert len(graphs) >= 2  # what stands on either side of the call is still compiled


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_the_example_layer_compiles(backend, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import torch_layer

    where = "cuda" if backend.startswith("cuda") and torch.cuda.is_available() else "cpu"
    up, down = torch.nn.Linear(8, 16, device=where), torch.nn.Linear(16, 8, device=where)
    model = torch.nn.Sequential(up, torch_layer.SquaredReLU(fr.Device(where)), down)
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        for rows in 2, 2, 5:
            x = torch.randn(rows, 8, device=where)
            torch.testing.assert_close(compiled(x), down(up(x).relu().square()))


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
