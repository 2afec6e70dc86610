"""The categorical family, and the Bernoulli family, which is its case of two."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import entr, logsumexp
from numpyro.distributions.constraints import Constraint

from cvi.families.arrays import all_finite, join, stack
from cvi.families.family import Family


def _logits(eta: jax.Array) -> jax.Array:
    return join(eta, jnp.zeros(1, eta.dtype))


def _log_probabilities(eta: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(_logits(eta))


def _probabilities(m: jax.Array) -> jax.Array:
    return join(m, 1 - m.sum(-1, keepdims=True))


class Indicators(Family):
    """The laws whose statistics indicate each outcome but one, the reference."""

    def log_partition(self, eta: jax.Array) -> jax.Array:
        return logsumexp(_logits(eta), -1)

    def contains(self, eta: jax.Array) -> jax.Array:
        return all_finite(eta)

    def expectation(self, eta: jax.Array) -> jax.Array:
        return jax.nn.softmax(_logits(eta))[..., :-1]

    def natural(self, m: jax.Array) -> jax.Array:
        return jnp.log(m) - jnp.log1p(-m.sum(-1, keepdims=True))

    def conjugate(self, m: jax.Array) -> jax.Array:
        return -entr(_probabilities(m)).sum(-1)

    def entropy(self, eta: jax.Array) -> jax.Array:
        log_p = _log_probabilities(eta)
        return -jnp.sum(jnp.exp(log_p) * log_p, -1)

    def kl(self, eta: jax.Array, other: jax.Array) -> jax.Array:
        log_p = _log_probabilities(eta)
        return jnp.sum(jnp.exp(log_p) * (log_p - _log_probabilities(other)), -1)

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        p = jax.nn.softmax(_logits(eta))
        return v / p[..., :-1] + v.sum(-1, keepdims=True) / p[..., -1:]


@dataclass(frozen=True)
class Categorical(Indicators):
    """T(x) indicates classes 0 to K − 2, and η is their logits against the last."""

    size: int

    @classmethod
    def for_event(
        cls, event_shape: tuple[int, ...], support: Constraint | None = None
    ) -> Self:
        if not isinstance(support, dist.constraints.integer_interval) or np.any(
            np.asarray(support.lower_bound) != 0
        ):
            raise ValueError(
                f"Categorical needs the support 0, ..., K − 1, but it is {support}."
            )
        return cls(int(np.max(support.upper_bound)) + 1)

    @property
    def support(self) -> Constraint:
        return dist.constraints.integer_interval(0, self.size - 1)

    def statistics(self, x: jax.Array) -> jax.Array:
        return jax.nn.one_hot(x, self.size - 1)

    def distribution(self, eta: jax.Array) -> dist.CategoricalLogits:
        return dist.CategoricalLogits(_logits(eta), validate_args=False)

    def from_distribution(
        self, distribution: dist.CategoricalLogits | dist.CategoricalProbs
    ) -> jax.Array:
        self._require(distribution, dist.CategoricalLogits, dist.CategoricalProbs)
        logits = jnp.asarray(distribution.logits, float)
        return logits[..., :-1] - logits[..., -1:]

    def initial(self) -> np.ndarray:
        return np.zeros(self.size - 1)

    def moments(self, m: jax.Array) -> jax.Array:
        """All K probabilities."""
        return _probabilities(m)


@dataclass(frozen=True)
class Bernoulli(Indicators):
    """T(x) = (x,) and η = (logit p,)."""

    support = dist.constraints.boolean

    def statistics(self, x: jax.Array) -> jax.Array:
        return stack(x)

    def distribution(self, eta: jax.Array) -> dist.BernoulliLogits:
        return dist.BernoulliLogits(eta[..., 0], validate_args=False)

    def from_distribution(
        self, distribution: dist.BernoulliLogits | dist.BernoulliProbs
    ) -> jax.Array:
        self._require(distribution, dist.BernoulliLogits, dist.BernoulliProbs)
        return stack(distribution.logits)

    def initial(self) -> np.ndarray:
        return np.zeros(1)

    def moments(self, m: jax.Array) -> jax.Array:
        """The probability of 1."""
        return m[..., 0]
