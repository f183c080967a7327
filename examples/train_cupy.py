"""Fit a line with CuPy, on a third of a GPU. Without a GPU, NumPy stands in."""

import gpusession

with gpusession.acquire(mem=0.3, fallback="cpu") as dev:
    if dev.device == "cpu":
        import numpy as xp
    else:
        import cupy as xp
    x = xp.linspace(-2, 2, 256)
    slope = 0.0
    for _ in range(100):
        slope -= 0.1 * float((2 * (slope * x - 3 * x) * x).mean())
    print(f"slope {slope:.2f} on {dev.name}")
