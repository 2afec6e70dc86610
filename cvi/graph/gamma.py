"""log Γ and its derivative, with half the transcendental functions of XLA's.

They are most of the time of a density of counts. An argument is reflected if it is
negative and raised if it is small, and then takes Stirling's series.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import bernoulli

RAISE, TERMS = 8, 7  # From there on, so many terms give every digit.
EVEN = 2 * np.arange(1, TERMS + 1)
STIRLING = bernoulli(2 * TERMS)[EVEN] / EVEN
# Of sin(π r) / (π r) in r², for |r| ≤ ½.
SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]


def polynomial(coefficients: Sequence[float] | np.ndarray, x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def raised(x: Array) -> tuple[Array, Array, Array]:
    """z and p with Γ(y) = Γ(z) / p, and p′; y is x or its reflection."""
    y = lax.select(x < 0, 1 - x, x)
    small, product, slope = y < RAISE, jnp.ones_like(y), jnp.zeros_like(y)
    factor = lax.min(y, jnp.full_like(y, RAISE))
    for step in range(RAISE):
        product, slope = product * (factor + step), slope * (factor + step) + product
    one = jnp.ones_like(y)
    return (
        lax.select(small, y + RAISE, y),
        lax.select(small, product, one),
        lax.select(small, slope, 0 * one),
    )


def sine(r: Array) -> Array:
    """sin(π r) / π, for |r| ≤ ½."""
    return r * polynomial(SINC, r * r)


@jax.custom_jvp
@jax.jit
def log_gamma(x: Array) -> Array:
    (z, product, _), negative = raised(x), x < 0
    series = polynomial(STIRLING / (EVEN - 1), (1 / z) ** 2) / z
    stirling = (z - 0.5) * (lax.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    mirror = lax.abs(sine(x - lax.round(x)))
    rest = lax.log(lax.select(negative, product / mirror, product))
    return lax.select(negative, rest - stirling, stirling - rest)


@jax.jit
def digamma(x: Array) -> Array:
    (z, product, slope), r = raised(x), x - lax.round(x)
    square = (1 / z) ** 2
    stirling = lax.log(z) - 0.5 / z - square * polynomial(STIRLING, square)
    cotangent = math.pi * sine(0.5 - lax.abs(r)) / sine(r)
    return stirling - slope / product - lax.select(x < 0, cotangent, jnp.zeros_like(x))


log_gamma.defjvps(lambda tangent, _, x: tangent * digamma(x))
