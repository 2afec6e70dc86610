"""The von Mises–Fisher distribution, which NumPyro lacks."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions.util import validate_sample

from cvi.families.bessel import normaliser

NUM_NODES = 32  # of Gauss-Legendre, over a tail that is smooth and nearly Gaussian
TAIL_WIDTH = 10  # in standard deviations of the angle, where a Gaussian is at e⁻⁵⁰


def _versine(angle: jax.Array) -> jax.Array:
    """1 − cos θ."""
    return 2 * jnp.sin(angle / 2) ** 2


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _draw_angle(size: int, key: jax.Array, kappa: jax.Array) -> jax.Array:
    """The angle from the mean direction, by Wood's rejection sampler."""
    b = (size - 1) / (2 * kappa + jnp.hypot(2 * kappa, size - 1))
    pivot = 2 * b / (1 + b)

    def propose(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, angle, pending = state
        key, beta_key, accept_key = jax.random.split(key, 3)
        up, down = jax.random.gamma(beta_key, (size - 1) / 2, (2, *b.shape), b.dtype)
        proposal = 2 * jnp.arctan2(jnp.sqrt(b * up), jnp.sqrt(down))
        excess = _versine(proposal) - pivot
        envelope = jnp.log1p(excess * (1 - pivot) / (pivot * (2 - pivot)))
        slack = jax.random.exponential(accept_key, b.shape, b.dtype)
        rejected = kappa * excess - (size - 1) * envelope > slack
        return key, jnp.where(pending, proposal, angle), pending & rejected

    start = key, jnp.zeros_like(b), jnp.ones(b.shape, bool)
    return jax.lax.while_loop(lambda state: state[2].any(), propose, start)[1]


@_draw_angle.defjvp
def _draw_angle_jvp(
    size: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """At a fixed quantile, dθ/dκ = ∫ (cos t − ρ) p(t)/p(θ) dt from θ to either pole.

    The integral runs away from cos t = ρ, so that its integrand keeps one sign.
    """
    angle = _draw_angle(size, *primals)
    theta, kappa = angle[..., None], primals[1][..., None]
    gap = normaliser(size, kappa).gap
    width = TAIL_WIDTH / jnp.sqrt(kappa + size)
    span = jnp.where(
        _versine(theta) < gap,
        -jnp.minimum(width, theta),
        jnp.minimum(width, math.pi - theta),
    )
    nodes, weights = np.array(np.polynomial.legendre.leggauss(NUM_NODES), angle.dtype)
    t = theta + span * (nodes + 1) / 2
    log_ratio = kappa * (_versine(theta) - _versine(t))
    if size > 2:
        log_ratio += (size - 2) * jnp.log(jnp.abs(jnp.sin(t) / jnp.sin(theta)))
    integrand = (gap - _versine(t)) * jnp.exp(log_ratio)
    return angle, jnp.sum(span / 2 * weights * integrand, -1) * tangents[1]


def _tangent_direction(key: jax.Array, loc: jax.Array) -> jax.Array:
    """A uniform unit vector orthogonal to `loc`.

    It is drawn orthogonal to the first axis, and that axis is reflected onto ±loc.
    """
    axis = jax.nn.one_hot(0, loc.shape[-1], dtype=loc.dtype)
    noise = jax.random.normal(key, loc.shape, loc.dtype) * (1 - axis)
    noise /= jnp.linalg.norm(noise, axis=-1, keepdims=True)
    normal = loc + jnp.where(loc[..., :1] < 0, -axis, axis)
    along = jnp.sum(noise * normal, -1, keepdims=True)
    return noise - 2 * along * normal / jnp.sum(normal**2, -1, keepdims=True)


class VonMisesFisherDistribution(dist.Distribution):
    """The density ∝ exp(concentration · loc · x) on the unit sphere.

    `loc` is a unit vector of at least two entries. The density is with respect to
    surface area, and draws are differentiable in both parameters.
    """

    arg_constraints = {  # noqa: RUF012
        "loc": dist.constraints.sphere,
        "concentration": dist.constraints.nonnegative,
    }
    reparametrized_params = ["loc", "concentration"]  # noqa: RUF012
    support = dist.constraints.sphere

    def __init__(
        self,
        loc: ArrayLike,
        concentration: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.loc = jnp.asarray(loc, float)
        self.concentration = jnp.asarray(concentration, float)
        if self.loc.ndim < 1 or self.loc.shape[-1] < 2:
            raise ValueError(
                f"`loc` needs at least two entries, but has shape {self.loc.shape}."
            )
        batch_shape = np.broadcast_shapes(self.loc.shape[:-1], self.concentration.shape)
        super().__init__(batch_shape, self.loc.shape[-1:], validate_args=validate_args)

    def sample(
        self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()
    ) -> jax.Array:
        assert key is not None
        angle_key, tangent_key = jax.random.split(key)
        loc = jnp.broadcast_to(self.loc, self.shape(sample_shape))
        kappa = jnp.broadcast_to(self.concentration, loc.shape[:-1])
        angle = _draw_angle(loc.shape[-1], angle_key, kappa)[..., None]
        tangent = _tangent_direction(tangent_key, loc)
        return jnp.cos(angle) * loc + jnp.sin(angle) * tangent

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        # On the sphere this equals 1 − loc · x, which cancels near the mode.
        versine = jnp.sum((value - self.loc) ** 2, -1) / 2
        log_value = normaliser(self.event_shape[0], self.concentration).log_value
        return -self.concentration * versine - log_value

    @property
    def mean(self) -> jax.Array:
        ratio = normaliser(self.event_shape[0], self.concentration).ratio
        return (self.concentration * ratio)[..., None] * self.loc

    def entropy(self) -> jax.Array:
        log_value, _, gap = normaliser(self.event_shape[0], self.concentration)
        return jnp.broadcast_to(log_value + self.concentration * gap, self.batch_shape)
