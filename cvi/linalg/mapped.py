"""A Gaussian that is sparse in other coordinates than those which are drawn."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cvi.linalg.interface import PrecisionFactor
from cvi.linalg.rows import Rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedFactor(PrecisionFactor):
    """P⁻¹ = T Q⁻¹ Tᵀ, where `inner` is Q and `matrix` is T."""

    matrix: Rows
    log_jacobian: jax.Array  # log |det T|.
    inner: PrecisionFactor

    @property
    def noise_size(self) -> int:
        return self.inner.noise_size

    def solve(self, b: jax.Array) -> jax.Array:
        return self.matrix.matvec(self.inner.solve(self.matrix.rmatvec(b)))

    def log_det(self) -> jax.Array:
        return self.inner.log_det() - 2 * self.log_jacobian

    def variances(self, rows: Rows) -> jax.Array:
        """By a solve for each row, since A T need not lie in the pattern of Q."""
        dense = rows.to_dense()
        solved = jnp.vectorize(self.solve, signature="(n)->(n)")(dense)
        return dense @ solved.mT if rows.bundled else jnp.sum(dense * solved, axis=1)

    def correlate(self, noise: jax.Array) -> jax.Array:
        return self.matrix.matvec(self.inner.correlate(noise))
