"""Turns a kernel into the two things that a device needs: a description and a cached binary."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from blake3 import blake3

from ferrule._compile import cache
from ferrule._compile.sources import generator_digest
from ferrule._compile.toolchain import Toolchain
from ferrule._compile.traits import TRAITS
from ferrule._dtypes import i64
from ferrule._lang.native_kernel import NativeKernel
from ferrule.errors import UnavailableError, _os_errors
from ferrule.ir import Program, lower_for_emit
from ferrule.ir import _descriptor as d
from ferrule.ir._cost import cost
from ferrule.ir._loop_counts import LoopCounts, loop_counts
from ferrule.ir._predicates import Test, flatten

if TYPE_CHECKING:
    from ferrule._compile.emit.debug.plan import Plan
    from ferrule._compile.emit.debug.tables import DebugInfo

Subject = Program | NativeKernel
SCALAR = "scalar"  # the lowering of tiles that every device has


class LengthCondition(NamedTuple):
    """A parameter's `shape_predicate`, in the form that the core checks at each dispatch."""

    slot: int
    tests: tuple[Test, ...]
    text: str  # for the error message


@dataclass(frozen=True)
class Description:
    """What the core needs to load a kernel, check its dispatches and report its faults.

    csrc/bindings/pipelines.cpp reads these fields by name. Those from `parameters` to
    `shared_bytes` are explained at `Signature`, in csrc/core/seam/pipeline.h.
    """

    key: bytes  # of the binary, in the caches; kernels with equal keys share one executable
    entry: str  # the function's name in the binary
    fast_math: bool
    parameters: tuple[d.Parameter, ...]
    workgroup_size: tuple[int, int, int]
    native: bool
    dynamic_shared: int
    cost: int
    awaits: bool
    cooperative: bool
    takes_launch: bool = False
    wide_index: bool = False
    shared_bytes: int = 0
    length_conditions: tuple[LengthCondition, ...] = ()
    sites: tuple[d.Site, ...] = ()
    formats: tuple[d.Format, ...] = ()
    wide_offsets: bool = False
    debug: DebugInfo | None = None  # for the checker of a debug device
    loop_counts: LoopCounts | None = None  # for a backend with `Traits.bounds_work`


@dataclass(frozen=True)
class Binary:
    image: bytes  # a shared library, a cubin, or MSL text
    compiled: bool  # False on a cache hit


class Compiler:
    """Compiles kernels for one backend and target. It needs no device.

    Thread-safe: different kernels compile in parallel, and each kernel compiles only once.
    """

    def __init__(
        self,
        backend: str,
        target: str,
        driver_version: int = 0,
        *,
        debug: bool = False,
        choose_tiles: Callable[[Sequence[str]], str] = lambda methods: methods[0],
    ) -> None:
        """With `debug`, a `Program` is compiled for the checker. See `Traits.can_debug`.

        At the first kernel with tiles, `choose_tiles` picks one of the lowerings, best first.
        """
        self._debug, self._choose_tiles = debug, choose_tiles
        self._wanted_tiles = os.environ.get("FERRULE_TILES", "")
        self._backend, self._target, self._driver_version = backend, target, driver_version
        self._images: dict[bytes, bytes] = {}  # by key: the cache in memory
        self._locks: dict[bytes, threading.Lock] = {}  # by key: held while that kernel builds

    def check(self) -> None:
        """Raises `UnavailableError`, saying what to install, if kernels cannot be compiled."""
        with _os_errors("examine the compiler"):
            self._toolchain.identity()

    def check_device(self) -> None:
        """Raises `UnavailableError` if a compiler is installed that cannot serve this device."""
        self._toolchain.check_device()

    @cached_property
    def tile_method(self) -> str:
        """How tiles are lowered: as `FERRULE_TILES` said at the start, or else the best way."""
        methods = (*self._toolchain.tile_methods(), SCALAR)
        if self._wanted_tiles not in ("", *methods):
            raise UnavailableError(
                f"FERRULE_TILES is {self._wanted_tiles!r}, but this device has {list(methods)}; "
                "choose one of those, or unset it"
            )
        return SCALAR if self._debug else self._wanted_tiles or self._choose_tiles(methods)

    def _lowered(self, program: Program) -> d.KernelDescriptor:
        kernel = lower_for_emit(program)
        if not kernel.tiles:
            return kernel
        if self.tile_method == SCALAR:
            return self._toolchain.expand_tiles(kernel)
        return self._toolchain.plan_tiles(kernel, self.tile_method)

    def describe(self, subject: Subject) -> Description:
        """Lowers a `Program`, but compiles nothing."""
        if isinstance(subject, NativeKernel):
            return Description(
                key=self._key(subject),
                entry=self._toolchain.native_entry(subject),
                fast_math=subject._fast_math,
                parameters=subject._parameters,
                workgroup_size=subject._workgroup_size,
                native=True,
                dynamic_shared=subject._dynamic_shared,
                cost=subject._cost,
                awaits=subject._cuda_awaits,
                cooperative=subject._cooperative,
                takes_launch=bool(subject._sites),
                sites=subject._sites,
            )
        plan = _debug_plan(subject) if self._debug else None
        kernel = plan.kernel if plan else self._lowered(subject)
        shared = [array for array in kernel.arrays if array.space is d.Space.SHARED]
        return Description(
            key=self._key(subject),
            entry=d.ENTRY,
            fast_math=kernel.fast_math,
            parameters=kernel.parameters,
            workgroup_size=kernel.workgroup_size,
            native=False,
            dynamic_shared=sum(array.is_dynamic for array in shared),
            cost=cost(kernel.body, math.prod(kernel.workgroup_size)),
            awaits=True,  # generated CUDA code always calls fr_await_predecessors()
            cooperative=kernel.cooperative,
            wide_index=kernel.index is i64,
            shared_bytes=sum(array.shared_bytes for array in shared),
            length_conditions=_length_conditions(subject, kernel.parameters),
            sites=kernel.sites,
            formats=kernel.formats,
            wide_offsets=kernel.offset is i64,
            debug=plan.info if plan else None,
            loop_counts=loop_counts(kernel) if TRAITS[self._backend].bounds_work else None,
        )

    def source(self, subject: Subject) -> str:
        """The text that the backend's compiler is given."""
        if isinstance(subject, NativeKernel):
            return self._toolchain.wrap(subject, self._native_text(subject))
        if self._debug:
            return self._toolchain.emit_debug(_debug_plan(subject))
        return self._toolchain.emit(self._lowered(subject))

    def build(self, subject: Subject) -> Binary:
        """Takes the binary from memory or from the disk cache, and otherwise compiles it."""
        key = self._key(subject)
        with self._locks.setdefault(key, threading.Lock()):
            image = self._images.get(key) or (cache.load(key) if self._uses_disk else None)
            compiled = image is None
            if image is None:
                image = self._compile(subject)
                if self._uses_disk:
                    cache.store(key, image)
            self._images[key] = image
        return Binary(image, compiled)

    def library(self, key: bytes, image: bytes) -> Path | None:
        """A file in the disk cache for the backend to load in place of `image`, if that helps."""
        if self._uses_disk and self._toolchain.loads_from_cache():
            return cache.library(key, image)
        return None

    @property
    def _uses_disk(self) -> bool:
        # A frozen app has none of ferrule's source files to hash into the key. Its keys could then
        # match binaries from another release, so it does not use the disk cache.
        return generator_digest(self._backend) is not None

    def _compile(self, subject: Subject) -> bytes:
        if isinstance(subject, NativeKernel):
            entry, fast_math = subject.__name__, subject._fast_math
        else:
            entry, fast_math = d.ENTRY, subject.fast_math
        return self._toolchain.compile(self.source(subject), entry, fast_math=fast_math)

    @cached_property
    def _toolchain(self) -> Toolchain:
        return TRAITS[self._backend].make_toolchain(self._target, self._driver_version)

    @cached_property
    def _environment(self) -> bytes:
        """A hash of all that affects a binary besides the kernel: target, compiler and emitter."""
        named = _encode(self._backend, self._target, self._toolchain.identity())
        return blake3(named, key=generator_digest(self._backend) or bytes(32)).digest()

    def _key(self, subject: Subject) -> bytes:
        if isinstance(subject, Program):
            subject.validate()  # an invalid program may share its digest with a valid one
            mode = b"debug" if self._debug else b""
            if lower_for_emit(subject).tiles:
                mode += self.tile_method.encode()
            return blake3(mode + subject.cache_digest(), key=self._environment).digest()
        types = tuple(
            (str(p.access), p.is_tensor, p.dtype.name, p.rank) for p in subject._parameters
        )
        options = (
            subject._workgroup_size,
            subject._fast_math,
            subject._dynamic_shared,
            subject._cooperative,
        )
        fields = _encode(subject.__name__, self._native_text(subject), types, options)
        return blake3(b"native" + blake3(fields).digest(), key=self._environment).digest()

    def _native_text(self, kernel: NativeKernel) -> str:
        name, backend = kernel.__name__, self._backend
        if backend not in kernel._sources:
            raise UnavailableError(
                f"{name} has source for {' and '.join(kernel._sources)} only; "
                f"pass {backend}= to run it on this device"
            )
        return kernel._sources[backend]


def _debug_plan(program: Program) -> Plan:
    from ferrule._compile.emit.debug.plan import Plan  # here, since few processes need it

    return Plan(program)


def _length_conditions(
    program: Program, parameters: tuple[d.Parameter, ...]
) -> tuple[LengthCondition, ...]:
    by_name = {decl.name: decl.shape_predicate for decl in program.buffers}
    predicates = (by_name[parameter.name] for parameter in parameters)
    return tuple(
        LengthCondition(slot, flatten(predicate), str(predicate))
        for slot, predicate in enumerate(predicates)
        if predicate is not None
    )


def _encode(*fields: object) -> bytes:
    """Serialises strings, numbers and tuples as Python literals, so no two inputs collide."""
    return ascii(fields).encode()
