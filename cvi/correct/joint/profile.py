"""The density along each latent of the field, with all others held at their means."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.joint import Joint
from cvi.devices.batching import batch_size, batched
from cvi.linalg import Rows
from cvi.linalg.rows import apply, gather, scatter, spread

MAX_GROUPINGS = 16  # A row with more latents than this makes no groups of them.


class Profile(NamedTuple):
    """By latent."""

    mean: Any
    sd: Any  # Given the others; NaN for one that enters every row, and so no group.
    prior_centre: Any  # As an offset from the mean; by the Gaussian factors alone.
    prior_sd: Any
    heights: Any  # The log density at each offset, less that at the mean.


def profile(
    joint: Joint, inputs: Inputs, q: Q, theta: Array, offsets: Array
) -> Profile:
    """Move the latents of each grouping all at once, and sum the rows by group."""
    field, data = joint.field, inputs.data
    assert field
    values = joint.place(inputs, q, theta).values
    x, _, predictors, pseudo = field.condition(inputs, values, q[FIELD])
    slope = curvature = jnp.zeros_like(x)
    for a, factor in zip(field.affine_maps(data, values), field.gaussian, strict=False):
        weight = field.precision_of(factor, data, values)
        slope -= a.rows.rmatvec(weight * a(x))
        curvature += a.rows.squared().rmatvec(jnp.broadcast_to(weight, a.rows.shape))
    precision, groupings = curvature, []
    for likelihood, t, a in zip(field.likelihoods, pseudo, predictors, strict=True):
        rows, g = a.rows, likelihood.bind(data, values)
        precision += rows.squared().rmatvec(jnp.maximum(t.diagonal, 0))
        precision += spread(jnp.full(len(rows.columns), jnp.nan), rows.columns, len(x))
        if rows.index.shape[1] > MAX_GROUPINGS:
            precision += scatter(
                jnp.full(rows.index.shape, jnp.nan), rows.index, len(x)
            )
            continue
        pairs = zip(*merged(rows), strict=True)
        groupings += [(g, a(x), index, value) for index, value in pairs]

    def height(offset: Array) -> Array:
        total = (slope - curvature * offset / 2) * offset
        for g, f, index, value in groupings:
            moved = f + (value * jnp.broadcast_to(gather(offset, index), value.shape)).T
            total += scatter(g(moved) - g(f), index, len(x))
        return total

    batch = batch_size(max(x.rows for x in field.likelihoods))
    heights = batched(height, offsets, batch)
    return Profile(x, precision**-0.5, slope / curvature, curvature**-0.5, heights)


def merged(rows: Rows) -> tuple[Array, Array]:
    """The sparse entries with rows last; a row's first of a latent takes its others."""
    same = rows.index[:, :, None] == rows.index[:, None]
    repeated = jnp.tril(same, -1).any(axis=2)
    return jnp.where(repeated, -1, rows.index).T, apply(rows.value, same).T
