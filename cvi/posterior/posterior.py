"""The one distribution that a fit describes."""

from collections.abc import Set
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

    def restricted(self, sites: Set[str]) -> "Posterior":
        """The distribution of some latents, with any that are drawn along with them."""
        parts = (x.restricted(sites) for x in self.parts if sites & set(x.sites))
        return Posterior(tuple(parts), self.params)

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


def default_generator() -> np.random.Generator:
    """The generator of `jax.random.key(0)`, without compiling that."""
    return np.random.default_rng(np.zeros(2, np.uint32))
