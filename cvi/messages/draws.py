"""Antithetic draws for Monte Carlo messages, as smooth functions of η.

Two trial steps are compared on the same random numbers, which a rejection sampler would
spoil; and its derivative costs more than most likelihoods.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi import families
from cvi.families import Family

BOOST = 6  # The least shape at which `log_gamma_quantile` keeps its stated error.
# Cornish and Fisher: a gamma quantile is Σ a^(1 − j/2) P_j(n), for a normal quantile n.
POLYNOMIALS = (
    np.array([1]),
    np.array([1, 0]),
    np.array([1, 0, -1]) / 3,
    np.array([1, 0, -7, 0]) / 36,
    np.array([-3, 0, -7, 0, 16]) / 810,
    np.array([9, 0, 256, 0, -433, 0]) / 38880,
    np.array([12, 0, -243, 0, -923, 0, 1472]) / 204120,
)


def log_gamma_quantile(a: Array, n: Array) -> Array:
    """For a ≥ `BOOST`; the error is below 5e-4 for |n| < 3, and falls as a grows."""
    step, x = jax.lax.rsqrt(a), 0.0
    for coefficients in reversed(POLYNOMIALS):
        x = x * step + horner(coefficients, n)
    return jnp.log(a * x)


def horner(coefficients: np.ndarray, x: Array) -> Array:
    value = jnp.zeros_like(x)
    for coefficient in coefficients.tolist():
        value = value * x + coefficient
    return value


def log_gammas(key: Array, a: Array, pairs: int) -> Array:
    """Use Gamma(a) = Gamma(a + 1) · U^(1/a) to reach shapes where the series holds."""
    edge = float(jnp.finfo(a.dtype).eps)
    half = jax.random.uniform(
        key, (1 + BOOST, pairs, *a.shape), a.dtype, edge, 1 - edge
    )
    first, *rest = jnp.concatenate([half, 1 - half], 1)
    n = jnp.clip(2**0.5 * jax.lax.erf_inv(2 * first - 1), -4.5, None)
    shrinkage = sum(jnp.log(u) / (a + i) for i, u in enumerate(rest))
    return log_gamma_quantile(a + BOOST, n) + shrinkage


def paired_draws(family: Family, key: Array, eta: Array, pairs: int) -> Array:
    """Draw 2 · `pairs` times, on a new first axis."""
    kind, tiny = type(family), float(jnp.finfo(eta.dtype).tiny)
    if kind in (families.Normal, families.MultivariateNormal):
        half = family.sample(key, eta, (pairs,))
        return jnp.concatenate([half, 2 * family.distribution(eta).mean - half])
    if kind in (families.Gamma, families.InverseGamma):
        sign = 1 if kind is families.Gamma else -1
        logs = log_gammas(key, sign * (eta[..., 0] + 1), pairs) - jnp.log(-eta[..., 1])
        return jnp.exp(sign * jnp.maximum(logs, np.log(tiny).item() / 2))
    if kind in (families.Beta, families.Dirichlet):
        x = jax.nn.softmax(log_gammas(key, eta + 1, pairs))
        x = jnp.clip(x, tiny**0.5, 1 - jnp.finfo(x.dtype).epsneg)
        return x[..., 0] if kind is families.Beta else x
    return family.sample(key, eta, (2 * pairs,))
