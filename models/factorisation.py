"""Factor models, and simulated data for them."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

NOISE = 0.1  # The variance in the gamma factor model.


def matrix_factorisation(
    user: np.ndarray,
    item: np.ndarray,
    rating: np.ndarray,
    shape: tuple[int, int],
    rank: int,
) -> None:
    """Probabilistic matrix factorisation (Salakhutdinov and Mnih, 2008)."""
    with plate("users", shape[0]):
        u = jnp.asarray(sample("u", dist.Normal(jnp.zeros(rank), 1.0).to_event(1)))
    with plate("items", shape[1]):
        v = jnp.asarray(sample("v", dist.Normal(jnp.zeros(rank), 1.0).to_event(1)))
    precision = sample("precision", dist.Gamma(1.0, 1.0))
    with plate("ratings", len(rating)):
        loc = jnp.sum(u[user] * v[item], -1)
        sample("rating", dist.Normal(loc, 1 / jnp.sqrt(precision)), obs=rating)


def simulate_ratings(
    count: int, shape: tuple[int, int], rank: int, seed: int = 0
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return users, items and ratings with noise of sd 0.3, and the true matrix."""
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    user, item = (rng.integers(size, size=count) for size in shape)
    return (user, item, matrix[user, item] + 0.3 * rng.normal(size=count)), matrix


def poisson_factorisation(counts: np.ndarray, rank: int) -> None:
    """Poisson–gamma factorisation (Cemgil, 2009)."""
    rows, columns = counts.shape
    w = sample("w", dist.Gamma(1.0, 1.0).expand([rows, rank]).to_event(2))
    h = sample("h", dist.Gamma(1.0, 1.0).expand([rank, columns]).to_event(2))
    sample("counts", dist.Poisson(jnp.matmul(w, h)).to_event(2), obs=counts)


def simulate_counts(
    shape: tuple[int, int], rank: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts and their rates."""
    rng = np.random.default_rng(seed)
    rates = rng.gamma(1.0, size=(shape[0], rank)) @ rng.gamma(
        1.0, size=(rank, shape[1])
    )
    return rng.poisson(rates), rates


def gamma_factors(y: np.ndarray, rank: int) -> None:
    """The gamma factor model of Khan and Lin (2017): y ~ N(0, Z Zᵀ + 0.1 I)."""
    size = y.shape[1]
    z = jnp.asarray(sample("z", dist.Gamma(1.0, 1.0).expand([size, rank]).to_event(2)))
    covariance = z @ z.T + NOISE * jnp.eye(size)
    with plate("rows", len(y)):
        sample("y", dist.MultivariateNormal(jnp.zeros(size), covariance), obs=y)


def simulate_gamma_factors(
    rows: int, size: int, rank: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and their covariance."""
    rng = np.random.default_rng(seed)
    z = rng.gamma(1.0, size=(size, rank))
    covariance = z @ z.T + NOISE * np.eye(size)
    return rng.multivariate_normal(np.zeros(size), covariance, rows), covariance
