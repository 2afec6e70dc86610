"""The normaliser of exp(κ (cos θ − 1)) on a sphere, in any dimension.

With ν = d/2 − 1 it is (2π)^(d/2) e^(−κ) I_ν(κ) / κ^ν. Debye's expansion of I, which
is uniform in κ, is summed at a high order; the recurrence of I then steps down to
ν, its stable direction.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Polynomial

# The least order at which the series is summed, and its terms. The first one left out
# is then of the order of 20⁻¹¹, or 5e-15.
DEBYE_ORDER = 20
DEBYE_TERMS = 10


class Normaliser(NamedTuple):
    """The normaliser, and the mean resultant length ρ = E cos θ in two forms."""

    log_value: jax.Array
    ratio: jax.Array  # ρ / κ, accurate at small κ
    gap: jax.Array  # 1 − ρ, accurate at large κ


def _debye_coefficients(order: float) -> np.ndarray:
    """Σ u_k(p) / order^k as a polynomial in p, highest power first."""
    p = Polynomial([0, 1])
    term = total = Polynomial([1])
    for _ in range(DEBYE_TERMS):
        integral = ((1 - 5 * p**2) * term).integ()
        term = (p**2 * (1 - p**2) * term.deriv() / 2 + integral / 8) / order
        total = total + term
    return total.coef[::-1]


def _debye(order: float, kappa: jax.Array) -> jax.Array:
    """log of e^(−κ) I(κ) / κ^order."""
    radius = jnp.sqrt(order**2 + kappa**2)
    coefficients = jnp.asarray(_debye_coefficients(order), kappa.dtype)
    series = jnp.polyval(coefficients, order / radius, unroll=1)
    exponent = order**2 / (radius + kappa) - order * jnp.log(order + radius)
    return exponent + jnp.log(series / jnp.sqrt(2 * math.pi * radius))


@partial(jax.jit, static_argnums=0)
def normaliser(size: int, kappa: jax.Array) -> Normaliser:
    """The normaliser on the unit sphere in `size` dimensions, for κ ≥ 0."""
    steps = max(1, DEBYE_ORDER + 1 - size // 2)
    top = size / 2 - 1 + steps

    def descend(above: Normaliser, order: jax.Array) -> tuple[Normaliser, None]:
        rest = 2 * order - kappa * above.gap
        ratio = 1 / (rest + kappa)
        return Normaliser(above.log_value - jnp.log(ratio), ratio, rest * ratio), None

    ones = jnp.ones_like(kappa)
    log_value, slope = jax.jvp(partial(_debye, top), (kappa,), (ones,))
    start = Normaliser(log_value + size / 2 * math.log(2 * math.pi), ones, -slope)
    return jax.lax.scan(descend, start, top - jnp.arange(steps, dtype=kappa.dtype))[0]
