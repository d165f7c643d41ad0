import numpy as np
import pytest

import binder_icb
import stream_weights


@pytest.fixture(autouse=True)
def _default_device(backend, monkeypatch):
    monkeypatch.setenv("FERRULE_DEVICE", backend)


def test_binder_and_icb(capsys):
    heat = 100.0 * (np.arange(256) == 128)
    for _ in range(52):
        heat = (np.roll(heat, 1) + 2 * heat + np.roll(heat, -1)) / 4
    binder_icb.main()
    assert (
        capsys.readouterr().out == f"52 steps, 50 barriers\npeak {heat.max():.2f}, total 100.00\n"
    )


def test_streamed_weights(capsys):
    stream_weights.main()
    assert "match NumPy" in capsys.readouterr().out


def test_a_loader_that_fails_does_not_hang_the_model(monkeypatch):
    def read_layer(layer):
        if layer == 3:
            raise OSError("the disk is gone")
        return np.eye(stream_weights.WIDTH)

    monkeypatch.setattr(stream_weights, "read_layer", read_layer)
    with pytest.raises(OSError, match="the disk is gone"):
        stream_weights.main()
