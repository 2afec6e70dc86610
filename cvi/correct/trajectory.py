"""One Hamiltonian trajectory of each of several chains, as a pure JAX function.

The integrator follows a standard normal exactly, by a rotation, and is kicked by the
rest of the density (Shahbaba et al., 2014). The better q is, the longer its steps. That
would strand a chain in a heavy tail, so coordinates that may have one take leapfrogs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.correct.metric import Metric

DIVERGENT = 1000.0  # An error in the energy, as in Stan.

# From rows of noise to their log densities and latents, and the gradients.
Density = Callable[[Array], tuple[tuple[Array, Any], Array]]


class Launch(NamedTuple):
    """By chain, but for the last two."""

    noise: Any
    log_density: Any
    slopes: Any
    momentum: Any
    step: Any
    steps: Any
    metric: Metric


class Landing(NamedTuple):
    """By chain. One that diverged has stopped there, and has no latents or slopes."""

    noise: Any
    log_density: Any
    values: Any
    slopes: Any
    error: Any  # In the energy, at the last point before any divergence.
    diverged: Any
    before: Any  # The noise one step earlier.


def trajectory(density: Density, heavy: int, launch: Launch) -> Landing:
    """Integrate; the first `heavy` coordinates take leapfrogs."""
    metric, step = launch.metric, launch.step[:, None]
    turns = np.arange(launch.noise.shape[1])[None] >= heavy
    cos, sin = jnp.where(turns, jnp.cos(step), 1), jnp.where(turns, jnp.sin(step), step)
    start = (
        jnp.sum(launch.momentum**2, axis=1) / 2
        - launch.log_density
        - metric.bend(launch.noise)
    )

    def kick(z: Array, noise: Array, slopes: Array) -> Array:
        return (metric.pull(noise, slopes) + jnp.where(turns, z, 0)) * step / 2

    def advance(carry: tuple) -> tuple:
        count, z, momentum, last = carry
        ended = last.diverged[:, None]
        z, momentum = cos * z + sin * momentum, cos * momentum - turns * sin * z
        noise = metric.place(z)
        # Chains that have ended wait at the centre, where nothing is slow.
        (log_density, values), slopes = density(jnp.where(ended, 0, noise))
        half = kick(z, noise, slopes)
        kinetic = jnp.sum((momentum + half) ** 2, axis=1) / 2
        error = kinetic - log_density - metric.bend(noise) - start
        diverged = last.diverged | ~(jnp.abs(error) < DIVERGENT)
        landing = Landing(
            jnp.where(ended, last.noise, noise),
            jnp.where(last.diverged, last.log_density, log_density),
            values,
            slopes,
            jnp.where(diverged, last.error, error),
            diverged,
            jnp.where(ended, last.before, last.noise),
        )
        return count + 1, z, momentum + 2 * half, landing

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < launch.steps) & ~carry[3].diverged.all()

    density, noise = jax.jit(density), launch.noise
    (_, values), _ = jax.tree.map(jnp.zeros_like, jax.eval_shape(density, noise))
    z, none = metric.whiten(noise), jnp.zeros_like(start)
    first = Landing(
        noise, launch.log_density, values, launch.slopes, none, none > 0, noise
    )
    momentum = launch.momentum + kick(z, noise, launch.slopes)
    return lax.while_loop(unfinished, advance, (0, z, momentum, first))[3]
