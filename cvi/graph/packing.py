"""Several latents as one vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jax import Array

from cvi.graph.model import Model

Vector = TypeVar("Vector", Array, np.ndarray, Array | np.ndarray)


@dataclass(frozen=True)
class Packing:
    """The order and unconstrained shapes of the latents in a vector."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, model: Model, names: Sequence[str]) -> "Packing":
        """A discrete latent takes one place for each of its entries."""
        latents = (model.latents[name] for name in names)
        return cls(
            tuple(
                (x.name, x.shape if x.free_shape is None else x.free_shape)
                for x in latents
            )
        )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.shapes)

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def unpack(self, vector: Vector) -> dict[str, Vector]:
        """Split the last axis of a NumPy or JAX array by latent."""
        parts, start = {}, 0
        for name, shape in self.shapes:
            end = start + math.prod(shape)
            parts[name] = vector[..., start:end].reshape(vector.shape[:-1] + shape)
            start = end
        return parts
