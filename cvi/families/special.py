"""Special functions that JAX lacks, in forms that do not cancel."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
ASYMPTOTIC = 10  # the series in them are exact to rounding from here on


@jax.jit
def digamma_excess(x: jax.Array) -> jax.Array:
    """ψ(x) − log x for x > 0: the asymptotic series at x + 10, and the recurrence."""
    far = 1 / (x + ASYMPTOTIC)
    series = 0.0
    for k, number in reversed(list(enumerate(BERNOULLI_NUMBERS, 1))):
        series = number / (2 * k) + series * far**2
    excess = jnp.log1p(ASYMPTOTIC / x) - far * (0.5 + far * series)
    return excess - sum(1 / (x + shift) for shift in range(ASYMPTOTIC))


@jax.jit
def trigamma_excess(x: jax.Array) -> jax.Array:
    """ψ′(x) − 1/x for x > 0: the asymptotic series at x + 10, and the recurrence."""
    far = 1 / (x + ASYMPTOTIC)
    series = 0.0
    for number in reversed(BERNOULLI_NUMBERS):
        series = number + series * far**2
    excess = far**2 * (0.5 + far * series)
    for shift in range(ASYMPTOTIC):
        near = x + shift
        excess += 1 / (near**2 * (near + 1))
    return excess


def _log_gamma_remainder(x: jax.Array) -> jax.Array:
    """log Γ(x) − x log x + x, by Stirling's series where x is large."""
    large = x > ASYMPTOTIC
    near, far = jnp.where(large, 1, x), 1 / jnp.where(large, x, 1)
    series = 0.0
    for k, number in reversed(list(enumerate(BERNOULLI_NUMBERS, 1))):
        series = number / (2 * k * (2 * k - 1)) + series * far**2
    stirling = jnp.log(2 * math.pi * far) / 2 + far * series
    return jnp.where(large, stirling, gammaln(near) - near * jnp.log(near) + near)


@jax.jit
def gamma_kl(shape: jax.Array, other: jax.Array, mean_ratio: jax.Array) -> jax.Array:
    """KL(p ‖ q) for gamma laws with these shapes and E_p x / E_q x = `mean_ratio`."""
    shape, other = jnp.broadcast_arrays(shape, other)
    value, tangent = jax.jvp(_log_gamma_remainder, (shape,), (other - shape,))
    at_equal_means = _log_gamma_remainder(other) - value - tangent
    return at_equal_means + other * (mean_ratio - 1 - jnp.log(mean_ratio))
