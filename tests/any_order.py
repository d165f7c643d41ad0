"""Calls the public API in a random order, with good and bad arguments and closed objects.

`python tests/any_order.py SEED CALLS` prints the calls that ever succeeded. It fails if the process
dies, if a call raises what the manual does not name, or if a device that is open stops working.
"""

import asyncio
import contextlib
import gc
import pickle
import random
import sys
import warnings

import numpy as np

import ferrule as fr
from common import affine, bump, reverse_tile, run, store, u32, values
from ferrule import ops

DOCUMENTED = fr.Error, TypeError, IndexError, BufferError, TimeoutError
JUNK = [None, -1, 0, 31, 2**32, 2**64, -(2**70), 1.5, np.nan, "x", b"", [], [None], (1, 2, 3, 4)]
JUNK += [(-1,), {}, object(), np.ones((2, 2)), np.int8(3), True, fr.f32, len, fr.Tensor]
SIZE = 32


class World:
    def __init__(self, seed):
        self.rng, self.pool, self.succeeded = random.Random(seed), [], set()
        self.dev, self.binder = fr.Device(), None
        self.holds = []  # every event and Deferred that could hold the queue

    def pick(self, *options):
        return self.rng.choice(options)

    def some(self, kind, make=None):
        """Usually a recent one, which is likely to be open and of the current device."""
        found = [x for x in self.pool if isinstance(x, kind)]
        if make and (not found or self.rng.random() < 0.1):
            return self.keep(make())
        return self.pick(*found[-self.pick(1, 1, 1, 3, 100) :] or [None])

    def keep(self, result):
        for x in result if isinstance(result, tuple) else [result]:
            if type(x).__module__.startswith("ferrule"):
                self.pool.append(x)
            if isinstance(x, fr.Event | fr.Deferred):
                self.holds.append(x)
        return result

    def tensor(self):
        if self.rng.random() < 0.3:
            return self.some(fr.Tensor)
        return self.keep(self.dev.zeros(SIZE, fr.u32))

    def floats(self, *shape):
        return self.some(fr.Tensor) if self.rng.random() < 0.05 else self.dev.zeros(shape)

    def small(self):
        return self.pick(0, 1, 1, 2, 3, SIZE, SIZE + 1)

    def extent(self):
        return self.pick(*[self.small()] * 5, fr.Param("n") // self.small())

    def launch(self):
        out = self.tensor()
        source = self.pick(self.tensor(), fr.Read(out, 4), fr.Same(0, 0), bytes(4 * SIZE))
        return self.pick(
            (bump, [fr.Write(out)]),
            (self.some(fr.Pipeline) or bump, [out]),
            (store, [out, self.extent()]),
            (affine.program, [out, source, 1]),
        )

    def callback(self):
        dev, victim = self.dev, self.tensor()

        def fail(error):
            raise RuntimeError("on purpose")

        return self.pick(lambda _: None, fail, lambda _: victim.numpy(), lambda _: dev.close)

    def release(self):
        """Lets held work go, so that the next call may block."""
        for hold in self.holds:
            hold.commit() if isinstance(hold, fr.Deferred) else hold.signal(2**64 - 1)
        self.holds.clear()


def ready_binder(w):
    b = w.pick(w.dev, w.some(fr.CommandBuffer) or w.dev).binder(w.pick(None, "explicit"))
    b.__enter__().set_pipeline(bump)
    b.bind_tensor(w.tensor(), 0)
    return b


def ready_icb(w):
    icb = w.dev.indirect_command_buffer(3)
    for index in range(2):
        icb.set(index, bump, w.pick([w.tensor()], None), 1, SIZE)
    return icb


def profiled(w):
    w.release()
    with w.dev.profile() as profile:
        run(w.dev, bump, [w.tensor()], 1)
    return profile


def rebinding(w):
    old, cb = w.tensor(), w.dev.command_buffer()
    cb.dispatch(store, [old, fr.Param("n")], 1)
    w.subject = w.pick(w.keep(cb.capture()), w.subject)
    return old, w.tensor()


def entering(w):
    w.subject = w.pick(w.keep(w.dev.binder()), w.subject)
    return []


def params(w):
    return w.pick({}, {"n": w.pick(w.small(), *JUNK[:8])})


def heads(w):
    return w.floats(1, 2, 4)


def caches(w):
    return w.floats(2, 3, 4), w.floats(2, 3, 4)


# How to get an object of each class, and plausible arguments for each method. A dict is keywords.
MAKERS = {
    fr.Device: lambda w: w.dev,
    fr.Tensor: World.tensor,
    fr.Buffer: lambda w: w.dev.buffer(4 * SIZE),
    fr.NativeTensor: lambda w: w.dev.native_tensor(SIZE, fr.u32),
    fr.QuantTensor: lambda w: w.dev.quantize(np.ones((2, 32)), w.pick(*fr.QuantDType)),
    fr.Pipeline: lambda w: w.dev.pipeline(bump),
    fr.CommandBuffer: lambda w: w.dev.command_buffer(),
    fr.Binder: ready_binder,
    fr.IndirectCommandBuffer: ready_icb,
    fr.Tape: lambda w: w.dev.command_buffer().capture(),
    fr.Event: lambda w: w.dev.event(),
    fr.Submitted: lambda w: run(w.dev, *w.launch(), w.small()),
    fr.Deferred: lambda w: w.dev.command_buffer().enqueue_then(w.callback())[1],
    fr.Profile: profiled,
    fr.Explanation: lambda w: w.some(fr.CommandBuffer, w.dev.command_buffer).explain(),
}
ARGUMENTS = {
    "argument_table": lambda w: [w.launch()[1]],
    "binder command_buffer": lambda w: [w.pick(None, "always", "explicit")],
    "buffer indirect_command_buffer": lambda w: [w.small()],
    "empty zeros ones tensor_support": lambda w: [(w.small(), 2), w.pick(fr.u32, fr.bf16)],
    "full": lambda w: [w.small(), w.small(), fr.u32],
    "arange": lambda w: [w.small(), SIZE, w.small()],
    "empty_like zeros_like": lambda w: [w.tensor()],
    "native_tensor": lambda w: [(2, 4), fr.u32, w.some(fr.Buffer), w.pick(0, 4)],
    "tensor": lambda w: [w.pick([1, 2], np.ones(3)[::-1], w.tensor())],
    "from_dlpack": lambda w: [w.pick(np.zeros(SIZE, np.uint32), w.tensor())],
    "quantize": lambda w: [np.ones((2, 32)), w.pick(*fr.QuantDType)],
    "from_gguf": lambda w: [bytes(34), fr.QuantDType.INT8, (1, 32)],
    "pipeline set_pipeline": lambda w: [w.pick(bump, store, reverse_tile)],
    "ordered_with": lambda w: [1],
    "synchronize Submitted.wait": lambda w: [w.pick(None, 0, 0.001)],
    "Tensor.view astype": lambda w: [w.pick(fr.u8, fr.u32, fr.i64)],
    "Buffer.view": lambda w: [fr.u32, w.small(), w.pick(0, 3, 4)],
    "reshape": lambda w: [(w.small(), -1)],
    "__getitem__": lambda w: [w.pick(w.small(), slice(w.small(), None, w.pick(1, 2)), None)],
    "__setitem__": lambda w: [slice(None, None, w.pick(1, 3)), w.pick(1, w.tensor())],
    "permute": lambda w: [w.pick([0], [1, 0])],
    "broadcast_to": lambda w: [(w.small(), SIZE)],
    "item": lambda w: setattr(w, "subject", w.pick(w.subject, w.dev.ones(1))) or [],
    "label": lambda w: ["step"],
    "overlaps": lambda w: [w.tensor()],
    "write": lambda w: [w.pick(1, np.ones(SIZE, np.uint32)), {"ordered": w.pick(True, False)}],
    "CommandBuffer.dispatch dispatch_threads": lambda w: [*w.launch(), w.extent()],
    "dispatch_groups": lambda w: w.pick(
        [*w.launch(), w.extent(), SIZE], [reverse_tile, [w.tensor()], 1, None, [4 * w.small()]]
    ),
    "copy": lambda w: [w.tensor(), w.tensor()],
    "fill": lambda w: [w.tensor(), w.small()],
    "execute": lambda w: [w.some(fr.Tape), params(w)],
    "replay": lambda w: [params(w)],
    "rebind": rebinding,
    "Binder.__enter__": entering,
    "signal_event wait_event": lambda w: [w.some(fr.Event, w.dev.event), w.small()],
    "commit_then enqueue_then": lambda w: [w.callback()],
    "signal": lambda w: [w.small()],
    "Event.wait": lambda w: [w.small(), 0.001],
    "fail": lambda w: [fr.StateError("on purpose")],
    "bind_tensor bind_buffer": lambda w: [w.tensor(), w.small()],
    "bind_u32 bind_i32 bind_f32": lambda w: [w.extent(), w.small()],
    "bind_bytes": lambda w: [bytes(4 * w.small()), w.small()],
    "materialize_bytes": lambda w: [bytes(w.small())],
    "bind_addr": lambda w: [w.dev.empty(8).gpu_address if w.small() else w.tensor().gpu_address, 0],
    "bind_resource_id": lambda w: [w.keep(MAKERS[fr.NativeTensor](w)).resource_id, 0],
    "set_threadgroup_memory dispatch_2d Binder.dispatch": lambda w: [w.small(), w.small()],
    "adopt_argument_table": lambda w: [w.dev.argument_table([w.tensor()])],
    "dispatch_1d": lambda w: [w.extent()],
    "dispatch_3d dispatch_2d_tg": lambda w: [w.extent(), 1, 1],
    "execute_icb optimize_icb": lambda w: [w.keep(ready_icb(w)), w.pick(0, 1), w.small()],
    "set": lambda w: [w.small(), *w.launch(), 1, SIZE],
    "save": lambda w: ["/dev/null"],
    "__exit__": lambda w: w.pick([None] * 3, [None] * 3, [KeyError, KeyError(), None]),
    "add mul silu_mul gelu_mul": lambda w: [w.floats(4), w.floats(4), w.floats(4)],
    "cast softmax": lambda w: [w.floats(4), w.floats(4)],
    "layer_norm": lambda w: [w.floats(4), w.floats(4), w.floats(4), w.floats(4), 0.1],
    "rms_norm": lambda w: [w.floats(4), w.floats(4), w.floats(4), 0.1],
    "embedding": lambda w: [w.tensor(), w.floats(2, 4), w.floats(1, 4), w.extent()],
    "matmul": lambda w: [w.floats(32), w.floats(2, 32), w.floats(2)],
    "gated_matmul": lambda w: [w.floats(32), w.floats(2, 32), w.floats(2, 32), w.floats(2)],
    "gemm_i8_dequant": lambda w: [*[w.dev.zeros((2, 2), fr.i8)] * 2, w.floats(2, 2), 1.0],
    "conv": lambda w: [w.floats(1, 2, 4), w.floats(2, 2, 3), w.floats(1, 2, 2)],
    "argmax": lambda w: [w.floats(4), w.tensor(), w.extent()],
    "sample": lambda w: [w.floats(4), w.tensor(), w.extent(), {"seed": w.pick(1, *JUNK[:8])}],
    "rope": lambda w: [heads(w), w.floats(3, 2), w.floats(3, 2), heads(w), w.extent()],
    "kv_store": lambda w: [heads(w), heads(w), *caches(w), w.extent()],
    "rope_kv_store": lambda w: [w.floats(1, 6, 4), *[w.floats(3, 2)] * 2, heads(w), *caches(w)],
    "rope_attention": lambda w: [w.floats(1, 6, 4), *[w.floats(3, 2)] * 2, *caches(w), heads(w)],
    "attention": lambda w: [heads(w), *caches(w), heads(w), w.extent()],
}
ARGUMENTS = {name: make for names, make in ARGUMENTS.items() for name in names.split()}
PROTOCOLS = {
    "__getitem__",
    "__setitem__",
    "__len__",
    "__enter__",
    "__exit__",
    "__array__",
    "__dlpack__",
}
CALLS = [(ops, name) for name in ops.__all__] + [
    (kind, name)
    for kind in MAKERS
    for name in dir(kind)
    if (name in PROTOCOLS or not name.startswith("_"))
    and (kind is not fr.NativeTensor or not hasattr(fr.Tensor, name))
]
BLOCKING = {"wait", "synchronize", "numpy", "dequantize", "tensor", "from_dlpack", "__exit__"}
BLOCKING |= {"__array__", "__dlpack__", "profile", "quantize", "item", "tolist", "__setitem__"}
# These would write a whole tensor of a valid size, which may be more than the machine should give.
WRITE_ALL = {"ones", "full", "arange", "broadcast_to"}
NOT_PLANNED = (fr.Error, TypeError, AttributeError)  # of arguments made from a None or a closed one


def label(kind, name):
    return f"{kind.__name__}.{name}"


def plan(w, kind, name):
    owner = fr.CommandBuffer if kind is ops else kind
    w.subject = w.dev if kind is fr.Device and w.small() else None
    if w.subject is None:
        w.subject = w.some(owner, lambda: MAKERS[owner](w))
        if owner in (fr.Binder, fr.CommandBuffer) and w.small() < 2:  # most old ones are closed
            w.subject = w.keep(MAKERS[owner](w))
    make = ARGUMENTS.get(label(kind, name)) or ARGUMENTS.get(name, lambda _: [])
    args = list(make(w))
    keywords = args.pop() if args and isinstance(args[-1], dict) else {}
    if args and w.rng.random() < 0.3:
        args[w.rng.randrange(len(args))] = w.pick(w.pick(*JUNK), w.some(object))
    if name in WRITE_ALL:
        args = [2**62 if arg is JUNK[4] else arg for arg in args]
    return args, keywords


def call(w, kind, name):
    try:
        args, keywords = plan(w, kind, name)
    except NOT_PLANNED:
        return
    if w.subject is None:
        return
    if name in BLOCKING:
        w.release()
    if label(kind, name) == "Event.wait":
        args[1] = args[1] if isinstance(args[1], str) else 0.001  # nothing would ever signal it
    if name == "save" and not isinstance(args[0], fr.Tensor):
        args = ["/dev/null"]
    try:
        result = getattr(ops if kind is ops else w.subject, name)
        if callable(getattr(kind, name)):
            result = result(*[w.subject] * (kind is ops), *args, **keywords)
        if name in ("profile", "ordered_with", "label"):
            with result:
                pass
        repr(w.keep(result)), repr(w.subject)
        w.succeeded.add(label(kind, name))
    except DOCUMENTED:
        pass
    except Exception as error:
        if isinstance(error, ValueError) and str(error).startswith("timeout is nan"):
            return
        error.add_note(f"from {label(kind, name)} of {w.subject!r} with {args!r} {keywords!r}")
        raise


async def awaited(work):
    await work


def tidy(w):
    """Checks that the device still works, and then drops some of the pool."""
    w.release()
    try:
        w.dev.command_buffer()
    except fr.StateError:
        w.dev = w.keep(fr.Device())
    with contextlib.suppress(*DOCUMENTED):
        asyncio.run(awaited(w.some(fr.Submitted)))
    with contextlib.suppress(*DOCUMENTED):
        pickle.dumps(w.some(object))
    with contextlib.suppress(fr.KernelError, fr.StateError):
        w.dev.synchronize()
    x = u32(w.dev, [1, 2])
    run(w.dev, bump, [x], 2)
    assert values(x) == [2, 3]
    w.pool = [x for x in w.pool if w.rng.random() < 0.7 and not isinstance(x, fr.Event)]
    gc.collect(w.pick(0, 0, 0, 2))


def main(seed, count):
    warnings.simplefilter("ignore")
    sys.unraisablehook = lambda _: None  # callbacks fail on purpose
    w = World(seed)
    for step in range(count):
        call(w, *w.pick(*CALLS))
        if step % 20 == 0:
            tidy(w)
    print(*w.succeeded)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
