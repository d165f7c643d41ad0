"""The C functions of a kernel, and where their variables live.

A variable that one function uses is a local of that function. A variable that several use, which
happens only in a kernel that is cut into pieces, is a member of a struct, the frame.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Set

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.names import Variable
from ferrule._compile.emit.writer import Writer
from ferrule._dtypes import DType
from ferrule.ir._arithmetic import carrier


class Function(Writer):
    """The body of a C function, and the variables that it refers to.

    The body has no declarations of its own `Variable`s. They go at the top of the function, so that
    both copies see them and a goto may jump anywhere.
    """

    def __init__(self, in_frame: Set[Variable]) -> None:
        super().__init__(depth=1)
        self._in_frame = in_frame
        self.locals: dict[Variable, None] = {}  # in order of first use

    def ref(self, variable: Variable) -> str:
        """The C expression for a variable. Records that this function uses the variable."""
        if variable in self._in_frame:
            return f"{names.FRAME}->{variable.name}"
        self.locals[variable] = None
        return variable.name

    def assign(self, target: str, value: str) -> None:
        self.line(f"{target} = {value};")


class Unit:
    """A translation unit under construction."""

    def __init__(self, frame: list[Variable]) -> None:
        self.frame = frame
        self._in_frame = frozenset(frame)
        self.entry = Function(self._in_frame)
        self.pieces: list[Function] = []
        self.macros: dict[str, None] = {}  # the instances of memory.h's macros that the code needs
        self.tile_functions: dict[str, str] = {}  # each one's name, by its parameters and body

    def instantiate(self, macro: str, storage: DType) -> str:
        """Has a macro of memory.h define its functions for a type. Returns their names' suffix."""
        self.macros[f"{macro}({storage}, {carrier(storage)}, {8 * storage.itemsize})"] = None
        return storage.name

    def add_piece(self) -> Function:
        self.pieces.append(Function(self._in_frame))
        return self.pieces[-1]

    def shared_locals(self) -> list[Variable]:
        """The variables that are locals of more than one function, and so belong in the frame."""
        users = Counter(v for function in (self.entry, *self.pieces) for v in function.locals)
        return [variable for variable, count in users.items() if count > 1]
