"""Time series with a latent Gaussian state."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

from models.hierarchical import read
from models.truth import Data


def state_space(transition: Any, noise: Any, loading: Any, sigma: Any, y: Any) -> None:
    """xₜ ~ N(transition xₜ₋₁, noise) from x₀ = 0, and yₜ ~ N(loading · xₜ, sigma²)."""

    def step(previous: Any, observed: Any) -> tuple[Any, None]:
        x = numpyro.sample("x", dist.MultivariateNormal(transition @ previous, noise))
        numpyro.sample("y", dist.Normal(loading @ x, sigma), obs=observed)
        return x, None

    scan(step, jnp.zeros(len(loading)), y)


def poisson_walk(count: Any) -> None:
    """Counts whose log rate drifts."""
    level = numpyro.sample("level", dist.Normal(0, 2))
    step = numpyro.sample("step", dist.HalfNormal(0.5))
    drift = numpyro.sample("drift", dist.GaussianRandomWalk(step, len(count)))
    with numpyro.plate("time", len(count)):
        numpyro.sample("count", dist.Poisson(jnp.exp(level + drift)), obs=count)


def non_centred_poisson_walk(count: Any) -> None:
    """The same posterior, in the form that suits NUTS."""
    level = numpyro.sample("level", dist.Normal(0, 2))
    step = numpyro.sample("step", dist.HalfNormal(0.5))
    with numpyro.plate("time", len(count)):
        shock = numpyro.sample("shock", dist.Normal())
        drift = numpyro.deterministic("drift", step * jnp.cumsum(shock))
        numpyro.sample("count", dist.Poisson(jnp.exp(level + drift)), obs=count)


def discoveries_data() -> Data:
    """The number of great inventions in each year from 1860 to 1959."""
    return {"count": read("datasets", "discoveries")["value"].to_numpy(int)}
