"""The CPU's lowering of tiles: one array for each tile, and one call for each step.

docs/cpu.md explains the design, and says which file does what.
"""
