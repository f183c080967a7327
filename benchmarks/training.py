"""A small training that cannot fill a large GPU by itself. It knows nothing of gpusession."""

import sys
import time

STEPS = 6000


def train(steps=STEPS):
    """Gives the milliseconds that each block of 100 steps took."""
    import torch
    from torch import nn

    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    images = torch.randn(64, 1, 28, 28, device="cuda")
    labels = torch.randint(10, (64,), device="cuda")
    times = []
    for _ in range(steps // 100):
        start = time.perf_counter()
        for _ in range(100):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        assert loss.isfinite()
        times.append((time.perf_counter() - start) * 1000)
    return times


if __name__ == "__main__":
    sys.exit(not train())
