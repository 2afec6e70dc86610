"""Step sizes: full steps in a trust region, then averaging once noise takes over."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import Block
from cvi.devices.batching import select

FIRST_RADIUS = 10.0
PATIENCE = 3  # Steps without progress before averaging begins.


class Control(NamedTuple):
    """One block's step control. Counts are floats, so that SVI can carry them."""

    radius: Any  # The largest KL that a step may have.
    stalls: Any  # Steps since the distance last fell.
    best: Any  # The distance at that time.
    count: Any  # Steps averaged; zero while approaching.
    anchor: Any  # η when the current window of averaging began.
    power: Any  # Σ ρ² · distance over the window: how far noise alone would move η.
    settled: Any


def begin(block: Block, eta: Any) -> Control:
    zero = np.zeros((), jax.dtypes.canonicalize_dtype(float))
    anchor = eta if block.stochastic else None
    return Control(zero + FIRST_RADIUS, zero, zero, zero, anchor, zero, zero)


def ceiling(control: Control) -> Array:
    """The largest step: one, then the weight of the newest term in an average."""
    return 2 / (2 + control.count)


def approach(
    block: Block, control: Control, distance: Array, limited: Array
) -> Control:
    """Begin to average when steps, though not held back, stop getting shorter."""
    progress = limited | (distance < 0.7 * control.best) | (control.best == 0)
    stalls = jnp.where(progress, 0.0, control.stalls + 1)
    arrived = (stalls >= PATIENCE) | (distance < block.tolerance)
    best = jnp.where(progress, distance, control.best)
    return control._replace(
        stalls=stalls, best=best, count=jnp.where(arrived, 1.0, 0.0)
    )


def average(block: Block, control: Control, eta: Any, distance: Array) -> Control:
    """Judge each window, twice as long as the last, by how far it moved η."""
    rate, count = ceiling(control), control.count + 1
    power = control.power + rate**2 * distance
    moved = block.kl(eta, control.anchor)
    drifting = (moved > 2.5 * power) & (moved > 2 * block.tolerance)
    precise = (power < block.tolerance) & (moved < 2 * block.tolerance)
    zero = jnp.zeros_like(count)
    count_after = jnp.where(drifting, 0.0, count)
    closed = Control(control.radius, zero, zero, count_after, eta, zero, zero + precise)
    whole = count.astype(jnp.int32)
    ends = (whole >= 4) & (whole & (whole - 1) == 0)
    return select(ends, closed, control._replace(count=count, power=power))


def advance(
    block: Block, control: Control, eta: Any, distance: Array, limited: Array
) -> Control:
    """Account for one step, which ended at `eta`."""
    if not block.stochastic:
        return control._replace(settled=jnp.where(distance < block.tolerance, 1.0, 0.0))
    approaching = approach(block, control, distance, limited)._replace(anchor=eta)
    return select(
        control.count == 0, approaching, average(block, control, eta, distance)
    )
