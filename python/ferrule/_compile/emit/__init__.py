"""Source text from a `KernelDescriptor`: one printer, and a dialect for each backend."""
