"""The kernel language: turns a Python function into an `ir.Program`."""
