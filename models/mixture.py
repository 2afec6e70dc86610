"""Models with discrete latents, and simulated data for them."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro import plate, sample
from scipy.stats import vonmises_fisher

from cvi.families import VonMisesFisherDistribution


def gaussian_mixture(x: np.ndarray, num_components: int) -> None:
    size = x.shape[1]
    weights = sample("weights", dist.Dirichlet(jnp.ones(num_components)))
    with plate("components", num_components):
        mu = sample("mu", dist.MultivariateNormal(jnp.zeros(size), 100 * jnp.eye(size)))
        precision = sample("precision", dist.Wishart(size + 2.0, jnp.eye(size)))
    with plate("points", len(x)):
        z = jnp.asarray(sample("z", dist.Categorical(weights)))
        loc, matrix = jnp.asarray(mu)[z], jnp.asarray(precision)[z]
        sample("x", dist.MultivariateNormal(loc, precision_matrix=matrix), obs=x)


def simulate_gaussian_mixture(
    rows: int, size: int, num_components: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points, their labels and the components' means."""
    rng = np.random.default_rng(seed)
    means = 4 * rng.normal(size=(num_components, size))
    roots = (
        np.eye(size) + 0.3 * rng.normal(size=(num_components, size, size)) / size**0.5
    )
    labels = rng.integers(num_components, size=rows)
    x = rng.normal(size=(rows, size))
    for k in range(num_components):
        x[labels == k] = means[k] + x[labels == k] @ roots[k]
    return x, labels, means


def direction_mixture(x: np.ndarray, num_components: int) -> None:
    """Von Mises–Fisher components, each with its own concentration."""
    pole = jnp.eye(x.shape[1])[0]
    weights = sample("weights", dist.Dirichlet(jnp.ones(num_components)))
    with plate("components", num_components):
        mu = jnp.asarray(sample("mu", VonMisesFisherDistribution(pole, 0.0)))
        kappa = jnp.asarray(sample("kappa", dist.Gamma(2.0, 0.05)))
    with plate("points", len(x)):
        z = sample("z", dist.Categorical(weights))
        sample("x", VonMisesFisherDistribution(mu[z], kappa[z]), obs=x)


def simulate_directions(rows: int, kappas: ArrayLike, seed: int = 0) -> np.ndarray:
    """Draw `rows` points around each axis, with that axis's concentration."""
    rng, kappas = np.random.default_rng(seed), np.asarray(kappas)
    pairs = zip(np.eye(len(kappas)), kappas, strict=True)
    return np.vstack([vonmises_fisher(*pair).rvs(rows, rng) for pair in pairs])


def change_point(counts: np.ndarray) -> None:
    """Counts whose rate changes once."""
    early = sample("early", dist.Gamma(1.0, 0.5))
    late = sample("late", dist.Gamma(1.0, 0.5))
    change = sample("change", dist.DiscreteUniform(1, len(counts) - 1))
    rate = jnp.where(jnp.arange(len(counts)) < change, early, late)
    with plate("time", len(counts)):
        sample("counts", dist.Poisson(rate), obs=counts)


def diagonal_mixture(x: np.ndarray, num_components: int, labels: bool = True) -> None:
    """With explicit labels, or as a `MixtureSameFamily`."""
    weights = sample("weights", dist.Dirichlet(jnp.ones(num_components)))
    with plate("components", num_components):
        mu = sample("mu", dist.Normal(0, 10).expand(x.shape[1:]).to_event(1))
        sigma = sample("sigma", dist.HalfNormal(2).expand(x.shape[1:]).to_event(1))
    with plate("points", len(x)):
        if labels:
            z = sample("z", dist.Categorical(weights))
            fn = dist.Normal(jnp.asarray(mu)[z], jnp.asarray(sigma)[z]).to_event(1)
        else:
            components = dist.Normal(mu, sigma).to_event(1)
            fn = dist.MixtureSameFamily(dist.Categorical(weights), components)
        sample("x", fn, obs=x)
