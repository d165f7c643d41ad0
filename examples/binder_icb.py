"""Encoding in Metal's own style: a Binder's slots, and a reused indirect command buffer."""

import numpy as np

import ferrule as fr


@fr.kernel
def diffuse(out: fr.Out[fr.f32], heat: fr.In[fr.f32], rate: fr.f32):
    i, n = fr.global_id(), len(heat)
    out[i] = heat[i] + rate * (heat[(i - 1) % n] - 2 * heat[i] + heat[(i + 1) % n])


def main() -> None:
    dev = fr.Device()
    start = np.zeros(256, np.float32)
    start[128] = 100
    a, b = dev.tensor(start), dev.empty(256, fr.f32)

    # Slots keep their values, so the second dispatch rebinds only what changes.
    with dev.binder() as binder:
        binder.set_pipeline(diffuse)
        binder.bind_f32(0.25, 2)
        for out, heat in (b, a), (a, b):
            binder.bind_tensor(out, 0)
            binder.bind_tensor(heat, 1)
            binder.dispatch_1d(256)

    # Ten steps, encoded once and executed five times. ferrule places the barriers between them.
    icb = dev.indirect_command_buffer(10)
    for step in range(10):
        icb.set(step, diffuse, [b, a, 0.25] if step % 2 == 0 else [a, b, 0.25], 1, 256)
    with dev.binder() as binder:
        binder.optimize_icb(icb, 0, 10)
        for _ in range(5):
            binder.execute_icb(icb, 0, 10)

    heat, stats = a.numpy(), dev.stats()
    print(f"{stats.dispatches} steps, {stats.barriers} barriers")
    print(f"peak {heat.max():.2f}, total {heat.sum():.2f}")


if __name__ == "__main__":
    main()
