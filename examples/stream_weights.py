"""Runs a model too large for the device, by loading each layer while the one before it computes.

The weights take turns in two slots of device memory. All the work is committed at once, and two
events keep the loader and the device in step: `loaded` counts the layers whose weights have
arrived, and `used` counts the layers that have run, whose slot may be overwritten.
"""

import threading

import numpy as np

import ferrule as fr

LAYERS, WIDTH = 12, 256


def read_layer(layer: int) -> np.ndarray:
    """Makes up a layer's weights, in place of a read from disk."""
    return np.random.default_rng(layer).normal(0, WIDTH**-0.5, (WIDTH, WIDTH))


def load(slots: fr.Tensor, loaded: fr.Event, used: fr.Event) -> None:
    try:
        for layer in range(LAYERS):
            weights = read_layer(layer)
            used.wait(max(layer - 1, 0))  # until this slot's last user, layer - 2, has run
            slots[layer % 2].write(weights, ordered=False)  # now, not behind the queued work
            loaded.signal(layer + 1)
    except Exception as error:
        loaded.fail(error)  # skips the waiting work, and `work.wait()` raises the error


def main() -> None:
    dev = fr.Device()
    slots, x = dev.empty((2, WIDTH, WIDTH), fr.f32), dev.tensor(np.ones((2, 1, WIDTH)))
    loaded, used = dev.event(), dev.event()

    cb = dev.command_buffer()
    for layer in range(LAYERS):
        cb.wait_event(loaded, layer + 1)
        fr.ops.matmul(cb, x[layer % 2], slots[layer % 2], x[1 - layer % 2])
        cb.signal_event(used, layer + 1)
    work = cb.commit()
    threading.Thread(target=load, args=(slots, loaded, used)).start()
    work.wait()

    expected = np.ones(WIDTH)
    for layer in range(LAYERS):
        expected = read_layer(layer) @ expected
    np.testing.assert_allclose(x[LAYERS % 2, 0].numpy(), expected, atol=1e-4)
    print(f"{LAYERS} layers went through 2 slots, and match NumPy")


if __name__ == "__main__":
    main()
