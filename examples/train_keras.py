"""Fit a line with Keras on TensorFlow, on a third of a GPU."""

import keras
import numpy

import gpusession

with gpusession.acquire(mem=0.3, backend="tensorflow", fallback="cpu") as dev:
    x = numpy.random.default_rng(0).normal(size=(256, 1))
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, 3 * x, epochs=10, verbose=0)
    print(f"slope {model.get_weights()[0].item():.2f} on {dev.name}")
