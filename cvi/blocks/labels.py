"""Discrete latents within θ, each as a function of one standard normal coordinate."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr
from jax.scipy.stats import norm

from cvi.messages.beliefs import Belief, Form

# So that weights see the states that q neglects, a label is now and then drawn evenly:
# this many in a draw, on average, and never more than this share of them.
STRAYS, STRAY_SHARE = 0.5, 0.2


def probabilities(form: Form, eta: Array) -> Array:
    return Belief(form, eta, form.family.expectation(eta)).probabilities()


def label(form: Form, eta: Array, noise: Array, count: int) -> tuple[Array, Array]:
    """The states at some noise, among `count` labels, and the log Jacobian.

    Each state has an interval of the noise, over which its mass is spread as the
    standard normal's is.
    """
    stray = min(STRAYS / count, STRAY_SHARE)
    odds = (1 - stray) * probabilities(form, eta) + stray / form.num_points
    states = jnp.sum(ndtr(noise)[..., None] > jnp.cumsum(odds, -1)[..., :-1], -1)
    chosen = jnp.take_along_axis(odds, states[..., None], -1)[..., 0]
    return states, jnp.sum(norm.logpdf(noise) - jnp.log(chosen))
