"""Define an exponential family, and fit a latent with it.

The Pareto family on x > 1 has T(x) = log x and η = −α − 1. Everything else that CVI
needs, from the entropy to the natural gradient, follows from its log-partition.
The prior and the likelihood are affine in log x, so the fit is exact in one step.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import cvi


@dataclass(frozen=True)
class Pareto(cvi.families.Family):
    support = dist.constraints.greater_than(1.0)

    def statistics(self, x: jax.Array) -> jax.Array:
        return jnp.log(x)[..., None]

    def log_partition(self, eta: jax.Array) -> jax.Array:
        return -jnp.log(-eta[..., 0] - 1)

    def contains(self, eta: jax.Array) -> jax.Array:
        return eta[..., 0] < -1

    def distribution(self, eta: jax.Array) -> dist.Pareto:
        return dist.Pareto(1.0, -eta[..., 0] - 1)

    def initial(self) -> np.ndarray:
        return np.array([-3.0])


def model(y: np.ndarray) -> None:
    """Uniform draws below a limit that is known to exceed one."""
    limit = numpyro.sample("limit", dist.Pareto(1.0, 2.0))
    with numpyro.plate("draws", len(y)):
        numpyro.sample("y", dist.Uniform(0.0, limit), obs=y)


y = np.random.default_rng(0).uniform(size=10)
fit = cvi.CVI(model, families={"limit": Pareto}).run(jax.random.key(0), y)
print(fit.plan, fit, sep="\n\n", end="\n\n")
print(f"The fit is Pareto with α = {fit.marginal('limit').alpha:.3f}; the truth is 12.")
