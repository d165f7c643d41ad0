"""The CPU dialect: C in which a gang of threads runs in lockstep on the vector unit.

`lanes` prints values, `memory` accesses, `control` branches and loops, and `entry` the loops over
workgroups that surround them. kernels/cpu holds the ABI and the primitives.
"""

from ferrule._compile.emit.cpu.entry import emit, emit_native

__all__ = ["emit", "emit_native"]
