"""Records a `Call`, or only compiles it and finds how much scratch memory it needs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from ferrule import _core
from ferrule._dtypes import f32
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.device import Device
from ferrule._runtime.strides import Layout as ByteLayout
from ferrule.errors import BindError, DispatchError
from ferrule.torch._graph.nodes import Argument, Call, Node, Unsupported, View

_PLANNED_ALIGNMENT = 16  # an op's plan depends on each address modulo this
_ROOM = 2**36  # for any one node
_PLACEHOLDER = _core.placeholder_memory(64 * _ROOM)


def _mapped(function: Callable[[View], Any], value: Any) -> Any:
    if isinstance(value, View):
        return function(value)
    return tuple(_mapped(function, item) for item in value) if isinstance(value, tuple) else value


def _skew(node: Node) -> int:
    work = node.home.work
    return work.address % _PLANNED_ALIGNMENT if isinstance(work, Argument) else 0


def kind_of(call: Call) -> Hashable:
    """Calls of one kind have the same kernels and the same need of scratch memory."""

    def described(view: View) -> Hashable:
        skew = (_skew(view.node) + view.offset * view.dtype.itemsize) % _PLANNED_ALIGNMENT
        return view.dtype, view.shape, view.strides, skew

    return call.op, call.out, _mapped(described, tuple(call.arguments.items()))


def record_call(
    cb: _core.CommandBuffer,
    node: Node,
    call: Call,
    precision: str | None,
    flat: Callable[[Node], Tensor],
) -> None:
    """`flat` gives each node's memory."""

    def tensor(view: View) -> Tensor:
        itemsize = view.dtype.itemsize
        layout = ByteLayout(view.shape, tuple(stride * itemsize for stride in view.strides))
        return flat(view.node)._with(layout, view.offset * itemsize)

    out = tensor(View(node, call.out.shape, call.out.strides, 0))
    arguments = {name: _mapped(tensor, value) for name, value in call.arguments.items()}
    precision = precision or ("exact" if out.dtype is f32 else "fast")
    try:
        call.op(cb, out=out, precision=precision, **arguments)
    except (BindError, DispatchError) as error:  # past a limit of the op's
        raise Unsupported(f"{' '.join(node.names)} ({error})") from error


def prepare_call(device: Device, node: Node, call: Call, precision: str | None) -> int:
    """Compiles the call's kernels, and returns its bytes of scratch memory."""
    if call.op is copy_bytes:
        return 0
    buffer, cb = Buffer(device, _PLACEHOLDER), device.command_buffer()
    starts: defaultdict[Node, int] = defaultdict(itertools.count(0, _ROOM).__next__)

    def flat(used: Node) -> Tensor:
        return Tensor(buffer, used.layout.dtype, (used.size,), starts[used.home] + _skew(used))

    return _core.measure_scratch(cb, lambda: record_call(cb, node, call, precision, flat))


def copy_bytes(cb: _core.CommandBuffer, source: Tensor, out: Tensor, precision: str) -> None:
    """An op for a `Call`, whose `source` is u8."""
    cb.copy(source, out.view(source.dtype))
