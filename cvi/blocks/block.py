"""What the engine needs from a block of q."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.model import Data

Q = Mapping[str, Any]  # Each block's parameters, by block name.
PARAMS = "params"  # The entry of q that holds the model's `param` sites.


class Inputs(NamedTuple):
    """The arrays that a compiled program takes besides q."""

    data: Data
    layout: Mapping[str, Any]  # What blocks derived from the data, by block name.


class Estimate(NamedTuple):
    """The ELBO and its natural gradient, as one block sees them."""

    objective: Array  # The terms of the ELBO that involve the block.
    share: Array  # See `Block.share`.
    direction: Any  # η_target − η, in whatever form `Block.move` takes.
    distance: Array  # Half the squared Fisher norm of `direction`.


class Draw(NamedTuple):
    """One draw from some blocks of q."""

    free: Mapping[str, Array]  # Latents that are modelled in unconstrained space.
    values: Mapping[str, Array]  # Latents that are modelled as they are.
    log_q: Array | float


class Block(ABC):
    """One factor of q, with the means to find its messages."""

    name: str
    guarded: bool = True  # False if a full step can never lower the ELBO.
    stochastic: bool = False  # Whether messages carry Monte Carlo noise.
    tolerance: float = 1e-4  # The error in KL at which the block has converged.
    roughness: float = 0.0  # The distance that kinks may leave at an optimum.
    tells_starts_apart: bool = True  # Whether `separation` is worth its arguments.

    @abstractmethod
    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Any:
        """Choose the starting parameters on the host, as floating-point arrays."""

    def draw(self, key: Array, averaging: Array) -> Any:
        """Draw the random numbers that every trial within one step shares."""
        return None

    @abstractmethod
    def estimate(self, inputs: Inputs, q: Q, noise: Any) -> Estimate:
        """Sum the messages to this block."""

    @abstractmethod
    def share(self, inputs: Inputs, q: Q, noise: Any) -> Array:
        """This block's entropy, plus each factor that no later block touches.

        The shares, each taken after its block's update, sum to the ELBO.
        """

    @abstractmethod
    def move(self, eta: Any, direction: Any, rate: Array) -> Any:
        """Return (1 − ρ) η + ρ η_target."""

    def kl(self, eta: Any, other: Any) -> Array:
        """Return KL(eta ‖ other); not finite if `eta` is outside the domain.

        A deterministic block may keep this default, and go without a trust region.
        """
        return jnp.zeros(())

    @abstractmethod
    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        """Draw this block's latents; a conditional block reads `earlier` ones."""

    def step_kl(self, eta: Any, direction: Any, rate: Array) -> Array:
        """Return the KL of a step, by a cheaper way if the block has one."""
        return self.kl(self.move(eta, direction, rate), eta)

    def separation(self, eta: Any, other: Any) -> float:
        """Say, on the host, how many sds apart two fits put the same latents."""
        return 0.0
