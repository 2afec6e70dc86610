"""The Wishart and inverse Wishart families."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import digamma, gammaln

from cvi.families.arrays import (
    all_finite,
    cholesky,
    inverse,
    join,
    log_determinant,
    pack,
    packed_identity,
    stack,
    unpack,
)
from cvi.families.family import Family
from cvi.families.special import trigamma_excess


@dataclass(frozen=True)
class PowerOfWishart(Family):
    """The laws under which X or X⁻¹ has density ∝ det(Y)^(a − (d+1)/2) exp(−tr BY).

    The degrees of freedom are ν = 2a.
    """

    size: int

    _power: ClassVar[int]
    event_dim = 2
    support = dist.constraints.positive_definite

    def log_partition(self, eta: jax.Array) -> jax.Array:
        a, rate = self._shape_rate(eta)
        constant = self.size * (self.size - 1) / 4 * math.log(math.pi)
        log_gamma = gammaln(self._ladder(a)).sum(-1) + constant
        return log_gamma - a * log_determinant(cholesky(rate))

    def contains(self, eta: jax.Array) -> jax.Array:
        a, rate = self._shape_rate(eta)
        definite = jnp.isfinite(log_determinant(cholesky(rate)))
        return all_finite(eta) & (2 * a > self.size - 1) & definite

    def initial(self) -> np.ndarray:
        a = self.size / 2 + 2.5
        return np.append(-a * packed_identity(self.size), self._exponent(a))

    def moments(self, m: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(E X, E log det X); for the inverse Wishart, (E X⁻¹, E log det X)."""
        return unpack(m[..., :-1]), m[..., -1]

    def expectation(self, eta: jax.Array) -> jax.Array:
        a, rate = self._shape_rate(eta)
        tril = cholesky(rate)
        log_det = digamma(self._ladder(a)).sum(-1) - log_determinant(tril)
        return join(a[..., None] * pack(inverse(tril)), stack(self._power * log_det))

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        a, rate = self._shape_rate(eta)
        d_mean, d_log_det = self.moments(v)
        ladder, a = self._ladder(a), a[..., None]
        # Σ ψ′(a − j/2) − d/a, as a sum of positive terms.
        schur = jnp.sum(trigamma_excess(ladder) + (a - ladder) / (a * ladder), -1)
        relative = jnp.sum(rate * d_mean, (-2, -1)) / a[..., 0]
        d_shape = stack((self._power * d_log_det - relative) / schur)
        d_rate = (d_shape * pack(rate) - pack(rate @ d_mean @ rate)) / a
        return join(-d_rate, self._power * d_shape)

    def _ladder(self, a: jax.Array) -> jax.Array:
        """The arguments a − j/2 of the multivariate gamma function."""
        return a[..., None] - jnp.arange(self.size, dtype=a.dtype) / 2

    def _exponent(self, a: jax.Array | float) -> jax.Array | float:
        return self._power * a - (self.size + 1) / 2

    def _shape_rate(self, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        matrix, exponent = self.moments(eta)
        return self._power * (exponent + (self.size + 1) / 2), -matrix

    def _from_shape_rate(self, a: jax.Array, rate: jax.Array) -> jax.Array:
        return join(pack(-rate), stack(self._exponent(a)))

    def _guess(self, m: jax.Array) -> jax.Array:
        # For large a, the gap in Jensen's inequality is d(d + 1)/4a.
        mean, log_det = self.moments(m)
        tril = cholesky(mean)
        gap = log_determinant(tril) - self._power * log_det
        a = (self.size - 1) / 2 + self.size * (self.size + 1) / (4 * gap)
        return self._from_shape_rate(a, a[..., None, None] * inverse(tril))


@dataclass(frozen=True)
class Wishart(PowerOfWishart):
    """T(X) = (pack X, log det X) and η = (−pack V⁻¹/2, (ν − d − 1)/2), for scale V."""

    _power = 1

    def statistics(self, x: jax.Array) -> jax.Array:
        return join(pack(x), stack(log_determinant(cholesky(x))))

    def distribution(self, eta: jax.Array) -> dist.Wishart:
        a, rate = self._shape_rate(eta)
        return dist.Wishart(2 * a, rate_matrix=2 * rate, validate_args=False)

    def from_distribution(self, distribution: dist.Wishart) -> jax.Array:
        self._require(distribution, dist.Wishart)
        rate = inverse(distribution.scale_tril) / 2
        return self._from_shape_rate(distribution.concentration / 2, rate)


@dataclass(frozen=True)
class InverseWishart(PowerOfWishart):
    """T(X) = (pack X⁻¹, log det X) and η = (−pack Ψ/2, −(ν + d + 1)/2), for scale Ψ."""

    _power = -1

    def statistics(self, x: jax.Array) -> jax.Array:
        tril = cholesky(x)
        return join(pack(inverse(tril)), stack(log_determinant(tril)))

    def distribution(self, eta: jax.Array) -> dist.InverseWishart:
        a, rate = self._shape_rate(eta)
        return dist.InverseWishart(2 * a, scale_matrix=2 * rate, validate_args=False)

    def from_distribution(self, distribution: dist.InverseWishart) -> jax.Array:
        self._require(distribution, dist.InverseWishart)
        rate = distribution.scale_matrix / 2
        return self._from_shape_rate(distribution.concentration / 2, rate)
