"""The block of the field, which holds its pseudo-observations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Block, Draw, Estimate, Inputs, Messages, Q
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.joint import OUTER, Joint
from cvi.devices.either import select, xp
from cvi.graph.model import Values
from cvi.linalg import PrecisionFactor
from cvi.messages.quadrature import Marginals, Pseudo

# A step of the field takes one factorisation, and one of θ takes several. A count that
# is off by a factor e¹⁰ needs this many.
REPEATS = 10
FAINT = 1e-3  # The precision of pseudo-observations that leave q near the prior.
RETREAT = 0.25  # What is kept of them where they make q improper.
BOUNDLESS = 1e30  # The distance from there to the optimum.


class Measured(NamedTuple):
    """An estimate, with the q(x | θ) that it was made at."""

    estimate: Estimate
    mean: Array
    precision: PrecisionFactor
    marginals: Sequence[Marginals]


@dataclass(frozen=True, eq=False)
class FieldBlock(Block):
    """The pseudo-observations, fitted at the centre of q(θ)."""

    joint: Joint
    field: Field
    name = FIELD
    hosted = True

    @property
    def sites(self) -> tuple[str, ...]:
        return self.field.packing.names

    @property
    def given(self) -> tuple[str, ...]:
        return (OUTER, *(block.name for block in self.joint.members))

    @property
    def roughness(self) -> float:
        return 0.1 * self.field.packing.size

    @property
    def guarded(self) -> bool:
        return bool(self.field.likelihoods)

    @property
    def idle(self) -> bool:
        return bool(self.joint.outer.size and not self.field.likelihoods)

    @property
    def tolerance(self) -> float:
        # The centre never quite stands still. Bundles are always corrected by draws.
        if not self.field.plain:
            return 1e-2 + 2e-3 * self.field.packing.size
        return 1e-2 if self.joint.outer.size else 1e-5

    @property
    def negligible(self) -> float:
        """An untested step of bundles would leave the share far out of date."""
        return self.tolerance if self.field.plain else 0.0

    @property
    def tells_starts_apart(self) -> bool:
        return not self.joint.outer.size

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> list:
        """Unit precisions, which make a flat prior proper.

        Where a likelihood may have several modes, every other start is the prior.
        """
        fragile = not all(x.predictor.log_concave for x in self.field.likelihoods)
        # Zero is a saddle of a product or a square, which no step would leave.
        spread = (
            float(fragile or not self.field.plain) if self.joint.outer.size else 2.0
        )
        spread *= attempt > 0
        weight = FAINT if fragile and attempt % 2 else 1.0
        return [
            x.isotropic(
                np.full(
                    x.predictor.shape, spread * rng.normal(size=x.predictor.shape[1:])
                ),
                weight,
            )
            for x in self.field.likelihoods
        ]

    def repeats(self, inputs: Inputs) -> int:
        costly = self.joint.outer.size and inputs.layout[FIELD].on_host
        return REPEATS if costly and self.field.plain else 1

    def estimate(self, inputs: Inputs, q: Q, noise: None) -> Estimate:
        if self.idle:
            return Estimate(xp.zeros(()), xp.zeros(()), Messages([]), xp.zeros(()))
        return self.measure(inputs, q, noise).estimate

    def measure(self, inputs: Inputs, q: Q, noise: None) -> Measured:
        placed = self.joint.locate(inputs, q, self.joint.centre(q))
        return self.at(inputs, placed.values, q[FIELD])

    def digest(self, q: Q, noise: None, measured: Measured) -> Estimate:
        return super().digest(q, noise, measured.estimate)

    def at(self, inputs: Inputs, values: Values, pseudo: Sequence[Pseudo]) -> Measured:
        """Measure the field at these values of θ."""
        refit = self.field.refit(inputs, values, pseudo)
        if self.joint.outer.size:
            pairs = zip(refit.excess, self.field.likelihoods, strict=True)
            share = sum((e for e, x in pairs if not x.parametric), jnp.zeros(()))
        else:
            share = refit.bound
        found = Estimate(refit.bound, share, Messages(refit.targets), refit.distance)
        if self.joint.outer.size and not self.field.plain:
            # A step of θ can leave q improper. Weaker pseudo-observations mend that.
            weaker = Messages([t.scaled(RETREAT) for t in pseudo])
            retreat = Estimate(jnp.array(-jnp.inf), share, weaker, jnp.array(BOUNDLESS))
            found = select(jnp.isnan(refit.conditional.log_peak()), retreat, found)
        return Measured(found, *refit.conditional[:2], refit.marginals)

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        known = {**q.get(PARAMS, {}), **earlier.values}
        values, _ = self.field.model.constrain(earlier.free, inputs.data, known)
        conditional = self.field.condition(inputs, values, q[FIELD])
        noise = jax.random.normal(key, (conditional.precision.noise_size,))
        x = conditional.mean + conditional.precision.correlate(noise)
        log_q = conditional.log_peak() - noise @ noise / 2
        if inputs.layout[FIELD].lossless:
            log_q = self.field.integrand(inputs.data, values, conditional, x)
            log_q -= self.field.surrogate(inputs.data, values, conditional)
        free, change = self.field.free(inputs.data, values, x)
        return Draw(free, {}, log_q - change)

    def separation(self, held: list, other: list) -> float:
        squares = (
            (a.shift - b.shift) ** 2 / (abs(a.diagonal) + abs(b.diagonal) + 1e-12)
            for a, b in zip(held, other, strict=True)
        )
        return float(np.sqrt(sum(map(np.sum, squares))))
