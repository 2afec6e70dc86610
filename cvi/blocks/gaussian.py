"""A dense Gaussian block that takes Monte Carlo messages from any log density.

With z = μ + L ε, the residual r = Lᵀ ∇log p(z) + ε vanishes when q is the posterior.
Its moments g = E[r] and R = sym E[r εᵀ] are the natural gradient in whitened
coordinates: the precision moves to I − ρ R, and the mean by ρ (I − ρ R)⁻¹ g.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from cvi.blocks.block import Block, Estimate, Inputs, Messages, Q
from cvi.devices.batching import batched
from cvi.devices.either import eigh, normal, solve_lower, xp
from cvi.graph.model import Values

MAX_GROWTH = 4.0  # Of any variance, in one step; with more, hierarchies can run away.
FIRST_SCALE = 0.1  # Small, so that the first draws stay where the density is finite.
SPREADS = (0.2, 2.0, 2.0, 2.0, 4.0, 2.0, 6.0, 2.0)  # Of the means of successive starts.
WALL = 10.0  # The nats by which a draw without a density trails the worst other draw.


def scattered(size: int, rng: np.random.Generator, attempt: int) -> np.ndarray:
    return rng.uniform(-1, 1, size) * SPREADS[attempt % len(SPREADS)]


class Gaussian(NamedTuple):
    mean: Any
    root: Any  # L, any square root of the covariance.
    log_det: Any  # Of L.

    @classmethod
    def around(cls, mean: np.ndarray, scale: float) -> "Gaussian":
        size = len(mean)
        return cls(mean, scale * np.eye(size), np.array(size * np.log(scale)))

    @property
    def sd(self) -> Any:
        return xp.linalg.norm(self.root, axis=1)

    def entropy(self) -> Array:
        return self.log_det + self.mean.size * np.log(2 * np.pi * np.e).item() / 2

    def separation(self, other: "Gaussian") -> Array:
        """In the narrower one's sds, so that a spike differs from a slab around it."""
        a, b = self.sd, other.sd
        return xp.max(xp.hypot(self.mean - other.mean, (a - b) / 2) / xp.minimum(a, b))


class Frames(NamedTuple):
    """The noise of one estimate."""

    points: Any  # Standard normal, by row.
    key: Array  # For the other blocks that the density reads.


class Whitened(NamedTuple):
    """A natural parameter less q's own, in coordinates that whiten q.

    The update is the same from any origin, and this one keeps a small step's digits.
    """

    shift: Array
    precision: Array  # Diagonal, in the eigenbasis of R.

    def moments(self) -> tuple[Array, Array]:
        """The mean and the precision, once the growth of each variance is capped."""
        precision = xp.maximum(1 + self.precision, 1 / MAX_GROWTH)
        return self.shift / precision, precision


@dataclass(frozen=True, eq=False)
class GaussianBlock(Block):
    name: str
    size: int
    frames: int  # Each is 2 · size draws.
    batch: int  # The draws that fit in memory at once.
    stochastic = hosted = True

    @abstractmethod
    def log_density(self, inputs: Inputs, q: Q, z: Array, others: Values) -> Array:
        """The log density that the block is fitted to, at one draw of `others`."""

    def others(self, q: Q, key: Array, pairs: int) -> Values:
        """Draw the latents of other blocks that the density reads, 2 · pairs times."""
        return {}

    @property
    def tolerance(self) -> float:
        return 0.01 + 0.002 * self.size

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Gaussian:
        return Gaussian.around(scattered(self.size, rng, attempt), FIRST_SCALE)

    def noise(self, key: Any, averaging: Any) -> Frames:
        """Antithetic draws along random orthogonal axes.

        At the fixed radius √d they hit a Gaussian target in one step but are biased on
        others, so averaging takes χ radii, which make each draw standard normal.
        """
        size = self.size
        square = normal(key, (self.frames, size, size))
        axes = xp.linalg.qr(square)[0].mT if size > 1 else xp.ones_like(square)
        radii = xp.where(averaging, xp.linalg.norm(square, axis=1), size**0.5)
        half = (radii[..., None] * axes).reshape(-1, size)
        return Frames(xp.concatenate([half, -half]), key)

    def at_draws(self, function: Callable, q: Q, frames: Frames) -> Any:
        gaussian, (noise, key) = q[self.name], frames
        draws = gaussian.mean + noise @ gaussian.root.T
        others = self.others(q, key, len(noise) // 2)
        return batched(lambda x: function(*x), (draws, others), self.batch)

    def estimate(self, inputs: Inputs, q: Q, noise: Frames) -> Estimate:
        return self.digest(q, noise, self.measure(inputs, q, noise))

    def measure(self, inputs: Inputs, q: Q, noise: Frames) -> tuple[Array, Array]:
        """The log density and its gradient at each draw."""
        density = jax.value_and_grad(partial(self.log_density, inputs, q))
        return self.at_draws(density, q, noise)

    def digest(self, q: Q, noise: Frames, measured: tuple[Array, Array]) -> Estimate:
        gaussian, points = q[self.name], noise.points
        values, gradients = map(xp.asarray, measured)
        residuals = gradients @ gaussian.root + points
        finite = xp.isfinite(values)
        # A draw without a density pushes q back towards its centre.
        residuals = xp.where(finite[:, None], residuals, -points)
        worst = xp.min(xp.where(finite, values, xp.inf))
        elbo = self.elbo(gaussian, points, xp.where(finite, values, worst - WALL))
        curvature, basis = eigh(residuals.T @ points / len(points))
        gradient = residuals.mean(axis=0) @ basis
        distance = gradient @ gradient / 2 + curvature @ curvature / 4
        distance = xp.where(finite.any(), distance, xp.nan)
        messages = Messages(Whitened(gradient, -curvature), basis)
        return Estimate(elbo, elbo, messages, distance)

    def share(self, inputs: Inputs, q: Q, noise: Frames) -> Array:
        values = self.at_draws(partial(self.log_density, inputs, q), q, noise)
        return self.elbo(q[self.name], noise.points, values)

    def elbo(self, gaussian: Gaussian, noise: Array, values: Array) -> Array:
        """The mean of log p − log q, which has no variance at an exact fit."""
        excess = (xp.sum(noise**2) / len(noise) - self.size) / 2
        return values.mean() + gaussian.entropy() + excess

    def is_held_back(self, messages: Messages) -> Any:
        """If every variance has to grow by more than it may."""
        return xp.all(1 + messages.total.precision < 1 / MAX_GROWTH)

    def natural(self, held: Gaussian) -> Whitened:
        return Whitened(xp.zeros_like(held.mean), xp.zeros_like(held.mean))

    def hold(self, held: Gaussian, frame: Array, eta: Whitened) -> Gaussian:
        (mean, precision), axes = eta.moments(), held.root @ frame
        return Gaussian(
            held.mean + axes @ mean,
            (axes / xp.sqrt(precision)) @ frame.T,
            held.log_det - xp.log(precision).sum() / 2,
        )

    def step_kl(self, held: Gaussian, frame: Array, eta: Whitened) -> Array:
        mean, precision = eta.moments()
        return xp.sum(mean**2 + 1 / precision - 1 + xp.log(precision)) / 2

    def kl(self, held: Gaussian, other: Gaussian) -> Array:
        both = xp.column_stack([held.root, held.mean - other.mean])
        upper = xp.linalg.qr(other.root.T, mode="r")
        spread = xp.sum(solve_lower(upper.T, both) ** 2)
        return (spread - self.size) / 2 + other.log_det - held.log_det

    def separation(self, held: Gaussian, other: Gaussian) -> float:
        return float(held.separation(other))
