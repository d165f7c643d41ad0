"""A Python function as the front end reads it: its syntax, outer names and annotations."""

from __future__ import annotations

import ast
import builtins
import copy
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from ferrule._lang.scopes import Scopes
from ferrule._lang.text import Text, text_of
from ferrule.errors import Error, ProgramError
from ferrule.ir import Location

UNBOUND = object()  # stands for a closed-over variable that has no value yet


class Source:
    """A kernel's or a helper's function. Its text is read at once, and parsed at first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a function defined with `def` is needed, not {function!r}")
        self.function = function
        self.name = function.__name__
        self._text = text_of(function)
        self._enclosing = _defining_locals(function, self._text)
        self._fixed: dict[str, Any] = {}  # outer names that later assignments do not change

    @cached_property
    def tree(self) -> ast.FunctionDef:
        return self._text.parsed(self.function)[0]

    @cached_property
    def scopes(self) -> Scopes:
        return self._text.parsed(self.function)[1]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, follow_wrapped=False)

    def locate(self, node: ast.stmt | ast.expr | ast.arg) -> Location:
        return self._text.locate(node)

    def with_outer_names(self, names: dict[str, Any]) -> Source:
        """The same function, for which `names` hide the closed-over values and globals."""
        fixed = copy.copy(self)
        fixed._fixed = names
        return fixed

    def outer_names(self) -> ChainMap[str, Any]:
        """Closed-over values, globals and builtins, as they are now unless they were fixed."""
        closed = {}
        cells = self.function.__closure__ or ()
        for name, cell in zip(self.function.__code__.co_freevars, cells, strict=True):
            try:
                closed[name] = cell.cell_contents
            except ValueError:
                closed[name] = UNBOUND
        return ChainMap(self._fixed, closed, self.function.__globals__, vars(builtins))

    def annotation(self, name: str) -> object:
        """The evaluated annotation of a parameter, or of "return"; None if there is none."""
        return self.evaluate(self.function.__annotations__.get(name), name)

    def evaluate(self, annotation: object, name: str) -> object:
        """Evaluates an annotation that may be a string. Text that does not parse gives None.

        Under `from __future__ import annotations`, a quoted annotation is a string in a string.
        """
        while isinstance(annotation, str):
            names = ChainMap(self._enclosing, *self.outer_names().maps)
            try:
                annotation = eval(_compiled(annotation), {}, names)
            except SyntaxError:
                return None
            except Error:
                raise
            except Exception as error:
                raise ProgramError(f"the annotation of {name!r} is unknown: {error}") from None
        return annotation


@lru_cache(maxsize=256)
def _compiled(annotation: str) -> CodeType:
    return compile(annotation.strip(), "<annotation>", "eval")


def _defining_locals(function: FunctionType, text: Text) -> dict[str, Any]:
    """The locals of the enclosing function or class that `function`'s annotations name.

    A name that only a string annotation uses is not in the closure. So it is copied now, from the
    frame that is executing the `def`.
    """
    code = function.__code__
    if "." not in code.co_qualname:
        return {}
    texts = [x for x in function.__annotations__.values() if isinstance(x, str)]
    words = re.findall(r"\w+", " ".join(texts + text.postponed_annotations()))
    frame: FrameType | None = sys._getframe() if words else None
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    visible = frame.f_locals if frame else {}
    return {name: visible[name] for name in words if name in visible}


class Helper:
    """A function that kernels may call. It is inlined at each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Source(function)
        self.__name__, self.__doc__ = function.__name__, function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ProgramError(f"{self.__name__} is an @fr.func, and works only inside a kernel")
