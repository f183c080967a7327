"""One file for each framework, named after its package."""

from __future__ import annotations

from ..adapter import Adapter
from .cupy import CuPy
from .jax import Jax
from .tensorflow import TensorFlow
from .theano import Theano
from .torch import Torch

ADAPTERS: dict[str, type[Adapter]] = {
    kind.name: kind for kind in (CuPy, Jax, TensorFlow, Theano, Torch)
}
