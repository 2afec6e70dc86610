"""Continuous latents with every dependence kept: q(θ, x) = q(θ) q(x | θ)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.angles import turned
from cvi.blocks.block import PARAMS, Draw, Inputs, Q
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.family import FamilyBlock, draw_pairs
from cvi.blocks.hierarchy import (
    find_effects,
    moments,
    prior_moments,
)
from cvi.blocks.labels import probabilities, states_at
from cvi.blocks.priors import Frame, Stray, prior_frame
from cvi.graph.analyse.cost import Cost, cost
from cvi.graph.model import Data, Factor, Model, Values
from cvi.graph.packing import Packing
from cvi.messages.quadrature import Pseudo

OUTER = "outer"
CENTRE_PAIRS = 8  # Fixed draws, whose mean is near enough to a family's centre.


class Placed(NamedTuple):
    """θ as the model's latents."""

    free: Values
    values: Values  # Constrained, and with the model's params.
    straightening: Array | float  # The log Jacobian from θ to `free`.
    log_jacobian: Array | float  # From θ to `values`.


@dataclass(frozen=True, eq=False)
class Joint:
    """The outer latents θ and the field x; either may be empty.

    θ is a vector in unconstrained space. Family blocks may hold some of its sites.
    """

    model: Model
    outer: Packing
    factors: tuple[Factor, ...]  # Those that the field does not touch.
    field: Field | None
    members: tuple[FamilyBlock, ...] = ()  # With their terms in closed form alone.

    @cached_property
    def dense(self) -> Packing:
        """The part of θ that one Gaussian holds."""
        held = {site for block in self.members for site in block.sites}
        return Packing.of(self.model, [x for x in self.outer.names if x not in held])

    @cached_property
    def labels(self) -> dict[str, FamilyBlock]:
        """The discrete members, by latent."""
        return {block.latent: block for block in self.members if block.form.discrete}

    @property
    def states(self) -> int:
        """Of those jointly."""
        forms = (block.form for block in self.labels.values())
        return math.prod(x.num_points ** math.prod(x.shape) for x in forms)

    @cached_property
    def drawn(self) -> tuple[Factor, ...]:
        """The factors on θ alone that have no closed form."""
        exact = {term.factor.name for block in self.members for term in block.terms}
        return tuple(factor for factor in self.factors if factor.name not in exact)

    @property
    def plain(self) -> bool:
        return not self.field or self.field.plain

    @property
    def sites(self) -> tuple[str, ...]:
        return self.outer.names + (self.field.packing.names if self.field else ())

    @cached_property
    def cost(self) -> Cost:
        """Of the model's density at one θ, with an allowance for solving the field."""
        factors = self.model.factors_of(self.sites)
        work, width = cost([factor.log_prob for factor in factors])
        if self.field:
            size = self.field.packing.size
            # Small fields are dense; large ones have a few numbers for each latent.
            width = max(4 * width, size * (size if size <= 500 else 20))
            work += 20 * width
        return Cost(work, width)

    @property
    def evaluations(self) -> int:
        """The rows times the nodes of one quadrature."""
        likelihoods = self.field.likelihoods if self.field else ()
        return sum(x.rows * len(x.rule[0]) for x in likelihoods)

    @property
    def quadrature(self) -> float:
        """The work of one."""
        return 60 * self.evaluations

    @property
    def work(self) -> float:
        """Of L(θ) with its quadrature."""
        return self.cost.work + self.quadrature

    @cached_property
    def effects(self) -> tuple[str, ...]:
        found = find_effects(self.model, self.outer.names)
        return tuple(name for name in found if name in self.dense.names)

    def frame(self, part: Packing, data: Data, stray: Stray = np.zeros_like) -> Frame:
        """The priors of a part of θ. An effect is standardised, so it needs none."""
        frame = prior_frame(self.model, part, data, stray)
        for by_site in map(part.unpack, frame):
            for name in self.effects:
                by_site[name][...] = 0
        return frame

    def centring(self, data: Data) -> dict[str, Pseudo]:
        """To begin with, each effect has one unit observation at its prior's centre."""
        if not self.effects:
            return {}
        loc = self.outer.unpack(prior_frame(self.model, self.outer, data).loc)
        return {
            name: Pseudo(loc[name], np.ones_like(loc[name])) for name in self.effects
        }

    def point(self, dense: Array, drawn: Values) -> Draw:
        """θ from a value of each of its blocks; `drawn` has the members', by latent."""
        point = Draw(self.dense.unpack(dense))
        for block in self.members:
            point = point.join(block.as_draw(drawn[block.latent]))
        return point

    def member_draws(self, q: Q, key: Array, pairs: int) -> dict[str, Array]:
        return {
            block.latent: draw_pairs(
                block.form, jax.random.fold_in(key, i), q[block.name], pairs
            )
            for i, block in enumerate(self.members)
        }

    def centre(self, q: Q) -> Draw:
        drawn = self.member_draws(q, jax.random.key(0), CENTRE_PAIRS)
        middle = {name: x.mean(axis=0) for name, x in drawn.items()}
        for name, block in self.labels.items():
            middle[name] = probabilities(block.form, q[block.name]).argmax(axis=-1)
        return self.point(q[OUTER].mean if self.dense.size else jnp.zeros(0), middle)

    def label_values(self, q: Q, theta: Array) -> tuple[dict[str, Array], Array]:
        """The labels at θ, and the log Jacobian of that."""
        odds = {n: probabilities(x.form, q[x.name]) for n, x in self.labels.items()}
        return states_at(odds, self.outer.unpack(theta))

    def place(self, inputs: Inputs, q: Q, theta: Array) -> Placed:
        states, log_jacobian = self.label_values(q, theta)
        free = {n: x for n, x in self.outer.unpack(theta).items() if n not in states}
        placed = self.locate(inputs, q, Draw(free, states))
        return placed._replace(log_jacobian=placed.log_jacobian + log_jacobian)

    def locate(self, inputs: Inputs, q: Q, point: Draw) -> Placed:
        free, values = dict(point.free), {**q.get(PARAMS, {}), **point.values}
        straightening, log_jacobian = 0.0, 0.0
        for name in filter(free.__contains__, self.outer.names):
            if name in self.effects:
                prior = prior_moments(self.model, name, inputs.data, values)
                mean, variance = moments(*prior, inputs.layout[OUTER][name])
                free[name] = mean + jnp.sqrt(variance) * free[name]
                straightening += jnp.log(variance).sum() / 2
            values[name], change = self.model.transform(name, free, inputs.data, values)
            values[name] = turned(inputs.layout, name, values[name])
            log_jacobian += change
        return Placed(free, values, straightening, log_jacobian + straightening)

    def density(
        self, factors: Sequence[Factor], data: Data, placed: Placed
    ) -> Array | float:
        """Sum some factors on θ alone, in the coordinates of θ."""
        return (
            self.model.log_density(factors, data, placed.values) + placed.log_jacobian
        )

    def search_density(self, inputs: Inputs, q: Q, point: Draw) -> Array:
        """L(θ), less any terms in closed form: what the blocks of θ are fitted to."""
        placed = self.locate(inputs, q, point)
        density = self.density(self.drawn, inputs.data, placed)
        if self.field:
            density += self.field.search_bound(inputs, placed.values, q[FIELD])
        return jnp.asarray(density)
