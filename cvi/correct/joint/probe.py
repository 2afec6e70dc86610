"""Integrate a large field out at one θ, and weigh q(x | θ) against the likelihood.

The field's posterior is q(x | θ) exp(Σ δ), where δ = log likelihood − log t by row.
Tilting each group of rows by its own δ shows how far q is off, and corrects it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Inputs, Messages, Q
from cvi.blocks.conditional import FIELD, Field, Refit
from cvi.blocks.joint import Joint
from cvi.correct.joint.transport import in_cell
from cvi.devices.arrays import AnyArray
from cvi.devices.either import select
from cvi.engine.update import update
from cvi.graph.model import Values
from cvi.linalg import PrecisionFactor, Rows
from cvi.linalg.mapped import MappedFactor
from cvi.linalg.rows import scatter
from cvi.messages.quadrature import Likelihood, Marginals, Pseudo

MAX_PASSES = 6  # Each factorises the field, at every θ.
SLACK = 0.1  # The nats that another pass may still promise.


class Tilt(NamedTuple):
    gap: Array  # log p(y | θ) less the bound.
    shift: Array  # Of the field's mean.
    mean_error: Array  # The largest move of a predictor's mean, in its sds.
    sd_error: Array  # The largest |log| of a tilted sd over q's.


class Probe(NamedTuple):
    values: Values  # The outer latents, constrained.
    bound: AnyArray  # L(θ).
    mean: AnyArray
    precision: PrecisionFactor
    tilt: Tilt | None  # None if the field is Gaussian.


def probe(joint: Joint, inputs: Inputs, q: Q, theta: Array) -> Probe:
    """Probe θ, with pseudo-observations of its own."""
    placed = joint.place(inputs, q, theta)
    values, density = placed.values, joint.density(joint.factors, inputs.data, placed)
    density = in_cell(inputs, q, values, density)
    outer, field = {name: values[name] for name in joint.outer.names}, joint.field
    assert field
    if joint.outer.size and field.likelihoods:
        refit = refine(field, inputs, values, q[FIELD])
    else:
        refit = field.refit(inputs, values, q[FIELD])
    found = tilt(field, inputs, values, refit) if field.likelihoods else None
    mean, precision = field.of_latents(inputs.data, values, refit.conditional)
    if found and isinstance(precision, MappedFactor):
        found = found._replace(shift=precision.matrix.matvec(found.shift))
    return Probe(outer, density + refit.bound, mean, precision, found)


def refine(
    field: Field, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]
) -> Refit:
    """Update the pseudo-observations at one θ, until the bound has little to gain."""
    refit = jax.jit(lambda pseudo: field.refit(inputs, values, pseudo))

    def improve(carry: tuple) -> tuple:
        passes, rate, trial, best = carry
        found = refit(trial)
        better = (
            (passes == 0) | (found.bound > best[1].bound) | jnp.isnan(best[1].bound)
        )
        best, rate = select(better, ((trial, found), 1.0), (best, rate / 2))
        following = update(best[0], Messages(best[1].targets), rate)
        # Negative precisions fitted at another θ can make q(x | θ) improper here.
        proper = [Pseudo(*(x * (t.precision > 0) for x in t)) for t in trial]
        trial = select(jnp.isnan(best[1].bound), proper, following)
        return passes + 1, rate, trial, best

    def unfinished(carry: tuple) -> Array:
        passes, *_, (_, found) = carry
        return (passes == 0) | ((passes < MAX_PASSES) & ~(found.distance < SLACK))

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(refit, pseudo))
    return lax.while_loop(unfinished, improve, (0, 1.0, pseudo, (pseudo, blank)))[3][1]


def tilt(field: Field, inputs: Inputs, values: Values, refit: Refit) -> Tilt:
    """Tilt by every likelihood; by Stein's identity the mean moves by Σ Aᵀ E[δ′]."""
    q = refit.conditional
    parts = zip(field.likelihoods, q.pseudo, refit.marginals, q.predictors, strict=True)
    tilts = [tilt_rows(x, inputs, values, t, f, a.rows) for x, t, f, a in parts]
    gaps, pulls, mean_errors, sd_errors = map(jnp.stack, zip(*tilts, strict=True))
    shift = q.precision.solve(pulls.sum(axis=0))
    return Tilt(gaps.sum(), shift, mean_errors.max(), sd_errors.max())


def tilt_rows(
    likelihood: Likelihood,
    inputs: Inputs,
    values: Values,
    t: Pseudo,
    f: Marginals,
    rows: Rows,
) -> Tilt:
    """Tilt by quadrature, the rows of a group moving together; `shift` is Aᵀ E[δ′]."""
    nodes, weights = likelihood.rule
    log_likelihood = likelihood.bind(inputs.data, values)
    group, sign, count = inputs.layout[FIELD].groups(rows) or (None, 1.0, 0)

    def mismatch(x: Array) -> Array:
        return log_likelihood(x) - t.log_density(x)

    delta, slope = likelihood.at_nodes(
        lambda x: likelihood.with_slopes(mismatch, sign * x),
        Marginals(sign * f.mean, f.variance),
    )
    delta -= weights @ delta
    if group is not None:
        # The last group holds rows outside the core, which do not move together.
        delta = scatter(delta.T, group, count).T.at[:, -1].set(0.0)
    log_tilted = delta + np.log(weights)[:, None]
    gap = jax.nn.logsumexp(log_tilted, axis=0)
    tilted = jnp.exp(log_tilted - gap)
    mean, square = jnp.dot(nodes, tilted), jnp.dot(nodes**2, tilted)
    by_row = tilted if group is None else tilted[:, group]
    return Tilt(
        gap.sum(),
        rows.rmatvec(jnp.sum(by_row * slope, axis=0)),
        jnp.max(jnp.abs(mean)),
        jnp.max(jnp.abs(jnp.log(square - mean**2))) / 2,
    )
