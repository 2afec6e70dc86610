"""A fitted posterior is a product of parts, which need neither model nor data."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Set
from typing import Any

import numpy as np
from jax import Array
from numpyro.distributions import Distribution

Draws = dict[str, np.ndarray]  # By site, with draws along the first axis.


class Part(ABC):
    """The distribution of some latents: a registered dataclass of NumPy arrays."""

    @property
    @abstractmethod
    def sites(self) -> tuple[str, ...]: ...

    @abstractmethod
    def draw(self, key: Array) -> dict[str, Array]:
        """Draw constrained values once; traceable."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        """Draw n times on the host, compiling as little as possible."""

    def restricted(self, sites: Set[str]) -> "Part":
        """A part with at least those of its sites, which may be quicker to draw."""
        return self

    def with_density(
        self, rng: np.random.Generator, n: int
    ) -> tuple[Draws, np.ndarray] | None:
        """Draw what has a closed form, with its log density up to a constant."""
        return None

    @abstractmethod
    def marginal(self, site: str) -> Distribution | None:
        """One site's distribution, if it has a closed form."""


class Deferred(ABC):
    """A field of a part that is computed only if it is read, saved or pickled."""

    @abstractmethod
    def value(self) -> Any: ...

    def __reduce__(self) -> tuple:
        return copy.copy, (self.value(),)
