"""The gamma and inverse gamma families."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import digamma, gammaln

from cvi.families.arrays import all_finite, stack
from cvi.families.family import Family
from cvi.families.special import gamma_kl, trigamma_excess


class PowerOfGamma(Family):
    """The laws under which x or 1/x is Gamma(a, b)."""

    _power: ClassVar[int]
    support = dist.constraints.positive

    def statistics(self, x: jax.Array) -> jax.Array:
        return stack(jnp.log(x), (1.0 * x) ** self._power)

    def log_partition(self, eta: jax.Array) -> jax.Array:
        a, b = self._shape_rate(eta)
        return gammaln(a) - a * jnp.log(b)

    def contains(self, eta: jax.Array) -> jax.Array:
        a, b = self._shape_rate(eta)
        return all_finite(eta) & (a > 0) & (b > 0)

    def initial(self) -> np.ndarray:
        return np.array([3.0 * self._power - 1, -3.0])

    def expectation(self, eta: jax.Array) -> jax.Array:
        a, b = self._shape_rate(eta)
        return stack(self._power * (digamma(a) - jnp.log(b)), a / b)

    def kl(self, eta: jax.Array, other: jax.Array) -> jax.Array:
        (a, b), (other_a, other_b) = self._shape_rate(eta), self._shape_rate(other)
        return gamma_kl(a, other_a, (a / other_a) * (other_b / b))

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        a, b = self._shape_rate(eta)
        relative = v[..., 1] * b / a
        d_shape = (self._power * v[..., 0] - relative) / trigamma_excess(a)
        return stack(self._power * d_shape, b * (relative - d_shape / a))

    def sample(
        self, key: jax.Array, eta: jax.Array, sample_shape: tuple[int, ...] = ()
    ) -> jax.Array:
        a, b = self._shape_rate(eta)
        draws = jax.random.gamma(key, a, (*sample_shape, *a.shape), a.dtype) / b
        # At small shapes a draw underflows to zero, which is outside the support.
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny) ** self._power

    def _shape_rate(self, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._power * (eta[..., 0] + 1), -eta[..., 1]

    def _guess(self, m: jax.Array) -> jax.Array:
        # log a − ψ(a) lies between 1/2a and 1/a.
        a = 0.5 / (jnp.log(m[..., 1]) - self._power * m[..., 0])
        return stack(self._power * a - 1, -a / m[..., 1])


@dataclass(frozen=True)
class Gamma(PowerOfGamma):
    """T(x) = (log x, x) and η = (a − 1, −b)."""

    _power = 1

    def distribution(self, eta: jax.Array) -> dist.Gamma:
        return dist.Gamma(*self._shape_rate(eta), validate_args=False)

    def from_distribution(self, distribution: dist.Gamma) -> jax.Array:
        self._require(distribution, dist.Gamma)
        return stack(distribution.concentration - 1, -distribution.rate)


@dataclass(frozen=True)
class InverseGamma(PowerOfGamma):
    """T(x) = (log x, 1/x) and η = (−a − 1, −b)."""

    _power = -1

    def distribution(self, eta: jax.Array) -> dist.InverseGamma:
        return dist.InverseGamma(*self._shape_rate(eta), validate_args=False)

    def from_distribution(self, distribution: dist.InverseGamma) -> jax.Array:
        self._require(distribution, dist.InverseGamma)
        return stack(-distribution.concentration - 1, -distribution.rate)
