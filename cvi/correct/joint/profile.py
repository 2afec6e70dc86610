"""The density along each latent of the field, with all others held at their means."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cvi.blocks.affine import Affine
from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.joint import Joint
from cvi.devices.batching import batch_size, batched
from cvi.graph.model import Data, Values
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


class Grouping(NamedTuple):
    """One latent of each row of a likelihood."""

    log_density: Callable[[Array], Array]
    predictor: Affine
    index: Array
    value: Array  # Its coefficient, with rows last.

    def moved(self, x: Array, offset: Array) -> Array:
        """The log density by row, with only that latent moved."""
        steps = jnp.broadcast_to(gather(offset, self.index), self.value.shape)
        return self.log_density(self.predictor(x) + (self.value * steps).T)


class Slices(NamedTuple):
    """The density through one point of the field, along each of its latents."""

    x: Array
    slope: Array  # Of the Gaussian factors, like the next.
    curvature: Array
    predictors: Sequence[Affine]
    groupings: Sequence[Grouping]

    @classmethod
    def of(cls, field: Field, data: Data, values: Values, x: Array) -> "Slices":
        maps, groupings = field.affine_maps(data, values), []
        slope = curvature = jnp.zeros_like(x)
        for a, factor in zip(maps, field.gaussian, strict=False):
            weight = field.precision_of(factor, data, values)
            slope -= a.rows.rmatvec(weight * a(x))
            curvature += a.rows.squared().rmatvec(
                jnp.broadcast_to(weight, a.rows.shape)
            )
        predictors = maps[len(field.gaussian) :]
        for likelihood, a in zip(field.likelihoods, predictors, strict=True):
            if a.rows.index.shape[1] <= MAX_GROUPINGS:
                g, pairs = (
                    likelihood.bind(data, values),
                    zip(*merged(a.rows), strict=True),
                )
                groupings += [Grouping(g, a, *pair) for pair in pairs]
        return cls(x, slope, curvature, predictors, groupings)

    def height(self, offset: Array) -> Array:
        """Move the latents of each grouping all at once, and sum the rows by group."""
        total = (self.slope - self.curvature * offset / 2) * offset
        for x in self.groupings:
            gain = x.moved(self.x, offset) - x.log_density(x.predictor(self.x))
            total += scatter(gain, x.index, len(total))
        return total


def profile(
    joint: Joint, inputs: Inputs, q: Q, theta: Array, offsets: Array
) -> Profile:
    field = joint.field
    assert field
    values = joint.place(inputs, q, theta).values
    x, _, _, pseudo = field.condition(inputs, values, q[FIELD])
    slices = Slices.of(field, inputs.data, values, x)
    precision = curvature = slices.curvature
    for t, (_, rows, *_) in zip(pseudo, slices.predictors, strict=True):
        precision += rows.squared().rmatvec(jnp.maximum(t.diagonal, 0))
        precision += spread(jnp.full(len(rows.columns), jnp.nan), rows.columns, len(x))
        if rows.index.shape[1] > MAX_GROUPINGS:
            precision += scatter(
                jnp.full(rows.index.shape, jnp.nan), rows.index, len(x)
            )
    batch = batch_size(max(x.rows for x in field.likelihoods))
    prior = slices.slope / curvature, curvature**-0.5
    heights = batched(slices.height, offsets, batch)
    return Profile(x, precision**-0.5, *prior, heights)


def merged(rows: Rows) -> tuple[Array, Array]:
    """The sparse entries with rows last; a row's first of a latent takes its others."""
    same = rows.index[:, :, None] == rows.index[:, None]
    repeated = jnp.tril(same, -1).any(axis=2)
    return jnp.where(repeated, -1, rows.index).T, apply(rows.value, same).T
