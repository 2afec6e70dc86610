"""The factors that no latent touches, which still count towards the ELBO."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from cvi.blocks.block import PARAMS, Block, Estimate, Inputs, Messages, Q
from cvi.graph.model import Factor, Model


@dataclass(frozen=True, eq=False)
class Constants(Block):
    """A block of no latents."""

    model: Model
    factors: tuple[Factor, ...]
    name = "constants"
    guarded = False
    hosted = True

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> tuple:
        return ()

    def estimate(self, inputs: Inputs, q: Q, noise: None) -> Estimate:
        density = self.model.log_density(self.factors, inputs.data, q.get(PARAMS, {}))
        share = jnp.asarray(density, float)
        return Estimate(share, share, Messages(()), jnp.zeros(()))
