"""Runs kernels on a device, with NumPy arrays in and out."""

import numpy as np

import ferrule as fr
from programs.case import Outcome


def _upload(dev, args):
    return [dev.tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args]


def _download(args):
    return [arg.numpy() if isinstance(arg, fr.Tensor) else arg for arg in args]


def run(dev, kernel, *args, threads=1, groups=None, **options):
    """Dispatches `groups` whole groups, or else exactly `threads`, and returns the last array."""
    bound, cb = _upload(dev, args), dev.command_buffer()
    if groups is not None:
        cb.dispatch_groups(kernel, bound, groups, **options)
    elif isinstance(threads, tuple):
        cb.dispatch_threads(kernel, bound, threads, **options)
    else:
        cb.dispatch(kernel, bound, threads, **options)
    cb.commit().wait(timeout=60)
    return next(arg for arg in reversed(bound) if isinstance(arg, fr.Tensor)).numpy()


def run_case(dev, case, *, taped=False, upload=_upload):
    bound, cb = upload(dev, case.args), dev.command_buffer()
    sizes = {"threadgroup_memory": list(case.threadgroup_memory)} if case.threadgroup_memory else {}
    cb.dispatch_threads(case.program, bound, case.grid, case.group, **sizes)
    try:
        (cb.capture().replay() if taped else cb.commit()).wait(timeout=60)
    except fr.KernelError:
        return Outcome(_download(bound), faulted=True)
    return Outcome(_download(bound), faulted=False)


def run_on_default_device(*args, **options):
    with fr.Device() as dev:
        return run(dev, *args, **options)
