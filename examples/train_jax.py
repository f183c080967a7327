"""Fit a line with JAX, on a third of a GPU."""

import jax

import gpusession

with gpusession.acquire(mem=0.3, fallback="cpu") as dev:
    x = jax.random.normal(jax.random.key(0), (256,))
    gradient = jax.jit(jax.grad(lambda slope: ((slope * x - 3 * x) ** 2).mean()))
    slope = 0.0
    for _ in range(100):
        slope -= 0.1 * gradient(slope)
    print(f"slope {slope:.2f} on {dev.name}")
