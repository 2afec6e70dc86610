"""Keep corrected draws, or a Gaussian field, as part of a posterior."""

from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints

from cvi.blocks.joint import Joint
from cvi.correct.error import CHUNK, Report
from cvi.correct.space import Draws
from cvi.devices.arrays import AnyArray
from cvi.graph.supports import unwrapped
from cvi.linalg import PrecisionFactor
from cvi.posterior.part import Part
from cvi.posterior.particles import DrawnField, Particles


class Outcome(NamedTuple):
    part: Part
    report: Report
    elbo: float | None  # None where the search knows it better.
    witness: Part | None = None  # A piece of the fit that should be exact.


def has_closed_form(joint: Joint) -> bool:
    """Whether q is one Gaussian in the latents themselves."""
    return not (joint.outer.size or (joint.field and joint.field.curved))


def layout(joint: Joint) -> tuple:
    shapes = joint.field.packing.shapes if joint.field else ()
    supports = [unwrapped(joint.model.latents[name].support) for name, _ in shapes]
    axes = [s.event_dim if isinstance(s, constraints.zero_sum) else 0 for s in supports]
    return tuple((*pair, count) for pair, count in zip(shapes, axes, strict=True))


def as_gaussian(joint: Joint, mean: AnyArray, precision: PrecisionFactor) -> Particles:
    """A field without θ, in closed form."""
    arrays = jax.tree.map(lambda x: np.asarray(x)[None], (mean, precision))
    return Particles(np.ones(1), {}, *arrays, layout(joint))


def as_draws(joint: Joint, values: Draws, weights: np.ndarray) -> Particles:
    rows = stratified(values, weights)
    kind = DrawnField if has_closed_form(joint) else Particles
    values = {name: values[name][rows] for name in joint.sites}
    return kind(weights[rows] / weights[rows].sum(), values)


def stratified(values: Draws, weights: np.ndarray) -> np.ndarray:
    """The draws that count, by how extreme they are, so that resampling keeps tails."""
    (rows,) = np.nonzero(weights > 1e-8 * weights.max())
    weights, extremes = weights[rows] / weights[rows].sum(), np.zeros(len(rows))
    flat = (x.reshape(len(x), -1) for x in values.values())
    for x in (y for z in flat for y in np.array_split(z, z.size // CHUNK + 1, axis=1)):
        with np.errstate(all="ignore"):
            squares = (x[rows] - weights @ x[rows]) ** 2
            scores = np.nan_to_num(squares / (weights @ squares))
        extremes = np.maximum(extremes, scores.max(axis=1, initial=0))
    return rows[np.argsort(extremes, kind="stable")]
