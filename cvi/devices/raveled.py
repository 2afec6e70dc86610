"""A pytree of floats as one vector, so that arithmetic on it compiles one kernel."""

import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cvi.devices.arrays import Tree, is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Raveled:
    vector: Any
    structure: Any = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        xp = jnp if is_traced(leaves) else np
        vector = xp.concatenate([xp.ravel(xp.asarray(x, float)) for x in leaves])
        return cls(vector, structure, tuple(map(np.shape, leaves)))

    def blank(self) -> Tree:
        """The shapes alone, as float64 arrays on the host."""
        return self.structure.unflatten(np.broadcast_to(0.0, x) for x in self.shapes)

    def tree(self) -> Tree:
        vector = self.vector if is_traced(self.vector) else np.asarray(self.vector)
        spans = pairwise(accumulate(map(math.prod, self.shapes), initial=0))
        return self.structure.unflatten(
            vector[slice(*span)].reshape(shape)
            for span, shape in zip(spans, self.shapes, strict=True)
        )
