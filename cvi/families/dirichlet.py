"""The Dirichlet family, and the beta family, which is its case of two parts."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp

from cvi.families.arrays import all_finite, stack
from cvi.families.family import Family
from cvi.families.special import digamma_excess, gamma_kl, trigamma_excess


def _with_total(eta: jax.Array) -> jax.Array:
    """The concentrations and then their sum, so one special function serves both."""
    return jnp.concatenate([eta + 1, jnp.sum(eta + 1, -1, keepdims=True)], -1)


class Proportions(Family):
    """The laws whose statistics are the logarithms of parts that sum to one."""

    def log_partition(self, eta: jax.Array) -> jax.Array:
        terms = gammaln(_with_total(eta))
        return terms[..., :-1].sum(-1) - terms[..., -1]

    def contains(self, eta: jax.Array) -> jax.Array:
        return all_finite(eta) & (eta > -1).all(-1)

    def expectation(self, eta: jax.Array) -> jax.Array:
        # ψ(α) − ψ(Σα), which would cancel where one part dominates.
        alpha = _with_total(eta)
        terms = jnp.log(alpha / alpha[..., -1:]) + digamma_excess(alpha)
        return terms[..., :-1] - terms[..., -1:]

    def kl(self, eta: jax.Array, other: jax.Array) -> jax.Array:
        # Independent gammas factorise into their proportions and their sum.
        alpha, beta = _with_total(eta), _with_total(other)
        ratio = alpha / beta
        terms = gamma_kl(alpha, beta, ratio / ratio[..., -1:])
        return terms[..., :-1].sum(-1) - terms[..., -1]

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        # Sherman–Morrison on diag ψ′(α) − ψ′(Σα) 11ᵀ, with 1/ψ′(α) = α − deficit.
        alpha = _with_total(eta)
        excess = alpha * trigamma_excess(alpha)
        weight = alpha / (1 + excess)
        deficit = weight * excess
        schur = deficit[..., :-1].sum(-1, keepdims=True) - deficit[..., -1:]
        weight = weight[..., :-1]
        return weight * (v + jnp.sum(weight * v, -1, keepdims=True) / schur)

    def _guess(self, m: jax.Array) -> jax.Array:
        # From exp ψ(α) ≈ α − 1/2.
        gap = -jnp.expm1(logsumexp(m, -1, keepdims=True))
        total = jnp.where(gap > 0, (m.shape[-1] - 1) / (2 * gap), jnp.nan)
        return total * jnp.exp(m) - 0.5


@dataclass(frozen=True)
class Dirichlet(Proportions):
    """T(x) = log x and η = α − 1."""

    size: int

    event_dim = 1
    support = dist.constraints.simplex

    def statistics(self, x: jax.Array) -> jax.Array:
        return jnp.log(x)

    def distribution(self, eta: jax.Array) -> dist.Dirichlet:
        return dist.Dirichlet(eta + 1, validate_args=False)

    def from_distribution(self, distribution: dist.Dirichlet) -> jax.Array:
        self._require(distribution, dist.Dirichlet)
        return jnp.asarray(distribution.concentration) - 1.0

    def initial(self) -> np.ndarray:
        return np.zeros(self.size)

    def moments(self, m: jax.Array) -> jax.Array:
        """E log x."""
        return m


@dataclass(frozen=True)
class Beta(Proportions):
    """T(x) = (log x, log(1 − x)) and η = (a − 1, b − 1)."""

    support = dist.constraints.unit_interval

    def statistics(self, x: jax.Array) -> jax.Array:
        return stack(jnp.log(x), jnp.log1p(-x))

    def distribution(self, eta: jax.Array) -> dist.Beta:
        return dist.Beta(eta[..., 0] + 1, eta[..., 1] + 1, validate_args=False)

    def from_distribution(self, distribution: dist.Beta) -> jax.Array:
        self._require(distribution, dist.Beta)
        return stack(distribution.concentration1, distribution.concentration0) - 1

    def initial(self) -> np.ndarray:
        return np.zeros(2)
