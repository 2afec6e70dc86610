"""The conditional field: q(x | θ) ∝ p(x | θ) t(x), and its bound on log p(y, θ).

Gaussian factors enter exactly; pseudo-observations t stand in for the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi import linalg
from cvi.blocks.block import Inputs
from cvi.graph.analyse.states import Restated, States, find_states
from cvi.graph.linearize.jacobian import linearize
from cvi.graph.model import Data, Factor, Model, Values
from cvi.graph.packing import Packing
from cvi.graph.read.sites import trailing
from cvi.linalg import Rows
from cvi.linalg.mapped import MappedFactor
from cvi.messages.quadrature import Likelihood, Marginals, Pseudo

FIELD = "field"
# A precision of states loses digits where the innovations are small. In float32 it is
# therefore taken only for a series too long to be dense.
LONG_IN_FLOAT32 = 1000


class Affine(NamedTuple):
    offset: Array
    rows: Rows

    def __call__(self, x: Array) -> Array:
        return self.offset + self.rows.matvec(x)


class Conditional(NamedTuple):
    """q(x | θ) at one θ, in the field's coordinates: see `Field.of_latents`."""

    mean: Array
    precision: linalg.PrecisionFactor
    predictors: Sequence[Affine]

    def marginals(self, index: int) -> Marginals:
        predictor = self.predictors[index]
        return Marginals(predictor(self.mean), self.precision.variances(predictor.rows))

    def log_peak(self) -> Array:
        """log q at its mean."""
        return (
            self.precision.log_det() - self.mean.size * np.log(2 * np.pi).item()
        ) / 2


@dataclass(frozen=True, eq=False)
class Field:
    model: Model
    packing: Packing
    gaussian: tuple[Factor, ...]
    likelihoods: tuple[Likelihood, ...]
    restates: bool = True  # Whether it may have `states`.

    @cached_property
    def states(self) -> States | None:
        """The coordinates x, where states of recurrences replace some latents."""
        names = self.packing.names
        wide = self.model.latents[names[0]].node.aval.dtype.itemsize > 4
        least = linalg.SMALL if wide else LONG_IN_FLOAT32
        return find_states(self.model, names, least) if self.restates else None

    def restate(self, data: Data, values: Values, x: Values) -> Restated:
        """The values of all unknowns at some coordinates, which are given by site."""
        known, _ = self.model.constrain(x, data, values)
        return self.states.restate(data, known) if self.states else Restated(known)

    def of_latents(
        self, data: Data, values: Values, q: Conditional
    ) -> tuple[Array, linalg.PrecisionFactor]:
        """The mean and precision of the unconstrained latents themselves."""
        if not self.states:
            return q.mean, q.precision
        sites = self.states.sites

        def latents(x: Values) -> list[Array]:
            known = self.restate(data, values, x).values
            own = [known[name] if name in sites else x[name] for name in x]
            return [jnp.concatenate([jnp.ravel(site) for site in own])]

        change = Affine(*linearize(latents, dict(self.packing.shapes))[0])
        log_jacobian = self.restate(data, values, self.packing.unpack(q.mean))[2]
        factor = MappedFactor(change.rows, jnp.asarray(log_jacobian), q.precision)
        return change(q.mean), factor

    def affine_maps(self, data: Data, values: Values) -> list[Affine]:
        """Each Gaussian factor's residuals, then each likelihood's predictors."""
        residuals = [factor.terms["residual"] for factor in self.gaussian]
        predictors = [likelihood.predictor.node for likelihood in self.likelihoods]

        def function(free: Values) -> list[Array]:
            known, results, _ = self.restate(data, values, free)
            wanted = residuals, predictors
            found, more = self.model.evaluate(wanted, data, known, results)
            return [*map(jnp.broadcast_to, found, map(extent, self.gaussian)), *more]

        return [
            Affine(*pair) for pair in linearize(function, dict(self.packing.shapes))
        ]

    def precision_of(self, factor: Factor, data: Data, values: Values) -> Array:
        """The weight of a Gaussian factor's residuals: one number, or one for each."""
        wanted = (factor.terms["precision"], factor.weight)
        precision, weight = self.model.evaluate(wanted, data, values)
        if weight is not None:
            weight = trailing(weight, len(factor.event_shape))
            precision = jnp.where(weight == 0, 0.0, precision * weight)
        if jnp.size(precision) == 1:
            return jnp.reshape(precision, ())
        return jnp.broadcast_to(precision, extent(factor)).ravel()

    def condition(
        self, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]
    ) -> Conditional:
        maps = self.affine_maps(inputs.data, values)
        weights = [self.precision_of(f, inputs.data, values) for f in self.gaussian]
        sources = [*(Pseudo(jnp.zeros(()), weight) for weight in weights), *pseudo]
        pairs = list(zip(maps, sources, strict=True))
        precision = inputs.layout[FIELD].factor(
            [(a.rows, t.precision) for a, t in pairs]
        )
        shift = sum(a.rows.rmatvec(t.shift - t.precision * a.offset) for a, t in pairs)
        mean = precision.solve(shift)
        for _ in range(inputs.layout[FIELD].refinements):
            pulls = (a.rows.rmatvec(t.shift - t.precision * a(mean)) for a, t in pairs)
            mean += precision.solve(sum(pulls))
        return Conditional(mean, precision, maps[len(weights) :])

    def gaussian_density(self, data: Data, values: Values, x: Array) -> Array | float:
        known, results, change = self.restate(data, values, self.packing.unpack(x))
        return self.model.log_density(self.gaussian, data, known, results) + change

    def surrogate(
        self, data: Data, values: Values, pseudo: Sequence[Pseudo], q: Conditional
    ) -> Array:
        """log ∫ p(x | θ) t(x) dx: the bound if t were the likelihood."""
        mode = lax.stop_gradient(q.mean)  # The integrand has no slope there.
        total = self.gaussian_density(data, values, mode) - q.log_peak()
        for t, predictor in zip(pseudo, q.predictors, strict=True):
            total += t.log_density(predictor(mode)).sum()
        return total

    def search_bound(
        self, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]
    ) -> Array:
        """The bound, with t standing in for every likelihood that has no parameters.

        Where t was fitted, it has the slope of the true bound, at no quadrature.
        """
        q = self.condition(inputs, values, pseudo)
        total = self.surrogate(inputs.data, values, pseudo, q)
        for index, likelihood in enumerate(self.likelihoods):
            if likelihood.parametric:
                f = q.marginals(index)
                total += likelihood.expectation(likelihood.bind(inputs.data, values), f)
                total -= expected_log_density(pseudo[index], f)
        return total

    def refit(
        self, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]
    ) -> "Refit":
        q = self.condition(inputs, values, pseudo)
        marginals = [q.marginals(index) for index in range(len(pseudo))]
        targets, excess = [], []
        for likelihood, t, f in zip(self.likelihoods, pseudo, marginals, strict=True):
            value, target = likelihood.message(likelihood.bind(inputs.data, values), f)
            targets.append(target)
            excess.append(value - expected_log_density(t, f))
        bound = sum(excess, self.surrogate(inputs.data, values, pseudo, q))
        length = distance(q, marginals, pseudo, targets)
        length = jnp.where(jnp.isfinite(bound), length, jnp.nan)
        return Refit(q, marginals, bound, excess, targets, length)


class Refit(NamedTuple):
    """q(x | θ) against the true likelihoods."""

    conditional: Conditional
    marginals: Sequence[Marginals]
    bound: Array  # E[log p(y, x | θ) − log q(x | θ)].
    excess: Sequence[Array]  # E[log likelihood − log t], by likelihood.
    targets: Sequence[Pseudo]
    distance: Array  # To the targets.


def distance(
    q: Conditional,
    marginals: Sequence[Marginals],
    pseudo: Sequence[Pseudo],
    targets: Sequence[Pseudo],
) -> Array:
    """Half the squared Fisher norm of a step; its covariance part is bounded by row."""
    spread, pulls = jnp.zeros(()), []
    for t, target, f, a in zip(pseudo, targets, marginals, q.predictors, strict=True):
        change = target.precision - t.precision
        pulls.append(a.rows.rmatvec(target.shift - t.shift - change * f.mean))
        size = jnp.abs(t.precision) + jnp.abs(target.precision)
        spread += jnp.sum(change**2 / jnp.where(size > 0, size, 1.0) * f.variance) / 2
    return spread + sum(pulls) @ q.precision.solve(sum(pulls)) / 2 if pulls else spread


def extent(factor: Factor) -> tuple[int, ...]:
    return factor.log_prob.shape + factor.event_shape


def expected_log_density(t: Pseudo, f: Marginals) -> Array:
    return jnp.sum(t.log_density(f.mean) - t.precision * f.variance / 2)
