"""The normal family; a batch of them is a diagonal Gaussian."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cvi.families.arrays import all_finite, stack
from cvi.families.family import Family


def _mean_variance(eta: jax.Array) -> tuple[jax.Array, jax.Array]:
    variance = -0.5 / eta[..., 1]
    return eta[..., 0] * variance, variance


@dataclass(frozen=True)
class Normal(Family):
    """T(x) = (x, x²) and η = (μ/σ², −1/2σ²)."""

    support = dist.constraints.real

    def statistics(self, x: jax.Array) -> jax.Array:
        return stack(x, x**2)

    def log_partition(self, eta: jax.Array) -> jax.Array:
        mean, variance = _mean_variance(eta)
        return (mean * eta[..., 0] + jnp.log(2 * math.pi * variance)) / 2

    def contains(self, eta: jax.Array) -> jax.Array:
        return all_finite(eta) & (eta[..., 1] < 0)

    def distribution(self, eta: jax.Array) -> dist.Normal:
        mean, variance = _mean_variance(eta)
        return dist.Normal(mean, jnp.sqrt(variance), validate_args=False)

    def from_distribution(self, distribution: dist.Normal) -> jax.Array:
        self._require(distribution, dist.Normal)
        precision = 1 / distribution.scale**2
        return stack(precision * distribution.loc, -precision / 2)

    def initial(self) -> np.ndarray:
        return np.array([0.0, -0.5])

    def expectation(self, eta: jax.Array) -> jax.Array:
        mean, variance = _mean_variance(eta)
        return stack(mean, mean**2 + variance)

    def natural(self, m: jax.Array) -> jax.Array:
        variance = m[..., 1] - m[..., 0] ** 2
        precision = jnp.where(variance > 0, 1 / variance, jnp.nan)
        return stack(precision * m[..., 0], -precision / 2)

    def entropy(self, eta: jax.Array) -> jax.Array:
        return jnp.log(-math.pi * math.e / eta[..., 1]) / 2

    def kl(self, eta: jax.Array, other: jax.Array) -> jax.Array:
        shift = _mean_variance(eta)[0] - _mean_variance(other)[0]
        ratio = other[..., 1] / eta[..., 1]
        return (ratio - 1 - jnp.log(ratio)) / 2 - other[..., 1] * shift**2

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        mean, variance = _mean_variance(eta)
        quadratic = (v[..., 1] / 2 - mean * v[..., 0]) / variance**2
        return stack(v[..., 0] / variance - 2 * mean * quadratic, quadratic)
