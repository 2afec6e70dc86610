"""A checksum that ties `AutoCVI`'s parameter to the data of its last step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.arrays import is_traced
from cvi.graph.model import Data
from cvi.graph.read.arguments import is_float, is_key

PERIOD = 65521  # Of a checksum's weights: a prime, which float32 holds exactly.
OTHER_DATA = (
    "These parameters were last updated on other data than SVI.init saw. Pass those "
    "data to {}, or call SVI.init with them."
)


def checksum(data: Data) -> Any:
    """Each array's mean size, and a mean that depends on its order."""
    sums = []
    for x in data:
        x = jax.random.key_data(x) if is_key(x) else x
        # An integer scalar is data under `jit` alone.
        if x.size and (x.ndim or is_float(x)):
            xp = jnp if is_traced(x) else np
            x = xp.asarray(x).real.astype(float).ravel()
            x = xp.where(xp.isfinite(x), x, 0)
            sums += [xp.abs(x).mean(), (x * xp.cos(xp.arange(x.size) % PERIOD)).mean()]
    return (jnp if is_traced(sums) else np).array(sums).reshape(-1, 2)


def matches(witness: Array, data: Data) -> Array:
    return agree(witness, checksum(data))


def agree(witness: Array, now: Array) -> Array:
    gap: Any = (witness if is_traced(witness) else np.asarray(witness)) - now
    return (abs(gap) <= 1e-5 * now[:, :1] + 1e-12).all()
