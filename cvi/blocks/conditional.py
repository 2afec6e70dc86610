"""The conditional field: q(x | θ) ∝ p(x | θ) t(x), and its bound on log p(y, θ).

Gaussian factors enter exactly; pseudo-observations t stand in for the others.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi import linalg
from cvi.blocks.affine import Affine
from cvi.blocks.block import Inputs
from cvi.graph.analyse.multiples import Unscaled, unscale
from cvi.graph.analyse.states import Restated, States, find_states
from cvi.graph.expression import Node
from cvi.graph.linearize.jacobian import linearize
from cvi.graph.model import Data, Factor, Model, Values
from cvi.graph.packing import Packing
from cvi.graph.ramp import ramp
from cvi.graph.read.sites import trailing
from cvi.linalg.mapped import MappedFactor
from cvi.linalg.rows import SummedRows, sum_of
from cvi.linalg.summed import factorise
from cvi.linalg.thinned import solver
from cvi.messages.quadrature import Likelihood, Marginals, Pseudo

FIELD = "field"
Terms = dict[int, Sequence[Node]]  # Some of `Field.terms`, by their places.
# A precision of states loses digits where the innovations are small. In float32 it is
# therefore taken only for a series too long to be dense.
LONG_IN_FLOAT32 = 1000


class Conditional(NamedTuple):
    """q(x | θ) at one θ, in the field's coordinates: see `Field.of_latents`."""

    mean: Array
    precision: linalg.PrecisionFactor
    predictors: Sequence[Affine]
    pseudo: Sequence[Pseudo] = ()  # On those predictors, as this θ scales them.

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
    curved: tuple[str, ...] = ()  # The latents that `model` has unconstrained.
    fenced: tuple[str, ...] = ()  # Those among them that it has on a ramp.
    restates: bool = True  # Whether it may have `states`, and keep long sums apart.
    widths: tuple[tuple[Hashable, int], ...] = ()  # See `linearize/products.py`.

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

    def free(
        self, data: Data, values: Values, x: Array
    ) -> tuple[Values, Array | float]:
        """The unconstrained latents at some coordinates, and the log Jacobian."""
        free, change = self.packing.unpack(x), 0.0
        if self.states:
            known, _, change = self.restate(data, values, free)
            free |= {name: known[name] for name in self.states.sites}
        for name in self.fenced:
            free[name], log_slope = ramp(free[name])
            change += log_slope.sum()
        return free, change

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

        change = Affine(*linearize(latents, dict(self.packing.shapes), self.widths)[0])
        log_jacobian = self.restate(data, values, self.packing.unpack(q.mean))[2]
        factor = MappedFactor(change.rows, jnp.asarray(log_jacobian), q.precision)
        return change(q.mean), factor

    @property
    def plain(self) -> bool:
        """Whether its latents are linear, and each term has one predictor."""
        return not self.curved and all(len(x.nodes) == 1 for x in self.likelihoods)

    @property
    def solved(self) -> bool:
        """Whether q(x | θ) is the posterior of the latents themselves."""
        return not (self.likelihoods or self.curved)

    @property
    def terms(self) -> list[Sequence[Node]]:
        """Each Gaussian factor's residuals, then each likelihood's predictors."""
        residuals = [[factor.terms["residual"]] for factor in self.gaussian]
        return [*residuals, *(x.nodes for x in self.likelihoods)]

    @cached_property
    def unscaled(self) -> list[Unscaled | None]:
        """By term, if other unknowns rescale its columns."""
        latents = [self.model.latents[name] for name in self.packing.names]
        sites = {x.name: x.node for x in latents}
        direct = not self.states and all(x.shape == x.free_shape for x in latents)
        return [unscale(nodes, sites) if direct else None for nodes in self.terms]

    def affine_maps(self, data: Data, values: Values) -> list[Affine]:
        """One for each of the terms."""
        maps = self.linearize(data, values, dict(enumerate(self.terms)), self.restates)
        if self.widths or any(isinstance(a.rows, SummedRows) for a in maps.values()):
            return list(maps.values())
        unscaled = {i: x for i, x in enumerate(self.unscaled) if x}
        bases = self.linearize(data, values, {i: x.nodes for i, x in unscaled.items()})
        for i, x in unscaled.items():
            scales = self.model.evaluate(x.scales, data, values)
            by_site = [
                jnp.broadcast_to(scales.get(name, 1.0), math.prod(shape))
                for name, shape in self.packing.shapes
            ]
            maps[i] = Affine(*maps[i][:2], bases[i].rows, jnp.concatenate(by_site))
        return list(maps.values())

    def linearize(
        self, data: Data, values: Values, terms: Terms, share: bool = False
    ) -> dict[int, Affine]:
        def function(free: Values) -> list[Array]:
            known, results, _ = self.restate(data, values, free)
            found = self.model.evaluate(terms, data, known, results)
            for i, factor in enumerate(self.gaussian):
                if i in found:
                    found[i] = [jnp.broadcast_to(*found[i], extent(factor))]
            return [x for i in terms for x in found[i]]

        shapes = dict(self.packing.shapes)
        members = iter(linearize(function, shapes, self.widths, share) if terms else ())
        return {i: Affine.of([*islice(members, len(x))]) for i, x in terms.items()}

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
        data, structure = inputs.data, inputs.layout[FIELD]
        maps, gains = self.affine_maps(data, values), self.gains(data, values)
        weights = [self.precision_of(f, data, values) for f in self.gaussian]
        scaled = list(map(Pseudo.scaled, pseudo, gains))
        sources = [*(Pseudo(jnp.zeros(()), weight) for weight in weights), *scaled]
        pairs = list(zip(maps, sources, strict=True))
        predictors, held = maps[len(weights) :], [t.precision for t in pseudo]
        terms = [
            *map(Affine.term, maps, weights),
            *map(Affine.term, predictors, held, gains),
        ]
        precision = factorise(structure, terms)

        def times(x: Array) -> Array:
            linear = ((a._replace(offset=jnp.zeros(())), t) for a, t in pairs)
            return sum_of([a.pull(t.times(a(x))) for a, t in linear])

        solve = precision.solve if structure.lossless else solver(times, precision)
        mean = solve(sum_of([a.pull(t.slope(a.offset)) for a, t in pairs]))
        for _ in range(structure.refinements):
            mean += solve(sum_of([a.pull(t.slope(a(mean))) for a, t in pairs]))
        return Conditional(mean, precision, predictors, scaled)

    def restored(
        self,
        data: Data,
        values: Values,
        pseudo: Sequence[Pseudo],
        mean: Array,
        precision: linalg.PrecisionFactor,
    ) -> Conditional:
        """What `condition` gave, from its costly parts."""
        predictors = self.affine_maps(data, values)[len(self.gaussian) :]
        scaled = list(map(Pseudo.scaled, pseudo, self.gains(data, values)))
        return Conditional(mean, precision, predictors, scaled)

    def gains(self, data: Data, values: Values) -> list[Array | None]:
        return [x.gain(data, values) for x in self.likelihoods]

    def gaussian_density(self, data: Data, values: Values, x: Array) -> Array | float:
        known, results, change = self.restate(data, values, self.packing.unpack(x))
        return self.model.log_density(self.gaussian, data, known, results) + change

    def integrand(self, data: Data, values: Values, q: Conditional, x: Array) -> Array:
        """log p(x | θ) t(x), which is log q(x | θ) but for a constant."""
        pairs = zip(q.pseudo, q.predictors, strict=True)
        pseudo = sum(t.log_density(predictor(x)).sum() for t, predictor in pairs)
        return jnp.asarray(self.gaussian_density(data, values, x) + pseudo)

    def surrogate(self, data: Data, values: Values, q: Conditional) -> Array:
        """log ∫ p(x | θ) t(x) dx: the bound if t were the likelihood."""
        mode = lax.stop_gradient(q.mean)  # The integrand has no slope there.
        return self.integrand(data, values, q, mode) - q.log_peak()

    def search_bound(
        self, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]
    ) -> Array:
        """The bound, with t standing in for every likelihood that has no parameters.

        Where t was fitted, it has the slope of the true bound, at no quadrature.
        """
        q = self.condition(inputs, values, pseudo)
        total = self.surrogate(inputs.data, values, q)
        for index, likelihood in enumerate(self.likelihoods):
            if likelihood.parametric:
                f = q.marginals(index)
                total += likelihood.expectation(likelihood.bind(inputs.data, values), f)
                total -= expected_log_density(q.pseudo[index], f)
        return total

    def refit(
        self, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]
    ) -> "Refit":
        q = self.condition(inputs, values, pseudo)
        marginals = [q.marginals(index) for index in range(len(pseudo))]
        targets, excess = [], []
        for likelihood, t, f in zip(self.likelihoods, q.pseudo, marginals, strict=True):
            value, target = likelihood.message(likelihood.bind(inputs.data, values), f)
            targets.append(target)
            excess.append(value - expected_log_density(t, f))
        bound = sum(excess, self.surrogate(inputs.data, values, q))
        shift, spread = distances(q, marginals, targets)
        length = jnp.where(jnp.isfinite(bound), shift + spread, jnp.nan)
        doubt = jnp.minimum(shift / q.mean.size, 1)
        each = zip(self.likelihoods, targets, marginals, strict=True)
        targets = [likelihood.steadied(t, f, doubt) for likelihood, t, f in each]
        gains = self.gains(inputs.data, values)
        targets = [t.scaled(gain, -1) for t, gain in zip(targets, gains, strict=True)]
        return Refit(q, marginals, bound, excess, targets, length)


class Refit(NamedTuple):
    """q(x | θ) against the true likelihoods."""

    conditional: Conditional
    marginals: Sequence[Marginals]
    bound: Array  # E[log p(y, x | θ) − log q(x | θ)].
    excess: Sequence[Array]  # E[log likelihood − log t], by likelihood.
    targets: Sequence[Pseudo]
    distance: Array  # To the targets.


def distances(
    q: Conditional,
    marginals: Sequence[Marginals],
    targets: Sequence[Pseudo],
) -> tuple[Array, Array]:
    """Half a step's squared Fisher norm: in the mean, and bounded in the covariance."""
    spread, pulls = jnp.zeros(()), []
    for t, target, f, a in zip(q.pseudo, targets, marginals, q.predictors, strict=True):
        change = Pseudo(target.shift - t.shift, target.precision - t.precision)
        pulls.append(a.pull(change.slope(f.mean)))
        size = f.norm(t.precision) + f.norm(target.precision)
        spread += (
            jnp.sum(f.norm(change.precision) ** 2 / jnp.where(size > 0, size, 1.0)) / 2
        )
    pull = sum_of(pulls) if pulls else None
    return spread if pull is None else pull @ q.precision.solve(pull) / 2, spread


def is_on_host(inputs: Inputs) -> bool:
    """Whether there is a field, and the host factorises it."""
    return FIELD in inputs.layout and inputs.layout[FIELD].on_host


def extent(factor: Factor) -> tuple[int, ...]:
    """The shape of a Gaussian factor's residuals."""
    rows = factor.log_prob.shape + (1,) * len(factor.event_shape)
    return np.broadcast_shapes(rows, factor.terms["residual"].shape)


def expected_log_density(t: Pseudo, f: Marginals) -> Array:
    return jnp.sum(t.log_density(f.mean)) - jnp.sum(t.precision * f.variance) / 2
