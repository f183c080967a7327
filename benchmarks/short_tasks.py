"""Trainings of 200 small steps. They know nothing of gpusession."""

import time

import training

STEPS = 200


def run(framework):
    """Gives the Unix times at which it began and ended."""
    began = time.time()
    assert {"torch": with_torch, "jax": with_jax, "cupy": with_cupy}[framework]()
    return began, time.time()


def with_torch():
    return training.train(STEPS)


def with_jax():
    import jax

    x = jax.numpy.ones((64, 256))
    gradient = jax.grad(lambda weights: jax.numpy.tanh(x @ weights).mean())
    step, weights = jax.jit(lambda weights: weights - 0.1 * gradient(weights)), x.T * 0
    for _ in range(STEPS):
        weights = step(weights)
    return float(weights[0, 0]) < 0


def with_cupy():
    import cupy

    x, weights = cupy.ones((64, 256), "f4"), cupy.zeros((256, 64), "f4")
    for _ in range(STEPS):
        weights -= 1e-4 * x.T @ (1 - cupy.tanh(x @ weights) ** 2)
    return float(weights[0, 0]) < 0
