"""The CPU dialect: C in which a gang of threads runs in lockstep on the vector unit.

docs/cpu.md explains the design, shows the C, and says which file does what.
"""

from ferrule._compile.emit.cpu.native import emit_native
from ferrule._compile.emit.cpu.source import emit

__all__ = ["emit", "emit_native"]
