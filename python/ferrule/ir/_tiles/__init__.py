"""Tiles in the IR: two-dimensional values that a whole workgroup holds.

    nodes       the public statements
    shapes      the rules for a tile's sides, and for broadcasting
    lowering    checks those statements, and turns them into `steps`
    fusion      merges elementwise steps into maps, and removes copies
    ordering    adds the barriers between a tile's memory access and the workgroup's others
    lifetimes   tells an emitter which tiles may share memory
    expansion   replaces every tile step with scalar ones: the fallback, and the oracle

An emitter with matrix instructions prints the six kinds of step in `steps` itself.
"""
