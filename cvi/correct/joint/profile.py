"""The density along each latent of the field, with all others held at their means."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.joint import Joint
from cvi.devices.batching import batch_size, batched
from cvi.linalg import Rows
from cvi.linalg.rows import gather, scatter, spread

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
    x, _, predictors = field.condition(inputs, values, q[FIELD])
    slope = curvature = jnp.zeros_like(x)
    for a, factor in zip(field.affine_maps(data, values), field.gaussian, strict=False):
        weight = field.precision_of(factor, data, values)
        slope -= a.rows.rmatvec(weight * a(x))
        curvature += diagonal(a.rows, weight)
    precision, groupings = curvature, []
    for likelihood, t, a in zip(field.likelihoods, q[FIELD], predictors, strict=True):
        rows, g = a.rows, likelihood.bind(data, values)
        precision += diagonal(rows, jnp.maximum(t.precision, 0))
        precision += spread(jnp.full(len(rows.columns), jnp.nan), rows.columns, len(x))
        if rows.index.shape[1] > MAX_GROUPINGS:
            precision += scatter(rows.value * jnp.nan, rows.index, len(x))
            continue
        pairs = zip(rows.index.T, rows.value.T, strict=True)
        groupings += [(g, a(x), index, value) for index, value in pairs]

    def height(offset: Array) -> Array:
        total = (slope - curvature * offset / 2) * offset
        for g, f, index, value in groupings:
            total += scatter(g(f + value * gather(offset, index)) - g(f), index, len(x))
        return total

    batch = batch_size(max(x.rows for x in field.likelihoods))
    heights = batched(height, offsets, batch)
    return Profile(x, precision**-0.5, slope / curvature, curvature**-0.5, heights)


def diagonal(rows: Rows, weight: Array) -> Array:
    """Of Aᵀ diag(w) A."""
    squared = Rows(rows.dense**2, rows.columns, rows.index, rows.value**2, rows.size)
    return squared.rmatvec(jnp.broadcast_to(weight, len(rows.index)))
