"""What the engine needs from a block of q."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from cvi.devices.either import xp
from cvi.graph.model import Data, Values

# Pytrees of arrays, whose structure each kind of block chooses.
Held = Any  # A block's distribution, in the form that q stores.
Eta = Any  # The same as a natural parameter, which is what the update blends.
Noise = Any  # The random numbers of one estimate.

Q = Mapping[str, Held]  # By block name.
PARAMS = "params"  # The entry of q that holds the model's `param` sites.


class Inputs(NamedTuple):
    """The arrays that a compiled program takes besides q."""

    data: Data
    layout: Mapping[str, Any]  # What blocks derived from the data, by block name.


class Messages(NamedTuple):
    """What the factors send to a block."""

    total: Eta  # Their sum, which a full step makes the block's natural parameter.
    frame: Any = ()  # The coordinates of that sum, if the block has no fixed ones.
    reach: Array | float = 1.0  # The longest step that each member can take.


class Estimate(NamedTuple):
    """The ELBO and its natural gradient, as one block sees them."""

    objective: Array  # The terms of the ELBO that involve the block.
    share: Array  # See `Block.share`.
    messages: Messages
    distance: Array  # Half the squared Fisher norm of a full step.


class Draw(NamedTuple):
    """One draw from some blocks of q."""

    free: Values = MappingProxyType({})  # Latents in unconstrained space.
    values: Values = MappingProxyType({})  # Latents as they are.
    log_q: Array | float = 0.0

    def join(self, other: "Draw") -> "Draw":
        free, values = {**self.free, **other.free}, {**self.values, **other.values}
        return Draw(free, values, self.log_q + other.log_q)


class Block(ABC):
    """One exponential family in q, with the means to find its messages."""

    name: str
    sites: tuple[str, ...] = ()  # The model's latents that it holds.
    given: tuple[str, ...] = ()  # The blocks that it is conditional on.
    guarded: bool = True  # False if a full step can never lower the ELBO.
    stochastic: bool = False  # Whether messages carry Monte Carlo noise.
    tolerance: float = 1e-4  # The error in KL at which the block has converged.
    patience: float = np.inf  # The steps of averaging, past which that error may grow.
    roughness: float = 0.0  # The distance that kinks may leave at an optimum.
    tells_starts_apart: bool = True  # Whether `separation` is worth its arguments.
    hosted: bool = False  # Whether all but `measure` can run on the host.
    idle: bool = False  # Whether `estimate` can too, since it has nothing to compute.

    @property
    def negligible(self) -> float:
        """The distance of a step that needs no test."""
        return self.tolerance

    @abstractmethod
    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Held:
        """Choose where to start, on the host, as floating-point arrays."""

    def repeats(self, inputs: Inputs) -> int:
        """The most steps that it takes in one sweep, while far from its optimum."""
        return 1

    def noise(self, key: Any, averaging: Any) -> Noise:
        """Draw the random numbers that every trial within one step shares."""
        return None

    @abstractmethod
    def estimate(self, inputs: Inputs, q: Q, noise: Noise) -> Estimate:
        """Sum the messages to this block."""

    def pieces(self, inputs: Inputs, noise: Noise) -> list[Noise]:
        """Parts of it that threads may measure apart, with results that run by row."""
        return [noise]

    def measure(self, inputs: Inputs, q: Q, noise: Noise) -> Any:
        """The part of `estimate` that reads the model."""
        return self.estimate(inputs, q, noise)

    def digest(self, q: Q, noise: Noise, measured: Any) -> Estimate:
        """The rest of it."""
        return jax.tree.map(xp.asarray, measured)

    def share(self, inputs: Inputs, q: Q, noise: Noise) -> Array:
        """This block's entropy, plus each factor that no later block touches.

        The shares, each taken after its block's update, sum to the ELBO.
        """
        return self.estimate(inputs, q, noise).share

    def is_held_back(self, messages: Messages) -> Any:
        """Whether the block's own bounds let even a full step go only part way."""
        return False

    def natural(self, held: Held) -> Eta:
        """η, in the coordinates of the messages."""
        return held

    def hold(self, held: Held, frame: Any, eta: Eta) -> Held:
        """The inverse of `natural`, for an η in the coordinates that `held` set."""
        return eta

    def kl(self, held: Held, other: Held) -> Array:
        """Return KL(held ‖ other); not finite if `held` is outside the domain.

        A deterministic block may keep this default, and go without a trust region.
        """
        return xp.zeros(())

    def step_kl(self, held: Held, frame: Any, eta: Eta) -> Array:
        """Return the KL of a step to η, by a cheaper way if the block has one."""
        return self.kl(self.hold(held, frame, eta), held)

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        """Draw this block's latents; `earlier` has those of the blocks `given`."""
        return Draw()

    def separation(self, held: Held, other: Held) -> float:
        """Say, on the host, how many sds apart two fits put the same latents."""
        return 0.0
