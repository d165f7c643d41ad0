"""The CPU's lowering of tiles: one array for each tile, and one call for each step.

docs/cpu.md explains the design, and says which file does what.
"""

from ferrule._compile.emit.cpu.tiles.packing import Machine
from ferrule._compile.emit.cpu.tiles.plan import plan_tiles
from ferrule._compile.emit.cpu.tiles.steps import Engine

__all__ = ["Engine", "Machine", "plan_tiles"]
