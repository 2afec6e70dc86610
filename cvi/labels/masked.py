"""Labels under a mask have no prior, so a sum counts each of their states in full."""

import jax.numpy as jnp
from jax import Array
from jax.stages import Wrapped
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from cvi.devices.compile import jit
from cvi.devices.sharded import fetch
from cvi.graph.model import Data, Latent, Model, per_model
from cvi.graph.read.sites import PADDING
from cvi.graph.supports import bounds_of, unwrapped


def masked_states(model: Model, data: Data) -> float:
    """The log of their number, by which the density's total exceeds p(y)."""
    program = counter(model)
    return float(fetch(program(data))) if program else 0.0


@per_model
def counter(model: Model) -> Wrapped | None:
    labels = [x for x in model.latents.values() if is_masked(model, x)]
    if not labels:
        return None
    weights = [model.factors[x.name].weight for x in labels]

    def count(data: Data) -> Array:
        found = model.evaluate((weights, [x.support for x in labels]), data, {})
        return sum(map(log_states, labels, *found), jnp.zeros(()))

    return jit(count, 1)


def is_masked(model: Model, latent: Latent) -> bool:
    """By the data. The entries that `obs_mask` adds have a prior of their own."""
    weight, support = model.factors[latent.name].weight, unwrapped(latent.support)
    kinds = type(constraints.boolean), constraints.integer_interval
    finite = isinstance(support, kinds) and not latent.bounds
    padded = latent.name + PADDING in model.factors
    return bool(finite and weight and not weight.unknowns and not padded)


def log_states(latent: Latent, weight: Array, support: Constraint) -> Array:
    low, high = map(jnp.asarray, bounds_of(support) or (0, 1))
    logs = jnp.where(weight == 0, jnp.log(1.0 + high - low), 0)
    return jnp.broadcast_to(logs, latent.shape).sum()
