"""Continuous latents with every dependence kept: q(θ, x) = q(θ) q(x | θ)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Block, Draw, Estimate, Inputs, Q
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.gaussian import SPREADS, Gaussian, GaussianBlock
from cvi.blocks.hierarchy import (
    find_effects,
    moments,
    prior_moments,
)
from cvi.blocks.priors import Frame, Stray, prior_frame
from cvi.graph.analyse.cost import Cost, cost
from cvi.graph.model import Data, Factor, Model, Values
from cvi.graph.packing import Packing
from cvi.messages.quadrature import Pseudo

OUTER = "outer"
FAINT = 1e-3  # The precision of pseudo-observations that leave q near the prior.


class Placed(NamedTuple):
    """θ as the model's latents."""

    free: Values
    values: Values  # Constrained, and with the model's params.
    straightening: Any  # The log Jacobian from θ to `free`.
    log_jacobian: Any  # From θ to `values`.


@dataclass(frozen=True, eq=False)
class Joint:
    """The outer latents θ and the field x; either may be empty."""

    model: Model
    outer: Packing
    factors: tuple[Factor, ...]  # Those that the field does not touch.
    field: Field | None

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
    def work(self) -> float:
        """Of L(θ) with its quadrature."""
        return self.cost.work + 60 * self.evaluations

    @cached_property
    def effects(self) -> tuple[str, ...]:
        return find_effects(self.model, self.outer.names)

    def frame(self, data: Data, stray: Stray = np.zeros_like) -> Frame:
        """The priors of θ. An effect is centred already, so θ is its own frame."""
        frame = prior_frame(self.model, self.outer, data, stray)
        for part in map(self.outer.unpack, frame):
            for name in self.effects:
                part[name][...] = 0
        return frame

    def centring(self, data: Data) -> dict[str, Pseudo]:
        """To begin with, each effect has one unit observation at its prior's centre."""
        if not self.effects:
            return {}
        loc = self.outer.unpack(prior_frame(self.model, self.outer, data).loc)
        return {
            name: Pseudo(loc[name], np.ones_like(loc[name])) for name in self.effects
        }

    def place(self, inputs: Inputs, q: Q, theta: Array) -> Placed:
        free, values = self.outer.unpack(theta), dict(q.get(PARAMS, {}))
        straightening, log_jacobian = 0.0, 0.0
        for name, x in free.items():
            if name in self.effects:
                prior = prior_moments(self.model, name, inputs.data, values)
                mean, variance = moments(*prior, inputs.layout[OUTER][name])
                free[name] = mean + jnp.sqrt(variance) * x
                straightening += jnp.log(variance).sum() / 2
            values[name], change = self.model.transform(name, free, inputs.data, values)
            log_jacobian += change
        return Placed(free, values, straightening, log_jacobian + straightening)

    def outer_density(self, inputs: Inputs, q: Q, theta: Array) -> tuple[Placed, Any]:
        """Place θ, and sum the log densities of the factors on it alone."""
        placed = self.place(inputs, q, theta)
        density = self.model.log_density(self.factors, inputs.data, placed.values)
        return placed, density + placed.log_jacobian

    def search_density(self, inputs: Inputs, q: Q, theta: Array) -> Array:
        """L(θ), the density that q(θ) is fitted to."""
        placed, density = self.outer_density(inputs, q, theta)
        if self.field:
            density += self.field.search_bound(inputs, placed.values, q[FIELD])
        return density


@dataclass(frozen=True, eq=False)
class OuterBlock(GaussianBlock):
    """q(θ)."""

    joint: Joint

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Gaussian:
        """Start about the priors' centres or, now and then, out in their flanks.

        A hierarchy's effects start near their parents, wherever those have strayed.
        """
        gaussian, joint = super().start(inputs, rng, attempt), self.joint
        spread, sign = SPREADS[attempt % len(SPREADS)], {3: 1, 5: -1}.get(attempt)

        def stray(scale: np.ndarray) -> np.ndarray:
            if attempt < 3 or attempt % 2 == 0:
                return np.minimum(scale, 1) * spread * rng.uniform(-1, 1, scale.shape)
            signs = sign or rng.choice([-1, 1], scale.shape)
            return scale * signs * rng.uniform(0.4, 1.2, scale.shape)

        frame = joint.frame(inputs.data, stray)
        jitter = np.where(frame.nested, SPREADS[0] / spread, frame.scale == 0)
        return gaussian._replace(mean=frame.loc + jitter * gaussian.mean)

    def log_density(self, inputs: Inputs, q: Q, z: Array) -> Array:
        return self.joint.search_density(inputs, q, z)

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        gaussian, noise = q[self.name], jax.random.normal(key, (self.size,))
        log_q = (self.size - noise @ noise) / 2 - gaussian.entropy()
        placed = self.joint.place(inputs, q, gaussian.mean + gaussian.root @ noise)
        return Draw(placed.free, {}, log_q - placed.straightening)


@dataclass(frozen=True, eq=False)
class FieldBlock(Block):
    """The pseudo-observations, fitted at the centre of q(θ)."""

    joint: Joint
    field: Field
    name = FIELD

    @property
    def roughness(self) -> float:
        return 0.1 * self.field.packing.size

    @property
    def guarded(self) -> bool:
        return bool(self.field.likelihoods)

    @property
    def tolerance(self) -> float:
        # The centre never quite stands still.
        return 1e-2 if self.joint.outer.size else 1e-5

    @property
    def tells_starts_apart(self) -> bool:
        return not self.joint.outer.size

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> list:
        """Unit precisions, which make a flat prior proper.

        Where a likelihood may have several modes, every other start is the prior.
        """
        spread = 2.0 if attempt and not self.joint.outer.size else 0.0
        fragile = not all(x.predictor.log_concave for x in self.field.likelihoods)
        weight = FAINT if fragile and attempt % 2 else 1.0
        return [
            Pseudo(
                np.full(x.rows, weight * spread * rng.normal()), np.full(x.rows, weight)
            )
            for x in self.field.likelihoods
        ]

    def estimate(self, inputs: Inputs, q: Q, noise: None) -> Estimate:
        if self.joint.outer.size and not self.field.likelihoods:
            return Estimate(jnp.zeros(()), jnp.zeros(()), [], jnp.zeros(()))
        centre = q[OUTER].mean if self.joint.outer.size else jnp.zeros(0)
        placed, density = self.joint.outer_density(inputs, q, centre)
        refit = self.field.refit(inputs, placed.values, q[FIELD])
        direction = jax.tree.map(jnp.subtract, list(refit.targets), list(q[FIELD]))
        share = refit.bound + density
        if self.joint.outer.size:
            pairs = zip(refit.excess, self.field.likelihoods, strict=True)
            share = sum((e for e, x in pairs if not x.parametric), jnp.zeros(()))
        return Estimate(refit.bound, share, direction, refit.distance)

    def share(self, inputs: Inputs, q: Q, noise: None) -> Array:
        return self.estimate(inputs, q, noise).share

    def move(self, eta: list, direction: list, rate: Array) -> list:
        return jax.tree.map(lambda x, change: x + rate * change, eta, direction)

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        values, _ = self.field.model.constrain(
            earlier.free, inputs.data, q.get(PARAMS, {})
        )
        conditional = self.field.condition(inputs, values, q[FIELD])
        offset = conditional.precision.correlate(
            jax.random.normal(key, (conditional.precision.noise_size,))
        )
        x = conditional.mean + offset
        # q(x | θ) is the surrogate's integrand over its integral.
        log_q = self.field.gaussian_density(inputs.data, values, x)
        for t, predictor in zip(q[FIELD], conditional.predictors, strict=True):
            log_q += t.log_density(predictor(x)).sum()
        log_q -= self.field.surrogate(inputs.data, values, q[FIELD], conditional)
        return Draw(self.field.packing.unpack(x), {}, log_q)

    def separation(self, eta: list, other: list) -> float:
        squares = (
            (a.shift - b.shift) ** 2 / (abs(a.precision) + abs(b.precision) + 1e-12)
            for a, b in zip(eta, other, strict=True)
        )
        return float(np.sqrt(sum(map(np.sum, squares))))
