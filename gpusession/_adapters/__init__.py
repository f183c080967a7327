"""One file for each framework.

Children run this package without gpusession being installed for them (see ``_boot``). So it, and
what it imports, keeps to the standard library and to the syntax of Python 3.7.
"""

from __future__ import annotations

from .base import Adapter
from .cupy import CuPy
from .jax import Jax
from .tensorflow import TensorFlow
from .theano import Theano
from .torch import Torch

ADAPTERS: dict[str, type[Adapter]] = {a.name: a for a in (Torch, TensorFlow, Jax, CuPy, Theano)}
