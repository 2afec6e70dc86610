"""The one distribution that a fit describes."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from cvi.posterior.part import Draws, Part


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """The product of independent parts."""

    parts: tuple[Part, ...]
    params: dict[str, Any]  # The fitted values of the model's `param` sites.

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        return {
            name: x for part in self.parts for name, x in part.sample(rng, n).items()
        }

    def draw(self, key: Array) -> dict[str, Array]:
        """Draw once; traceable."""
        pairs = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        return {name: x for part, key in pairs for name, x in part.draw(key).items()}


def generator(key: Array) -> np.random.Generator:
    """Seed a host generator from a JAX key, which compiles nothing."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(
            f"The first argument must be a key such as jax.random.key(0), not {key!r}."
        )
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
