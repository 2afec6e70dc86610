"""Discrete latents within θ, each entry a function of a standard normal coordinate."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr
from jax.scipy.stats import norm

from cvi.messages.beliefs import Belief, Form

# The share of draws that take every joint state alike. Coupled labels can have a mode
# several changes away from q's, which no stray of one label at a time would find.
EVEN = 0.5
VISITS = 16  # The least draws for each joint state; such a mode is missed 1 in 3,000.


def probabilities(form: Form, eta: Array) -> Array:
    return Belief(form, eta, form.family.expectation(eta)).probabilities()


def states_at(
    odds: Mapping[str, Array], noise: Mapping[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Map noise to labels that follow `odds` or are even; also give the log Jacobian.

    Each state has an interval of the noise, given the labels before it, over which its
    mass is spread as the standard normal's is.
    """
    states, even, log_jacobian = {}, jnp.asarray(EVEN), jnp.zeros(())
    for name, fitted in odds.items():
        count, found = fitted.shape[-1], []
        for own, u in zip(fitted.reshape(-1, count), noise[name].ravel(), strict=True):
            mixed = (1 - even) * own + even / count
            found.append(jnp.sum(ndtr(u) > jnp.cumsum(mixed)[:-1]))
            even *= 1 / count / mixed[found[-1]]
            log_jacobian += norm.logpdf(u) - jnp.log(mixed[found[-1]])
        states[name] = jnp.reshape(jnp.array(found, int), noise[name].shape)
    return states, log_jacobian
