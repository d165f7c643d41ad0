"""A ferrule kernel as a PyTorch layer, with a second kernel for its gradient.

The kernels run on PyTorch's own memory. On CUDA they follow the current stream, with no host wait.
"""

import torch

import ferrule as fr
import ferrule.torch


@fr.kernel
def squared_relu(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
    i = fr.global_id()
    positive = max(x[i], 0.0)
    out[i] = positive * positive


@fr.kernel
def squared_relu_gradient(grad: fr.In[fr.f32], x: fr.In[fr.f32], out: fr.Out[fr.f32]):
    i = fr.global_id()
    out[i] = 2.0 * max(x[i], 0.0) * grad[i]


activation = ferrule.torch.op(squared_relu, backward=ferrule.torch.op(squared_relu_gradient))


class SquaredReLU(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return activation(x)


def main() -> None:
    where = "cuda" if torch.cuda.is_available() else "cpu"
    up, down = torch.nn.Linear(512, 2048, device=where), torch.nn.Linear(2048, 512, device=where)
    model = torch.nn.Sequential(up, SquaredReLU(), down)
    x = torch.randn(64, 512, device=where, requires_grad=True)
    expected = down(up(x).relu().square())
    expected_gradient = torch.autograd.grad(expected.sum(), x)
    # Any backend works. This one traces both passes, and needs no C++ compiler.
    for run in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        y = run(x)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected_gradient)
    print(f"the kernel matches PyTorch on {where}")


if __name__ == "__main__":
    main()
