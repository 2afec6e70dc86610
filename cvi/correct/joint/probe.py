"""Integrate a large field out at one θ, and weigh q(x | θ) against the likelihood.

The field's posterior is q(x | θ) exp(Σ δ), where δ = log likelihood − log t by row.
Tilting each group of rows by its own δ shows how far q is off, and corrects it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD, Conditional, Field
from cvi.blocks.field import FieldBlock, Measured
from cvi.blocks.joint import OUTER, Joint
from cvi.correct.cells import CELL
from cvi.correct.joint.transport import in_cell
from cvi.devices.arrays import AnyArray
from cvi.devices.either import blank, either, select, traced_once, while_loop, xp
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


Refined = tuple[Sequence[Pseudo], Measured]


def probe(joint: Joint, inputs: Inputs, q: Q, theta: Array) -> Probe:
    """Probe θ, with pseudo-observations of its own."""
    assert joint.field
    values = joint.place(inputs, q, theta).values
    measure = partial(FieldBlock(joint, joint.field).at, inputs, values)
    return complete(joint, inputs, q, theta, refine(joint, measure, q[FIELD]))


class HostProbe(NamedTuple):
    """The same for rows of θ, by the step's own program for the field."""

    joint: Joint
    measure: Wrapped
    complete: Wrapped

    def measured(self, inputs: Inputs, q: Q, theta: np.ndarray, pseudo: Any) -> tuple:
        """The arguments of `measure`, which reads θ at the centre of q."""
        q = {name: x for name, x in q.items() if name != CELL} | {FIELD: pseudo}
        if len(theta):
            q[OUTER] = q[OUTER]._replace(mean=theta)
        return inputs, q, None

    def at(self, inputs: Inputs, q: Q, theta: np.ndarray) -> Probe:
        def measure(pseudo: Sequence[Pseudo]) -> Measured:
            found = self.measure(*self.measured(inputs, q, theta, pseudo))
            return found._replace(estimate=jax.tree.map(np.asarray, found.estimate))

        with np.errstate(all="ignore"):
            refined = refine(self.joint, measure, jax.tree.map(np.asarray, q[FIELD]))
        return self.complete(inputs, q, theta, refined)

    def __call__(self, inputs: Inputs, q: Q, _: None, points: np.ndarray) -> Probe:
        found = (self.at(inputs, q, theta) for theta in points)
        return jax.tree.map(lambda *x: np.stack(x), *found)

    def call(self, inputs: Inputs, q: Q, theta: np.ndarray) -> tuple[Wrapped, tuple]:
        """Its own program, with arguments for which to compile it ahead."""
        found = self.measure.trace(*self.measured(inputs, q, theta, q[FIELD])).out_info
        hosted = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), found.estimate)
        refined = q[FIELD], found._replace(estimate=hosted)
        return self.complete, (inputs, q, theta, refined)


def refine(
    joint: Joint,
    measure: Callable[[Sequence[Pseudo]], Measured],
    pseudo: Sequence[Pseudo],
) -> Refined:
    """Update the pseudo-observations at one θ, until the bound has little to gain."""
    if not (joint.outer.size and pseudo):
        return pseudo, measure(pseudo)
    measure = traced_once(measure)

    def improve(carry: tuple) -> tuple:
        passes, _, rate, trial, best = carry
        found = trial, measure(trial)
        best = select(passes == 0, found, best)
        ours, theirs = found[1].estimate.objective, best[1].estimate.objective
        better = (passes == 0) | (ours > theirs) | xp.isnan(theirs)
        best, rate = select(better, (found, 1.0), (best, rate / 2))
        bound, _, messages, distance = best[1].estimate
        # Negative precisions fitted at another θ can make q(x | θ) improper here.
        trial = either(
            xp.isnan(bound),
            lambda: [Pseudo(*(x * (t.precision > 0) for x in t)) for t in trial],
            lambda: update(best[0], messages, rate),
        )
        going = (passes + 1 < MAX_PASSES) & ~(distance < SLACK)
        return passes + 1, going, rate, trial, best

    first = 0, True, 1.0, pseudo, (pseudo, blank(measure, pseudo))
    return while_loop(lambda carry: carry[1], improve, first)[-1]


def complete(
    joint: Joint, inputs: Inputs, q: Q, theta: Array, refined: Refined
) -> Probe:
    """Add θ's own density and the tilt to a field that has been measured."""
    placed, field = joint.place(inputs, q, theta), joint.field
    assert field
    values, (pseudo, (estimate, mean, precision, marginals)) = placed.values, refined
    density = joint.density(joint.factors, inputs.data, placed)
    bound = in_cell(inputs, q, values, density) + estimate.objective
    conditional = field.restored(inputs.data, values, pseudo, mean, precision)
    found = tilt(field, inputs, values, conditional, marginals) if pseudo else None
    mean, precision = field.of_latents(inputs.data, values, conditional)
    if found and isinstance(precision, MappedFactor):
        found = found._replace(shift=precision.matrix.matvec(found.shift))
    outer = {name: values[name] for name in joint.outer.names}
    return Probe(outer, bound, mean, precision, found)


def tilt(
    field: Field,
    inputs: Inputs,
    values: Values,
    q: Conditional,
    marginals: Sequence[Marginals],
) -> Tilt:
    """Tilt by every likelihood; by Stein's identity the mean moves by Σ Aᵀ E[δ′]."""
    parts = zip(field.likelihoods, q.pseudo, marginals, q.predictors, strict=True)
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
