"""Trains a small PyTorch model whose activation is a pair of polykern kernels.

    python examples/train.py [--device cuda] [--steps 500] [--compile]

The activation is the snake function, x + sin²(a x) / a, with a frequency `a` that each channel learns.
"""

import argparse
import math

import torch

import polykern as pk


@pk.kernel
def snake_forward(x, a, y):
    i, c = pk.global_id()
    y[i, c] = x[i, c] + math.sin(a[c] * x[i, c]) ** 2 / a[c]


@pk.kernel
def snake_backward(x, a, grad_y, grad_x, grad_a):
    i, c = pk.global_id()
    angle = a[c] * x[i, c]
    slope = math.sin(2 * angle)
    grad_x[i, c] = grad_y[i, c] * (1 + slope)
    pk.atomic_add(grad_a, c, grad_y[i, c] * (angle * slope - math.sin(angle) ** 2) / a[c] ** 2)


snake = pk.torch_op(snake_forward, outputs={"y": "x"}, backward=snake_backward)


class Snake(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.frequency = torch.nn.Parameter(torch.linspace(1, 6, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return snake(x, self.frequency)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a wave with a model that has a custom activation.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args()

    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 64), Snake(64), torch.nn.Linear(64, 64), Snake(64), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to(options.device)
    run = torch.compile(model, fullgraph=True) if options.compile else model
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    x = torch.linspace(-3, 3, 512, device=options.device)[:, None]
    target = torch.sin(4 * x) + 0.3 * x

    for step in range(options.steps + 1):
        loss = torch.nn.functional.mse_loss(run(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
