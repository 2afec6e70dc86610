"""A coordinate z for an interval, in widths from its middle: linear but at the ends.

A logit bends everywhere. Where bounds only fence in an otherwise Gaussian latent,
that would curve each of its ridges.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, softplus

# The width of the interval over that of a shoulder, which must be narrow beside an sd.
SHARPNESS = 1000.0
STEEP = -30.0  # Below it, a softplus is an exponential to every digit.


def log_share(z: Array) -> Array:
    """The log of z + ½, softly clipped to (0, 1)."""
    t = log_sigmoid(SHARPNESS * (z - 0.5)) + SHARPNESS
    return (
        jnp.where(t < STEEP, t, jnp.log(softplus(t.clip(STEEP))))
        - np.log(SHARPNESS).item()
    )


def ramp(z: Array) -> tuple[Array, Array]:
    """Its logit, and the log slope of that."""
    low, high = log_share(z), log_share(-z)
    log_slope = log_sigmoid(SHARPNESS * (0.5 + z)) + log_sigmoid(SHARPNESS * (0.5 - z))
    return low - high, log_slope - low - high
