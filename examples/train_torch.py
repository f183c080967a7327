"""Fit a line with PyTorch, on a third of a GPU."""

import torch

import gpusession

with gpusession.acquire(mem=0.3, fallback="cpu") as dev:
    x = torch.randn(256, 1, device=dev.device)
    model = torch.nn.Linear(1, 1).to(dev.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (model(x) - 3 * x).square().mean().backward()
        optimizer.step()
    print(f"slope {model.weight.item():.2f} on {dev.name}")
