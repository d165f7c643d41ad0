"""A ferrule kernel between two PyTorch layers, in place on PyTorch's own memory.

On CUDA the host never waits: `ordered_with` puts the kernel between the two layers on the GPU.
"""

import torch

import ferrule as fr


@fr.kernel
def squared_relu(x: fr.InOut[fr.f32]):
    i = fr.global_id()
    positive = max(x[i], 0.0)
    x[i] = positive * positive


class SquaredReLU(torch.nn.Module):
    """For inference: autograd does not see the kernel."""

    def __init__(self, dev: fr.Device) -> None:
        super().__init__()
        self.dev = dev

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shared, cb = self.dev.from_dlpack(x), self.dev.command_buffer()
        cb.dispatch(squared_relu, [shared], shared.size)
        if x.is_cuda:
            with self.dev.ordered_with(torch.cuda.current_stream()):
                cb.commit()
        else:
            cb.commit().wait()  # the CPU has no stream to order with, so wait for the kernel
        return x


def main() -> None:
    where = "cuda" if torch.cuda.is_available() else "cpu"
    up, down = torch.nn.Linear(512, 2048, device=where), torch.nn.Linear(2048, 512, device=where)
    model = torch.nn.Sequential(up, SquaredReLU(fr.Device(where)), down)
    with torch.no_grad():
        x = torch.randn(64, 512, device=where)
        torch.testing.assert_close(model(x), down(up(x).relu().square()))
    print(f"the kernel matches PyTorch on {where}")


if __name__ == "__main__":
    main()
