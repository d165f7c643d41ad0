"""Gives a test the dispatches that the ops plan, in place of recording them."""

from contextlib import contextmanager
from unittest import mock

import ferrule as fr
from ferrule import ops
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._operands import value_of
from ferrule.ops._plans import Plan


class _Planned(Exception):
    """Leaves the op before it compiles or remembers its plan."""


def _stop(plan, shapes):
    raise _Planned(plan)


@contextmanager
def intercepted(take):
    """Makes each op call `take(cb, dispatch)` for its dispatches, with real tensors and numbers."""

    def intercept(op):
        def call(cb, *args, **options):
            try:
                op(cb, *args, **options)
            except _Planned as planned:
                for dispatch in planned.args[0].dispatches:
                    take(cb, dispatch._replace(args=[*map(value_of, dispatch.args)]))

        return call

    def scratch(plan, shape, dtype):
        return plan.device.empty(shape, dtype)

    with (
        mock.patch.multiple(Plan, compiled=_stop, scratch=scratch),
        mock.patch.multiple(ops, **{name: intercept(getattr(ops, name)) for name in ops.__all__}),
    ):
        yield


def record(cb: fr.CommandBuffer, dispatch):
    if isinstance(dispatch, GroupDispatch):
        kernel, args, groups, shared, _ = dispatch
        cb.dispatch_groups(kernel, args, groups, threadgroup_memory=shared)
    else:
        cb.dispatch(*dispatch)
