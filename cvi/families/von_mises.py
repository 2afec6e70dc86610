"""The von Mises–Fisher family, and the von Mises family, its case on the circle."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cvi.families.arrays import all_finite, stack
from cvi.families.bessel import normaliser
from cvi.families.family import Family
from cvi.families.sphere import VonMisesFisherDistribution


def _polar(eta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The direction and length of η. Zero gets the first axis and finite gradients."""
    zero = jnp.sum(eta**2, -1, keepdims=True) == 0
    safe = jnp.where(zero, jax.nn.one_hot(0, eta.shape[-1], dtype=eta.dtype), eta)
    length = jnp.linalg.norm(safe, axis=-1, keepdims=True)
    return safe / length, jnp.where(zero, 0, length)[..., 0]


def _expectation(eta: jax.Array) -> jax.Array:
    return normaliser(eta.shape[-1], _polar(eta)[1]).ratio[..., None] * eta


@jax.custom_jvp
def _log_partition(eta: jax.Array) -> jax.Array:
    _, kappa = _polar(eta)
    return kappa + normaliser(eta.shape[-1], kappa).log_value


# A is smooth at zero, though the length of η is not.
_log_partition.defjvps(lambda v, _, eta: jnp.sum(v * _expectation(eta), -1))


def _on_sphere(eta: jax.Array) -> VonMisesFisherDistribution:
    return VonMisesFisherDistribution(*_polar(eta), validate_args=False)


class Directions(Family):
    """The laws whose statistic is a unit vector; η is κ times the mean direction."""

    def log_partition(self, eta: jax.Array) -> jax.Array:
        return _log_partition(eta)

    def contains(self, eta: jax.Array) -> jax.Array:
        return all_finite(eta)

    def expectation(self, eta: jax.Array) -> jax.Array:
        return _expectation(eta)

    def entropy(self, eta: jax.Array) -> jax.Array:
        return _on_sphere(eta).entropy()

    def inverse_fisher_vector_product(self, eta: jax.Array, v: jax.Array) -> jax.Array:
        # The variance is dρ/dκ along the mean direction and ρ/κ across it.
        direction, kappa = _polar(eta)
        value, slope = jax.jvp(
            lambda kappa: normaliser(eta.shape[-1], kappa[..., None]),
            (kappa,),
            (jnp.ones_like(kappa),),
        )
        along = direction * jnp.sum(direction * v, -1, keepdims=True)
        return (v - along) / value.ratio - along / slope.gap

    def _guess(self, m: jax.Array) -> jax.Array:
        # Exact in the limits of small and large κ.
        square = jnp.sum(m**2, -1, keepdims=True)
        return jnp.where(square < 1, m * (m.shape[-1] - square) / (1 - square), jnp.nan)


@dataclass(frozen=True)
class VonMisesFisher(Directions):
    """T(x) = x and η = κμ, on the unit sphere in `size` dimensions."""

    size: int

    event_dim = 1
    support = dist.constraints.sphere

    def statistics(self, x: jax.Array) -> jax.Array:
        return x

    def distribution(self, eta: jax.Array) -> VonMisesFisherDistribution:
        return _on_sphere(eta)

    def from_distribution(self, distribution: VonMisesFisherDistribution) -> jax.Array:
        self._require(distribution, VonMisesFisherDistribution)
        return distribution.concentration[..., None] * distribution.loc

    def initial(self) -> np.ndarray:
        return np.eye(1, self.size)[0]

    def moments(self, m: jax.Array) -> jax.Array:
        """E x."""
        return m


@dataclass(frozen=True)
class VonMises(Directions):
    """T(x) = (cos x, sin x) and η = (κ cos μ, κ sin μ)."""

    support = dist.constraints.circular

    def statistics(self, x: jax.Array) -> jax.Array:
        return stack(jnp.cos(x), jnp.sin(x))

    def distribution(self, eta: jax.Array) -> dist.VonMises:
        direction, kappa = _polar(eta)
        loc = jnp.arctan2(direction[..., 1], direction[..., 0])
        return dist.VonMises(loc, kappa, validate_args=False)

    def from_distribution(self, distribution: dist.VonMises) -> jax.Array:
        self._require(distribution, dist.VonMises)
        direction = self.statistics(jnp.asarray(distribution.loc))
        return stack(distribution.concentration) * direction

    def initial(self) -> np.ndarray:
        return np.array([1.0, 0.0])

    def sample(
        self, key: jax.Array, eta: jax.Array, sample_shape: tuple[int, ...] = ()
    ) -> jax.Array:
        # NumPyro's sampler is not differentiable in the concentration.
        point = _on_sphere(eta).sample(key, sample_shape)
        return jnp.arctan2(point[..., 1], point[..., 0])
