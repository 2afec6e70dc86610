"""The factors that no latent touches, which still count towards the ELBO."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Block, Draw, Estimate, Inputs, Q
from cvi.graph.model import Factor, Model


@dataclass(frozen=True, eq=False)
class Constants(Block):
    """A block of no latents."""

    model: Model
    factors: tuple[Factor, ...]
    name = "constants"
    guarded = False

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> tuple:
        return ()

    def estimate(self, inputs: Inputs, q: Q, noise: None) -> Estimate:
        share = self.share(inputs, q, noise)
        return Estimate(share, share, (), jnp.zeros(()))

    def share(self, inputs: Inputs, q: Q, noise: None) -> Array:
        density = self.model.log_density(self.factors, inputs.data, q.get(PARAMS, {}))
        return jnp.asarray(density, float)

    def move(self, eta: tuple, direction: tuple, rate: Array) -> tuple:
        return eta

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        return Draw({}, {}, 0.0)
