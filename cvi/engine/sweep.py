"""The sweep, which updates each block in turn; and sweeps that fit local blocks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Block, Inputs, Noise, Q
from cvi.blocks.family import FamilyBlock
from cvi.devices.either import select, xp
from cvi.engine.update import Limits, Move, move

LOCALS = "locals"  # The entry of the layout that holds the local blocks' starts.
# Coupled locals leave their symmetric start too slowly for a tolerance to notice.
# The most is scikit-learn's for the same job in its topic model.
FEWEST_SWEEPS, MOST_SWEEPS = 20, 100
ROW_TOLERANCE = 1e-3  # The KL per row of a sweep that leaves the locals settled.


class Drawn(NamedTuple):
    """A block's noise as the host draws it, for a compiled step that must match."""

    approaching: Noise
    averaging: Noise


def noise_of(block: Block, key: Any, averaging: Any) -> Noise:
    if isinstance(key, Drawn):
        return select(averaging, key.averaging, key.approaching)
    return block.noise(key, averaging)


def sweep(
    blocks: Sequence[Block],
    inputs: Inputs,
    q: Q,
    keys: Array | None = None,
    limits: Mapping[str, Limits] = {},
) -> tuple[Q, dict[str, Move]]:
    """Update every block once. One without limits tries a full step."""
    q, moves = dict(q), {}
    for index, block in enumerate(blocks):
        own = limits.get(block.name, Limits())
        averaging = xp.asarray(own.averaging)
        noise = None if keys is None else noise_of(block, keys[index], averaging)
        moves[block.name] = move(block, inputs, q, noise, own)
        q[block.name] = moves[block.name].held
    return q, moves


def settle(blocks: Sequence[FamilyBlock], inputs: Inputs, q: Q, rows: int) -> Q:
    """Fit the local blocks of so many rows from their starts, given the globals in q.

    They start afresh in every batch (Hoffman, Blei, Wang and Paisley, 2013), so no
    state grows with the rows.
    """
    # Labels follow the other blocks, and their distance would double a sweep's cost.
    watched = [block for block in blocks if not block.form.discrete] or blocks
    coupled = len(blocks) > 1 or any(block.bound for block in blocks)
    fewest, tolerance = FEWEST_SWEEPS if coupled else 1, ROW_TOLERANCE * rows
    if all(block.rough for block in blocks):
        fewest, tolerance = fewest // 2, sum(block.tolerance for block in blocks)

    def again(carry: tuple) -> tuple:
        sweeps, _, etas, radii = carry
        limits = {name: Limits(radius=radius) for name, radius in radii.items()}
        _, moves = sweep(blocks, inputs, {**q, **etas}, None, limits)
        distance = sum(moves[block.name].distance for block in watched)
        etas = {name: x.held for name, x in moves.items()}
        return sweeps + 1, distance, etas, {name: x.radius for name, x in moves.items()}

    def unsettled(carry: tuple) -> Array:
        moving = (carry[0] < MOST_SWEEPS) & (carry[1] > tolerance)
        return moving | (carry[0] < fewest)

    if not blocks:
        return {}
    radii = {block.name: jnp.full((), rows, float) for block in blocks}
    first = 0, jnp.full((), jnp.inf, float), inputs.layout[LOCALS], radii
    if not (coupled or blocks[0].guarded):
        return again(first)[2]
    return lax.while_loop(unsettled, again, first)[2]


def with_local_starts(
    blocks: Sequence[FamilyBlock], inputs: Inputs, rng: np.random.Generator
) -> Inputs:
    """Add the points that `settle` starts from, which favour no label."""
    starts = {
        b.name: np.zeros(b.form.eta_shape)
        if b.form.discrete
        else b.start(inputs, rng, 0)
        for b in blocks
    }
    return inputs._replace(layout={**inputs.layout, LOCALS: jax.device_put(starts)})
