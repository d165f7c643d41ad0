"""From a kernel to what a device needs: its description, and its binary through the caches."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import cached_property

from blake3 import blake3

from ferrule._compile import cache
from ferrule._compile.sources import generator_digest
from ferrule._compile.toolchain import Toolchain
from ferrule._compile.traits import TRAITS
from ferrule._dtypes import i64
from ferrule._lang.kernel import NativeKernel
from ferrule.errors import UnavailableError, _os_errors
from ferrule.ir import Access, Program, ShapePredicate, lower_for_emit
from ferrule.ir import _descriptor as d
from ferrule.ir._cost import cost
from ferrule.ir._predicates import Test, flatten

Subject = Program | NativeKernel

# Parameter::Kind in csrc/core/seam/pipeline.h
_KINDS = {None: 0, Access.READ_ONLY: 1, Access.WRITE_ONLY: 2, Access.READ_WRITE: 3}
_TENSOR_KIND = 4


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: int
    dtype: int
    rank: int
    predicate: tuple[Test, ...] = ()  # on the length of the array that is bound
    predicate_text: str = ""
    packing: int = 0  # of a native tensor


@dataclass(frozen=True)
class Site:
    array: str
    location: str
    is_signed: bool
    index_bits: int
    width: int
    kind: d.SiteKind


@dataclass(frozen=True)
class Description:
    """The fields of `Signature` in csrc/core/seam/pipeline.h. Equal keys share an executable."""

    key: bytes
    entry: str
    fast_math: bool
    parameters: tuple[Parameter, ...]
    workgroup_size: tuple[int, int, int]
    native: bool
    dynamic_shared: int
    cost: int
    awaits: bool  # on CUDA it calls fr_await_predecessors, so it may start early
    cooperative: bool = False
    wide_index: bool = False
    shared_bytes: int = 0
    sites: tuple[Site, ...] = ()


@dataclass(frozen=True)
class Binary:
    image: bytes  # a shared library, a cubin, or MSL text
    compiled: bool  # False on a cache hit


class Compiler:
    """Thread-safe. Different kernels compile at the same time, and each only once."""

    def __init__(self, backend: str, target: str, driver_version: int = 0) -> None:
        self._backend, self._target, self._driver_version = backend, target, driver_version
        self._images: dict[bytes, bytes] = {}
        self._locks: dict[bytes, threading.Lock] = {}

    def check(self) -> None:
        """Raises `UnavailableError`, saying what to install, if kernels cannot be compiled."""
        with _os_errors("examine the compiler"):
            self._toolchain.identity()

    def check_device(self) -> None:
        """Raises `UnavailableError` if a compiler is installed that cannot serve this device."""
        self._toolchain.check_device()

    def describe(self, subject: Subject) -> Description:
        if isinstance(subject, NativeKernel):
            return Description(
                key=self._key(subject),
                entry=self._toolchain.native_entry(subject),
                fast_math=subject._fast_math,
                parameters=tuple(map(_parameter, subject._parameters)),
                workgroup_size=subject._workgroup_size,
                native=True,
                dynamic_shared=subject._dynamic_shared,
                cost=subject._cost,
                awaits=subject._cuda_awaits,
                cooperative=subject._cooperative,
            )
        kernel = lower_for_emit(subject)
        predicates = {decl.name: decl.shape_predicate for decl in subject.buffers}
        shared = [array for array in kernel.arrays if array.space is d.Space.SHARED]
        return Description(
            key=self._key(subject),
            entry=d.ENTRY,
            fast_math=kernel.fast_math,
            parameters=tuple(_parameter(p, predicates[p.name]) for p in kernel.parameters),
            workgroup_size=kernel.workgroup_size,
            native=False,
            dynamic_shared=sum(array.is_dynamic for array in shared),
            cost=cost(kernel.body),
            awaits=True,
            cooperative=kernel.cooperative,
            wide_index=kernel.index is i64,
            shared_bytes=sum(array.shared_bytes for array in shared),
            sites=tuple(map(_site, kernel.sites)),
        )

    def source(self, subject: Subject) -> str:
        if isinstance(subject, NativeKernel):
            return self._toolchain.wrap(subject, self._native_text(subject))
        return self._toolchain.emit(lower_for_emit(subject))

    def build(self, subject: Subject) -> Binary:
        key = self._key(subject)
        # Without our own sources in it, a key could name another release's binary.
        on_disk = generator_digest(self._backend) is not None
        with self._locks.setdefault(key, threading.Lock()):
            image = self._images.get(key) or (cache.load(key) if on_disk else None)
            compiled = image is None
            if image is None:
                entry, fast_math = (
                    (subject.__name__, subject._fast_math)
                    if isinstance(subject, NativeKernel)
                    else (d.ENTRY, subject.fast_math)
                )
                image = self._toolchain.compile(self.source(subject), entry, fast_math=fast_math)
                if on_disk:
                    cache.store(key, image)
            self._images[key] = image
        return Binary(image, compiled)

    @cached_property
    def _toolchain(self) -> Toolchain:
        return TRAITS[self._backend].make_toolchain(self._target, self._driver_version)

    @cached_property
    def _environment(self) -> bytes:
        """Everything that shapes a binary, other than the kernel."""
        named = _encode(self._backend, self._target, self._toolchain.identity())
        return blake3(named, key=generator_digest(self._backend) or bytes(32)).digest()

    def _key(self, subject: Subject) -> bytes:
        if isinstance(subject, Program):
            subject.validate()  # an invalid program may share its digest with a valid one
            return blake3(subject.cache_digest(), key=self._environment).digest()
        shape = tuple((p.kind, p.dtype, p.rank) for p in map(_parameter, subject._parameters))
        options = (
            subject._workgroup_size,
            subject._fast_math,
            subject._dynamic_shared,
            subject._cooperative,
        )
        fields = _encode(subject.__name__, self._native_text(subject), shape, options)
        return blake3(b"native" + blake3(fields).digest(), key=self._environment).digest()

    def _native_text(self, kernel: NativeKernel) -> str:
        name, backend = kernel.__name__, self._backend
        if backend not in kernel._sources:
            raise UnavailableError(
                f"{name} has source for {' and '.join(kernel._sources)} only; "
                f"pass {backend}= to run it on this device"
            )
        return kernel._sources[backend]


def _parameter(parameter: d.Parameter, predicate: ShapePredicate | None = None) -> Parameter:
    kind = _TENSOR_KIND if parameter.is_tensor else _KINDS[parameter.access]
    return Parameter(
        _text(parameter.name),
        kind,
        parameter.dtype._tag,
        parameter.rank,
        flatten(predicate),
        str(predicate or ""),
        parameter.packing,
    )


def _site(site: d.Site) -> Site:
    array, location = _text(site.array), _text(site.location or "")
    return Site(array, location, site.is_signed, site.index_bits, site.width, site.kind)


def _encode(*fields: object) -> bytes:
    """Of strings, numbers and tuples, whose literals say where each one ends."""
    return ascii(fields).encode()


def _text(value: object) -> str:
    """A file's name may hold bytes that are not UTF-8, which the core would refuse."""
    return str(value).encode(errors="backslashreplace").decode()
