"""JAX with optax: functions that are jitted at the top, and pytrees of the script's own."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_threefry_partitionable", False)

TRUTH = jnp.array([1.0, -2.0, 0.1])
KEY = jax.random.key(0)
clip = optax.clip_by_global_norm(1.0)


@jax.tree_util.register_pytree_node_class
class Linear:
    def __init__(self, weights, bias):
        self.weights, self.bias = weights, bias

    def tree_flatten(self):
        return (self.weights, self.bias), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@jax.tree_util.register_dataclass
@dataclass
class Batch:
    x: jax.Array
    y: jax.Array
    name: str = field(default="train", metadata={"static": True})


class Bounds:
    def __init__(self, low):
        self.low = low


jax.tree_util.register_pytree_with_keys(
    Bounds,
    lambda bounds: ([(jax.tree_util.GetAttrKey("low"), bounds.low)], None),
    lambda _, leaves: Bounds(*leaves),
)


class State(NamedTuple):
    model: Linear
    optimizer: optax.OptState


@jax.custom_jvp
def soften(x):
    return jnp.log1p(x)


@soften.defjvp
def soften_jvp(primals, tangents):
    return soften(*primals), tangents[0] / (1 + primals[0])


@jax.jit
def loss_of(model, batch):
    return soften(jnp.mean((batch.x @ model.weights + model.bias - batch.y) ** 2))


@partial(jax.jit, static_argnames="optimizer")
def step(state, batch, optimizer):
    loss, gradients = jax.value_and_grad(loss_of)(state.model, batch)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer)
    return State(optax.apply_updates(state.model, updates), optimizer_state), loss


def train(rate):
    x = jax.random.normal(KEY, (16, 3))
    batch, model = Batch(x, x @ TRUTH), Linear(jnp.zeros(3), jnp.zeros(()))
    optimizer = optax.chain(clip, optax.adam(rate))
    state = State(model, optimizer.init(model))
    for path, leaf in jax.tree.leaves_with_path([batch, model, Bounds(TRUTH)]):
        print(jax.tree_util.keystr(path), leaf.shape)
    for number in range(3):
        state, loss = step(state, batch, optimizer)
        print(number, loss, loss.dtype)
    return float(loss)


if __name__ == "__main__":
    print("result", train(0.1))
