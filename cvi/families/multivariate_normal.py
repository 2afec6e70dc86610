"""The Gaussian family with a dense covariance."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cvi.families.arrays import (
    all_finite,
    cholesky,
    inverse,
    invert_triangle,
    join,
    log_determinant,
    matvec,
    outer,
    pack,
    packed_identity,
    unpack,
)
from cvi.families.family import Family


@dataclass(frozen=True)
class MultivariateNormal(Family):
    """T(x) = (x, pack xxᵀ) and η = (Pμ, −pack P/2), for precision P."""

    size: int

    event_dim = 1
    support = dist.constraints.real_vector

    def statistics(self, x: jax.Array) -> jax.Array:
        return join(x, pack(outer(x, x)))

    def log_partition(self, eta: jax.Array) -> jax.Array:
        mean, root = self._mean_root(eta)
        quadratic = jnp.sum(mean * eta[..., : self.size], -1)
        constant = self.size * math.log(2 * math.pi)
        return (quadratic + log_determinant(root) + constant) / 2

    def contains(self, eta: jax.Array) -> jax.Array:
        return all_finite(eta) & jnp.isfinite(log_determinant(self._tril(eta)))

    def distribution(self, eta: jax.Array) -> dist.MultivariateNormal:
        # Factorising P in reverse order gives the lower factor of its inverse.
        linear, quadratic = self.moments(eta)
        root = invert_triangle(cholesky(-2 * quadratic[..., ::-1, ::-1]))
        scale_tril = root.mT[..., ::-1, ::-1]
        mean = matvec(scale_tril, matvec(scale_tril.mT, linear))
        return dist.MultivariateNormal(mean, scale_tril=scale_tril, validate_args=False)

    def from_distribution(self, distribution: dist.MultivariateNormal) -> jax.Array:
        self._require(distribution, dist.MultivariateNormal)
        return self._from_mean_tril(distribution.mean, distribution.scale_tril)

    def initial(self) -> np.ndarray:
        return np.concatenate([np.zeros(self.size), -packed_identity(self.size) / 2])

    def moments(self, m: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(E x, E xxᵀ)."""
        return m[..., : self.size], unpack(m[..., self.size :])

    def expectation(self, eta: jax.Array) -> jax.Array:
        mean, root = self._mean_root(eta)
        return join(mean, pack(root.mT @ root + outer(mean, mean)))

    def natural(self, m: jax.Array) -> jax.Array:
        mean, second = self.moments(m)
        return self._from_mean_tril(mean, cholesky(second - outer(mean, mean)))

    def entropy(self, eta: jax.Array) -> jax.Array:
        constant = self.size * math.log(2 * math.pi * math.e)
        return (constant - log_determinant(self._tril(eta))) / 2

    def kl(self, eta: jax.Array, other: jax.Array) -> jax.Array:
        mean, root = self._mean_root(eta)
        tril = self._tril(other)
        shift = matvec(tril.mT, mean - self._mean_root(other)[0])
        ratio = root @ tril
        spread = jnp.sum(ratio**2, (-2, -1)) - self.size - log_determinant(ratio)
        return (spread + jnp.sum(shift**2, -1)) / 2

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        mean, _ = self._mean_root(eta)
        precision = -2 * self.moments(eta)[1]
        d_mean, d_second = self.moments(v)
        d_covariance = d_second - outer(d_mean, mean) - outer(mean, d_mean)
        d_precision = -precision @ d_covariance @ precision
        d_linear = matvec(precision, d_mean) + matvec(d_precision, mean)
        return join(d_linear, pack(-d_precision / 2))

    def _tril(self, eta: jax.Array) -> jax.Array:
        """The Cholesky factor L of the precision."""
        return cholesky(-2 * self.moments(eta)[1])

    def _mean_root(self, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean, and R = L⁻¹, so that the covariance is RᵀR."""
        root = invert_triangle(self._tril(eta))
        return matvec(root.mT, matvec(root, eta[..., : self.size])), root

    def _from_mean_tril(self, mean: jax.Array, scale_tril: jax.Array) -> jax.Array:
        precision = inverse(scale_tril)
        return join(matvec(precision, mean), pack(-precision / 2))
