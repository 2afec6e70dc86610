"""The blocks of θ: a dense Gaussian, and families for the sites that have one.

All take their messages from L(θ), in which the field is integrated out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import Draw, Inputs, Q
from cvi.blocks.conditional import is_on_host
from cvi.blocks.family import FamilyBlock, Integrand, Parameters
from cvi.blocks.gaussian import (
    FIRST_SCALE,
    SPREADS,
    Frames,
    Gaussian,
    GaussianBlock,
    scattered,
)
from cvi.blocks.joint import OUTER, Joint
from cvi.devices.threads import HALVED
from cvi.graph.model import Data, Values
from cvi.messages.expected import Expected

DENSE = ""  # The name of the dense part among the draws of latents, which none has.


def starting_point(
    joint: Joint, data: Data, rng: np.random.Generator, attempt: int
) -> np.ndarray:
    """Start about the priors' centres or, now and then, out in their flanks.

    A hierarchy's effects start near their parents, wherever those have strayed.
    """
    offsets = scattered(joint.dense.size, rng, attempt)
    spread, sign = SPREADS[attempt % len(SPREADS)], {3: 1, 5: -1}.get(attempt)

    def stray(scale: np.ndarray) -> np.ndarray:
        if attempt < 3 or attempt % 2 == 0:
            return np.minimum(scale, 1) * spread * rng.uniform(-1, 1, scale.shape)
        signs = sign or rng.choice([-1, 1], scale.shape)
        return scale * signs * rng.uniform(0.4, 1.2, scale.shape)

    frame = joint.frame(joint.dense, data, stray)
    jitter = np.where(frame.nested, SPREADS[0] / spread, frame.scale == 0)
    return frame.loc + jitter * offsets


@dataclass(frozen=True, eq=False)
class OuterBlock(GaussianBlock):
    """The dense Gaussian of θ, in which a hierarchy is standardised."""

    joint: Joint
    patience = 16  # A heavy tail makes messages noisy, and is the correction's to find.

    @property
    def sites(self) -> tuple[str, ...]:
        return self.joint.dense.names

    @property
    def hosted(self) -> bool:
        return not self.joint.members

    @property
    def given(self) -> tuple[str, ...]:
        """An effect is standardised by its parents, whichever block holds them."""
        return tuple(block.name for block in self.joint.members)

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Gaussian:
        mean = starting_point(self.joint, inputs.data, rng, attempt)
        return Gaussian.around(mean, FIRST_SCALE)

    def pieces(self, inputs: Inputs, noise: Frames) -> list[Frames]:
        dear = len(noise.points) * self.joint.cost.work > HALVED
        count = 1 + (dear and not is_on_host(inputs))  # There Python's lock is held.
        return [noise._replace(points=x) for x in np.split(noise.points, count)]

    def others(self, q: Q, key: Array, pairs: int) -> Values:
        return self.joint.member_draws(q, key, pairs)

    def log_density(self, inputs: Inputs, q: Q, z: Array, others: Values) -> Array:
        return self.joint.search_density(inputs, q, self.joint.point(z, others))

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        gaussian, noise = q[self.name], jax.random.normal(key, (self.size,))
        log_q = (self.size - noise @ noise) / 2 - gaussian.entropy()
        own = Draw(self.joint.dense.unpack(gaussian.mean + gaussian.root @ noise))
        placed = self.joint.locate(inputs, q, earlier.join(own))
        free = {name: placed.free[name] for name in self.sites}
        return Draw(free, {}, log_q - placed.straightening)


@dataclass(frozen=True, eq=False)
class OuterMember(FamilyBlock):
    """A family block within θ. Its one sampled term stands for all of L(θ)."""

    joint: Joint
    creeps = False

    def integrand(
        self, terms: Sequence[Expected], inputs: Inputs, q: Q, parameters: Parameters
    ) -> Integrand:
        joint = self.joint

        def draw(key: Array, pairs: int) -> Values:
            etas = {b.name: parameters[b.latent][0] for b in joint.members}
            own, key = jax.random.split(key)
            dense = jnp.zeros((2 * pairs, 0))
            if joint.dense.size:
                half = (
                    jax.random.normal(own, (pairs, joint.dense.size)) @ q[OUTER].root.T
                )
                dense = q[OUTER].mean + jnp.concatenate([half, -half])
            return {**joint.member_draws(etas, key, pairs), DENSE: dense}

        def at(drawn: Values) -> Array:
            return joint.search_density(inputs, q, joint.point(drawn[DENSE], drawn))[
                None
            ]

        return Integrand(draw, at, joint.cost)
