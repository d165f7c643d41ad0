"""The dialect of a debug device: scalar C for one thread, which tells a checker what it does.

The checker is in csrc/cpu/debug, and kernels/cpu/debug.h is the interface to it. It runs the
threads of a dispatch one at a time, and finds races from their accesses. The generated code finds
the uses of unwritten values itself, with a taint beside each value that could come from one.

    plan.py      which values need a taint or must outlive a pause, and the number of each site
    tables.py    what the checker is told about the arrays and the sites
    source.py    the C
"""

UNOPTIMISED = "// ferrule: too long to optimise"  # the first line of a kernel that gets -O0
