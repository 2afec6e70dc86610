"""The affine maps from a field to its residuals and predictors."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cvi.linalg.interface import ScaledTerm
from cvi.linalg.rows import Rows, bundle


class Affine(NamedTuple):
    """offset + A x. Where θ only rescales columns, A is also `base` · diag(`scale`)."""

    offset: Array
    rows: Rows
    base: Rows | None = None
    scale: Array | None = None

    @classmethod
    def of(cls, members: Sequence[tuple[Array, Rows]]) -> "Affine":
        """One predictor for each row, or a bundle of several."""
        if len(members) == 1:
            return cls(*members[0])
        offsets, rows = zip(*members, strict=True)
        return cls(jnp.stack(offsets, axis=1), bundle(rows))

    def __call__(self, x: Array) -> Array:
        if self.base is None or self.scale is None:
            return self.offset + self.rows.matvec(x)
        return self.offset + self.base.matvec(self.scale * x)

    def pull(self, slopes: Array) -> Array:
        """Aᵀ times a number for each row."""
        if self.base is None or self.scale is None:
            return self.rows.rmatvec(slopes)
        return self.scale * self.base.rmatvec(slopes)

    def term(self, weight: Array, gain: Array | None = None) -> ScaledTerm:
        """gain · Aᵀ W A, with as much of θ as possible kept out of the rows."""
        if gain is None:
            return self.base or self.rows, weight, self.scale
        scale = jnp.ones(self.rows.size) if self.scale is None else self.scale
        return self.base or self.rows, weight, scale * jnp.sqrt(gain)
