"""From nodes to kernels: what to store, what each kernel computes, and its `Program`."""
