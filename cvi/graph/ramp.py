"""A coordinate for an interval that is linear in all but its ends.

A logit bends everywhere. Where bounds only fence in an otherwise Gaussian latent,
that would curve each of its ridges.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, softplus

SHARPNESS = 30.0  # The interval's width, over that of each of its shoulders.
STEEP = -30.0  # Below it, a softplus is an exponential to every digit.


def log_share(z: Array) -> Array:
    """The log of z + ½, softly clipped to (0, 1)."""
    t = log_sigmoid(SHARPNESS * (z - 0.5)) + SHARPNESS
    return jnp.where(t < STEEP, t, jnp.log(softplus(t.clip(STEEP))))


def ramp(z: Array) -> tuple[Array, Array]:
    """The logit of a point z widths from an interval's middle, and the log slope."""
    logit, slope = jax.jvp(
        lambda x: log_share(x) - log_share(-x), (z,), (jnp.ones_like(z),)
    )
    return logit, jnp.log(slope)
