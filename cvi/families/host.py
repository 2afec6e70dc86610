"""Draws from the families in NumPy, as a sampler takes long to compile."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.special import expit, softmax

from cvi import families
from cvi.families import Family
from cvi.families.arrays import unpack

Generator = np.random.Generator
TINY = np.finfo(float).tiny  # The least draw, since zero is outside the supports.


def symmetric(packed: Any) -> np.ndarray:
    return np.asarray(unpack(packed))


def normal(eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    variance = -0.5 / eta[..., 1]
    return rng.normal(eta[..., 0] * variance, np.sqrt(variance), (n, *variance.shape))


def multivariate_normal(eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    size = (math.isqrt(9 + 8 * eta.shape[-1]) - 3) // 2
    root = np.linalg.inv(np.linalg.cholesky(-2 * symmetric(eta[..., size:])))
    white = root @ eta[..., :size, None] + rng.normal(size=(*eta.shape[:-1], size, n))
    return np.moveaxis(root.mT @ white, -1, 0)


def power_of_wishart(sign: int, eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    """By Bartlett's decomposition."""
    rate = -2 * symmetric(eta[..., :-1])
    size, diagonal = rate.shape[-1], np.arange(rate.shape[-1])
    degrees = sign * (2 * eta[..., -1:] + size + 1) - diagonal
    tril = np.tril(rng.normal(size=(n, *rate.shape)), -1)
    tril[..., diagonal, diagonal] = np.sqrt(rng.chisquare(degrees, (n, *degrees.shape)))
    root = np.linalg.inv(np.linalg.cholesky(rate)).mT @ tril
    root = root if sign > 0 else np.linalg.inv(root).mT
    return root @ root.mT


def von_mises(eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    loc, kappa = np.arctan2(eta[..., 1], eta[..., 0]), np.linalg.norm(eta, axis=-1)
    return rng.vonmises(loc, kappa, (n, *loc.shape))


def power_of_gamma(sign: int, eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    x = rng.gamma(sign * (eta[..., 0] + 1), -1 / eta[..., 1], (n, *eta.shape[:-1]))
    return np.maximum(x, TINY) ** sign


def dirichlet(eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    # In logarithms, as a gamma variable of small shape underflows.
    shape = (n, *eta.shape)
    logs = np.log(rng.gamma(eta + 2, size=shape)) - rng.exponential(size=shape) / (
        eta + 1
    )
    return np.clip(softmax(logs, -1), TINY, 1 - np.finfo(float).epsneg)


def bernoulli(eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    return (rng.uniform(size=(n, *eta.shape[:-1])) < expit(eta[..., 0])).astype(int)


def categorical(eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    logits = np.concatenate([eta, np.zeros((*eta.shape[:-1], 1))], -1)
    uniform = rng.uniform(size=(n, *eta.shape[:-1]))
    labels = np.zeros(uniform.shape, int)
    for edge in np.moveaxis(np.cumsum(softmax(logits, -1), -1)[..., :-1], -1, 0):
        labels += uniform >= edge
    return labels


SAMPLERS: dict[type, Callable[[np.ndarray, Generator, int], np.ndarray]] = {
    families.Bernoulli: bernoulli,
    families.Beta: lambda eta, rng, n: dirichlet(eta, rng, n)[..., 0],
    families.Categorical: categorical,
    families.Dirichlet: dirichlet,
    families.Gamma: partial(power_of_gamma, 1),
    families.InverseGamma: partial(power_of_gamma, -1),
    families.InverseWishart: partial(power_of_wishart, -1),
    families.MultivariateNormal: multivariate_normal,
    families.Normal: normal,
    families.VonMises: von_mises,
    families.Wishart: partial(power_of_wishart, 1),
}


def draw_members(family: Family, eta: np.ndarray, rng: Generator, n: int) -> np.ndarray:
    """Draw n times, by the family's own sampler if NumPy has none for it."""
    if type(family) in SAMPLERS:
        return SAMPLERS[type(family)](eta, rng, n)
    with jax.enable_x64(True):
        bits = rng.integers(2**32, size=2, dtype=np.uint32)
        return np.asarray(compiled(family, n, np.array(eta), bits))


@partial(jax.jit, static_argnums=(0, 1))
def compiled(family: Family, n: int, eta: jax.Array, bits: jax.Array) -> jax.Array:
    return family.sample(jax.random.wrap_key_data(bits, impl="threefry2x32"), eta, (n,))
