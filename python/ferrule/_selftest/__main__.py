"""Runs one Metal probe: `python -m ferrule._selftest NAME SECONDS`."""

import sys

from ferrule._selftest import probes

print(probes.ask(sys.argv[1], float(sys.argv[2])))
