"""Kernels that are written in Python, and the decorators that make them."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import operator
import pickle
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast, overload

import numpy as np

from ferrule._dtypes import DType, i32
from ferrule._lang.dispatchable import Dispatchable, Origin
from ferrule._lang.options import DEFAULTS, NOT_GIVEN, Options, checked_option
from ferrule._lang.snapshot import Snapshot
from ferrule._lang.source import Helper
from ferrule._lang.templates import Choices, Definition
from ferrule.errors import ProgramError
from ferrule.ir import Program

T = TypeVar("T", bound=Callable[..., Any])


class Kernel(Dispatchable):
    """An `ir.Program` with a name, or a template of one. `@fr.kernel` makes one from a function.

    A kernel belongs to no device. It is compiled at its first use on each. It pickles as its
    program, and a template as a reference to its module and name. Call the constructor to name a
    program that you built with `fr.ir` or read with `Program.from_wire`.

    Args:
        program: The kernel's code.
        name: The name that errors, profiles and explanations show.

    Raises:
        TypeError: `program` is not an `ir.Program`.
    """

    __module__ = "ferrule"

    _program: Program | None = None  # None until it is translated, and always in a template
    _choices: Choices | None = None  # None if the kernel has only its program
    _options_in_code: tuple[str, ...] = ()  # of an unpickled kernel: see `Choices`

    def __init__(self, program: Program, name: str = "kernel") -> None:
        if not isinstance(program, Program):
            raise TypeError(f"a Program is needed, not {program!r}; a kernel has its .program")
        super().__init__(name)
        self._program = program

    @staticmethod
    def _from(choices: Choices, name: str, origin: Origin) -> Kernel:
        """A kernel whose function has not been translated."""
        made = Kernel.__new__(Kernel)
        Dispatchable.__init__(made, name)
        made._choices, made._origin = choices, origin
        made.__doc__ = choices.definition.source.function.__doc__
        return made

    @property
    def program(self) -> Program:
        """The kernel's code, as an immutable `ir.Program`.

        Raises:
            ProgramError: The kernel is a template that still needs a constant or a type.
        """
        if self._program is None:
            assert self._choices
            self._program = self._choices.program(self.__name__)
        return self._program

    def specialize(self, /, **given: Any) -> Kernel:
        """Returns the kernel for some constants, types and options. This kernel is unchanged.

        The result is remembered, so the same choices give the same object, in any order and over
        any number of calls. 1, 1.0 and True are different constants. Choices may be left for a
        later call, which may also replace earlier ones. Once none is open, the function is
        translated.

        Args:
            **given: By name: the value of a keyword-only parameter, which must be hashable; the
                dtype of a parameter that is annotated with `Any`; or an option of `fr.kernel`.

        Raises:
            ProgramError: A name is unknown, a value is not valid, or the function is not a valid
                kernel with these choices. A kernel that was unpickled or made from a `Program`,
                or never was a template, takes only `workgroup_size`, `checked` and `fast_math`.

        Example:
            >>> from typing import Any
            >>> @fr.kernel
            ... def power(x: fr.InOut[Any], *, N):
            ...     x[fr.global_id()] **= N
            >>> cube = power.specialize(N=3, workgroup_size=64)
            >>> x = dev.tensor([1, 2, 3], fr.i32)
            >>> submitted = cube[3](x)
            >>> x.numpy().tolist()
            [1, 8, 27]
            >>> cube is power.specialize(workgroup_size=64).specialize(N=3)
            True
        """
        if self._choices is None:
            return self._with_options(given)
        choices = self._choices.extended(self.__name__, given)
        kernels: dict[Hashable, Kernel] = choices.definition.kernels
        kernels.setdefault(self._choices.key, self)
        if made := kernels.get(choices.key):
            return made
        made = Kernel._from(choices.with_constants_as_they_are(), self.__name__, self._origin)
        made._translate_if_complete()
        return kernels.setdefault(choices.key, made)  # threads that race all get the first

    def _translate_if_complete(self) -> None:
        if self._choices and self._choices.are_complete:
            self._program = self._choices.program(self.__name__)

    def _with_options(self, given: dict[str, Any]) -> Kernel:
        """`specialize` for a kernel that has only its program."""
        free = [name for name in DEFAULTS if name not in ("index", *self._options_in_code)]
        if others := [name for name in given if name not in free]:
            raise ProgramError(
                f"{self.__name__} is a finished program, which takes {', '.join(free) or 'nothing'}"
                f" but no other {others[0]!r}; choose that in @fr.kernel, or specialize a template"
            )
        current = {name: getattr(self.program, name) for name in DEFAULTS}
        options = Options.of(current | {name: checked_option(name, x) for name, x in given.items()})
        kernels: dict[Options, Kernel] = vars(self).setdefault("_variants", {})
        kernels.setdefault(Options.of(current), self)
        if options not in kernels:
            made = copy.copy(self)
            vars(made)["_variants"] = kernels
            made._program = dataclasses.replace(self.program, **vars(options))
            made._program.validate()
            kernels.setdefault(options, made)
        return kernels[options]

    @property
    def _takes_any_dtype(self) -> bool:
        """Whether each dispatch gives the type of some array."""
        return bool(self._choices and self._choices.open_arrays)

    def _for_dtypes(self, dtypes: Sequence[DType | None]) -> Kernel:
        """The finished kernel for a dispatch. `dtypes` has None for each argument that is not a
        tensor, and is empty where there are no arguments to look at."""
        if self._choices is None or self._choices.are_complete:
            return self
        return self.specialize(**self._choices.dtypes_from(self.__name__, dtypes))

    def __copy__(self) -> Kernel:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        vars(twin).pop("_variants", None)
        return twin

    def __deepcopy__(self, memo: object) -> Kernel:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._choices and not self._choices.are_complete:
            return _imported_template, self._reference(self._choices)
        state: dict[str, Any] = {"__doc__": self.__doc__} if "__doc__" in vars(self) else {}
        if in_code := self._choices.options_in_code if self._choices else self._options_in_code:
            state["_options_in_code"] = in_code
        return Kernel, (self.program, self.__name__), state or None

    def _reference(self, choices: Choices) -> tuple[str, dict[str, Any]]:
        """The arguments of `_imported_template` that give this template."""
        function = choices.definition.source.function
        path, found = f"{function.__module__}:{function.__qualname__}", None
        with suppress(ImportError, AttributeError, ValueError):
            found = _imported(path)._choices
        if not (found and found.definition is choices.definition):
            raise pickle.PicklingError(
                f"the template {self.__name__} is pickled by name, and is not found as {path}; "
                "define it at the top level of a module, or specialize it fully and pickle that"
            )
        return path, {**choices.dtypes, **choices.values}


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    return operator.attrgetter(name)(importlib.import_module(module))


def _imported_template(path: str, given: dict[str, Any]) -> Kernel:
    """Pickles of templates name this function."""
    return cast(Kernel, _imported(path)).specialize(**given)


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    workgroup_size: int | Sequence[int] = 256,
    checked: bool = True,
    fast_math: bool = False,
    index: DType | str | type | np.dtype[Any] = i32,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    workgroup_size: int | Sequence[int] = NOT_GIVEN["workgroup_size"],
    checked: bool = NOT_GIVEN["checked"],
    fast_math: bool = NOT_GIVEN["fast_math"],
    index: DType | str | type | np.dtype[Any] = NOT_GIVEN["index"],
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """A decorator that translates a Python function into a `Kernel` for every backend.

    The function's body is what one thread does. Annotate each parameter as an array, with `fr.In`,
    `fr.Out` or `fr.InOut`, or as a scalar, with a dtype such as `fr.f32`. The body may use
    assignments, `if`, `for` over `range`, `while`, Python's operators, helpers marked `@fr.func`,
    and intrinsics such as `fr.global_id`. docs/kernels.md describes the language.

    Translation happens when the function is defined, and reads its globals and closed-over values
    as constants. Each device compiles the kernel at its first use. Write `@fr.kernel`, or
    `@fr.kernel(...)` to give options.

    The kernel is a template if a parameter's type is `typing.Any`, as in `fr.In[Any]`, or if a
    keyword-only parameter has no default. An array's type then comes from each dispatch's tensor,
    and `Kernel.specialize` gives the rest. Keyword-only parameters are constants, and one that is
    named after an option has that option's value. A template is translated when nothing is left
    open, with the globals that it had when it was defined.

    Args:
        function: A function defined with `def`, whose source can be read. It has at most 30
            positional parameters, with no defaults.
        workgroup_size: The threads in a workgroup, at most 1,024: a number, or a tuple for up to
            three axes. A kernel with shared memory, barriers or SIMD operations runs only in whole
            workgroups of this size. For any other kernel it is a default.
        checked: Whether array indices are bounds-checked. A bad index then touches no memory, and
            fails the submission with `KernelError`. Without checks it can corrupt any memory.
        fast_math: Whether the compiler may fuse and approximate floating-point operations.
        index: The type of ids and lengths, `fr.i32` or `fr.i64`. A grid or a tensor too large for
            it is refused at dispatch.

    Raises:
        ProgramError: An option is out of range, or the function is not a valid kernel. The message
            then quotes the line at fault.

    Example:
        >>> @fr.kernel
        ... def saxpy(a: fr.f32, x: fr.In[fr.f32], y: fr.InOut[fr.f32]):
        ...     i = fr.global_id()
        ...     y[i] += a * x[i]
        >>> x, y = dev.tensor([1.0, 2.0, 3.0]), dev.tensor([0.5, 0.5, 0.5])
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(saxpy, [10.0, x, y], threads=3)
        >>> y.numpy().tolist()
        [10.5, 20.5, 30.5]
    """
    given = zip(DEFAULTS, (workgroup_size, checked, fast_math, index), strict=True)
    options = {name: checked_option(name, x) for name, x in given if x is not NOT_GIVEN[name]}

    def define(function: Callable[..., None]) -> Kernel:
        definition = Definition(function, options)
        choices = Choices(definition, Snapshot.of(definition.source))
        defined = Kernel._from(choices, function.__name__, Origin.USER)
        defined._translate_if_complete()
        if not (definition.generic or definition.constants or choices.options_in_code):
            defined._choices = None  # or the kernel would keep alive whatever it closes over
        return defined

    return define if function is None else define(function)


def func(function: T) -> T:
    """A decorator that marks a helper function, which kernels and other helpers may call.

    The helper is inlined at each call, so mistakes in its body are reported when a kernel that
    calls it is defined. Calling it outside a kernel raises `ProgramError`.

    Args:
        function: A function defined with `def`, in the same language as a kernel. It may take
            arrays, defaults and keywords, and return values. Annotations are optional, and a scalar
            annotation converts the value.

    Example:
        >>> @fr.func
        ... def clamp(value, low=0.0, high=1.0):
        ...     return min(max(value, low), high)
        >>> @fr.kernel
        ... def relu6(x: fr.InOut[fr.f32]):
        ...     i = fr.global_id()
        ...     x[i] = clamp(x[i], high=6.0)
        >>> x = dev.tensor([-1.0, 2.5, 9.0])
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(relu6, [x], threads=3)
        >>> x.numpy().tolist()
        [0.0, 2.5, 6.0]
    """
    return cast(T, Helper(function))


def op_kernel(
    origin: Origin = Origin.OP, **options: Any
) -> Callable[[Callable[..., None]], Kernel]:
    """`kernel` for the ops, whose import must be quick: the function is not even parsed until used.

    So its globals are read at each translation. The kernel's name has no leading underscores.
    """
    checked = {name: checked_option(name, value) for name, value in options.items()}
    return lambda function: Kernel._from(
        Choices(Definition(function, checked)), function.__name__.lstrip("_"), origin
    )
