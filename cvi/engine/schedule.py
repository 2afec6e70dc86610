"""Step sizes over batches: a decaying approach, then averages over whole passes.

Within a pass every row has the same weight, so a pass without replacement adds its
messages up exactly. Between passes, the average forgets its past while q still drifts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Block, Q
from cvi.devices.batching import select
from cvi.engine.control import FIRST_RADIUS

ALIGNED = 1.3  # Two moves drift if their sum has this many times their separate KLs.
SPAN = 16  # The average remembers at least one pass in so many.


class Schedule(NamedTuple):
    """Counts are floats, so that SVI can carry them."""

    count: Any  # Steps taken.
    stalls: Any  # Steps of the approach that made no progress.
    best: Any  # The distance at the last one that did.
    radii: Any  # The largest KL of a step, by block.
    memory: Any  # The weight of the average so far, in passes.
    anchors: tuple[Q, Q]  # q one and two passes ago.
    moved: Any  # The KL of the last pass; zero if it was part of the approach.
    error: Any  # The estimated KL from the optimum, at the end of the last pass.


def begin(q: Q, stalls: int) -> Schedule:
    zero = np.zeros((), jax.dtypes.canonicalize_dtype(float))
    radii = {name: zero + FIRST_RADIUS for name in q}
    return Schedule(zero, zero + stalls, zero, radii, zero, (q, q), zero, zero)


def rate(schedule: Schedule, averaging: Array, share: Array) -> Array:
    """The step size for a batch that holds this share of the rows."""
    weight = share / (schedule.memory + share)
    return jnp.where(averaging, weight, lax.rsqrt(1 + schedule.stalls))


def approach(
    schedule: Schedule, distance: Array, limited: Array, share: Array
) -> Schedule:
    """Shorten the steps each time that one, though not held back, gains nothing."""
    progress = limited | (distance < 0.7 * schedule.best) | (schedule.best == 0)
    stalls = schedule.stalls + ~progress
    return schedule._replace(
        stalls=stalls,
        best=jnp.where(progress, distance, schedule.best),
        memory=share * jnp.sqrt(1 + stalls),
    )


def close(
    blocks: Sequence[Block], schedule: Schedule, q: Q, steps: int, least: float
) -> Schedule:
    """End a pass, and keep at least `least` passes in memory.

    The pass moved q by 1 / memory of a full step. If it went on in the direction of the
    last, that full step is the error; otherwise it is noise, which the average divides.
    """

    def kl(anchor: Q) -> Array:
        return jnp.asarray(sum(b.kl(q[b.name], anchor[b.name]) for b in blocks), float)

    memory, both = (
        schedule.memory,
        jax.tree.map(lambda *x: jnp.stack(x), *schedule.anchors),
    )
    moved, two_passes = jnp.abs(lax.map(kl, both))
    whole = memory > 1
    drifting = (schedule.moved == 0) | (two_passes > ALIGNED * (moved + schedule.moved))
    floor = jnp.maximum(least, schedule.count / steps / SPAN)
    return schedule._replace(
        memory=select(drifting, jnp.maximum((memory - 1) / 2, floor), memory),
        anchors=(q, schedule.anchors[0]),
        moved=jnp.where(whole, moved, 0.0),
        error=moved * jnp.where(drifting, memory**2, memory),
    )
