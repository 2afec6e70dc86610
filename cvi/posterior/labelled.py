"""Draws of continuous latents, each with labels that were drawn given it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from cvi.posterior.part import Deferred, Draws
from cvi.posterior.particles import Particles


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Labelled(Particles):
    """Labels are stored in the narrowest type that holds them."""

    def draw(self, key: Array) -> dict[str, Array]:
        return jax.tree.map(widened, super().draw(key))

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        return {name: widened(x) for name, x in super().sample(rng, n).items()}


def widened(x: Any) -> Any:
    return x if x.dtype.kind == "f" else x.astype(int)


@dataclass(frozen=True, eq=False)
class LazyRows(Deferred):
    """An array whose rows are computed when they are first read.

    Each draw of a long chain costs as much as one of the correction, and few are read.
    """

    count: int
    rows: Callable[[np.ndarray], np.ndarray]

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return self.rows(np.arange(self.count)[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.value(), dtype)

    def value(self) -> np.ndarray:
        return self[:]
