"""Gaussian processes with a squared-exponential kernel."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from models.hierarchical import read
from models.truth import Data

JITTER = 1e-6


def kernel(x: Any, amplitude: Any, length: Any) -> Any:
    squares = jnp.sum((x[:, None] - x) ** 2, axis=-1)
    return amplitude**2 * (
        jnp.exp(-squares / (2 * length**2)) + JITTER * jnp.eye(len(x))
    )


def regression(x: Any, amplitude: Any, length: Any, sigma: Any, y: Any) -> None:
    """Centred, with a known kernel and noise."""
    f = numpyro.sample("f", dist.MultivariateNormal(0, kernel(x, amplitude, length)))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(f, sigma), obs=y)


def classification(x: Any, y: Any) -> None:
    """Whitened, with a learned kernel."""
    amplitude = numpyro.sample("amplitude", dist.LogNormal(1, 0.5))
    length = numpyro.sample("length", dist.LogNormal(1, 0.5))
    z = numpyro.sample("z", dist.Normal().expand([len(x)]).to_event(1))
    f = numpyro.deterministic(
        "f", jnp.linalg.cholesky(kernel(x, amplitude, length)) @ z
    )
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=f), obs=y)


def pima_data(rows: int = 200) -> Data:
    """Diabetes among Pima women, by standardised glucose and body mass index."""
    table = read("MASS", "Pima.tr")[:rows]
    x = table[["glu", "bmi"]].to_numpy(float)
    labels = (table["type"] == "Yes").to_numpy(int)
    return {"x": (x - x.mean(axis=0)) / x.std(axis=0), "y": labels}
