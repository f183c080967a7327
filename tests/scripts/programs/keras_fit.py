"""Keras on JAX, with a registered layer, a global policy and a model that is loaded again."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers

keras.mixed_precision.set_global_policy("mixed_bfloat16")
keras.config.set_epsilon(1e-5)


@keras.saving.register_keras_serializable(package="lab")
class Scale(layers.Layer):
    def build(self, input_shape):
        self.factor = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.factor


@keras.saving.register_keras_serializable(package="lab")
def root_error(y_true, y_pred):
    return keras.ops.sqrt(keras.ops.square(y_true - y_pred) + keras.config.epsilon())


def train(rate):
    keras.utils.set_random_seed(1)
    x = np.random.normal(size=(32, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1), Scale()])
    model.compile(optimizer=keras.optimizers.SGD(rate), loss=root_error)
    log = keras.callbacks.CSVLogger("history.csv")
    model.fit(x, x.sum(1, keepdims=True), epochs=2, batch_size=8, verbose=2, callbacks=[log])
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    print(loaded.layers[0].dtype_policy.name)
    return float(loaded.predict(x, verbose=0).astype("float32").sum())


if __name__ == "__main__":
    print("result", train(0.1))
