"""A dense Gaussian block that takes Monte Carlo messages from any log density.

With z = μ + L ε, the residual r = Lᵀ ∇log p(z) + ε vanishes when q is the posterior.
Its moments g = E[r] and R = sym E[r εᵀ] are the natural gradient in whitened
coordinates: the precision moves to I − ρ R, and the mean by ρ (I − ρ R)⁻¹ g.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from cvi.blocks.block import Block, Estimate, Inputs, Q
from cvi.devices.batching import batched

MAX_GROWTH = 4.0  # Of any variance, in one step.
FIRST_SCALE = 0.1
SPREADS = (0.2, 2.0, 2.0, 2.0, 4.0, 2.0, 6.0, 2.0)  # Of the means of successive starts.
WALL = 10.0  # The nats by which a draw without a density trails the worst other draw.


class Gaussian(NamedTuple):
    mean: Any
    root: Any  # L, any square root of the covariance.
    log_det: Any  # Of L.

    def entropy(self) -> Array:
        return self.log_det + self.mean.size * np.log(2 * np.pi * np.e).item() / 2


class Direction(NamedTuple):
    """g and R, in the eigenbasis of R."""

    basis: Array
    gradient: Array
    curvature: Array

    def precision(self, rate: Array) -> Array:
        return jnp.maximum(1 - rate * self.curvature, 1 / MAX_GROWTH)


@dataclass(frozen=True, eq=False)
class GaussianBlock(Block):
    name: str
    size: int
    frames: int  # Each is 2 · size draws.
    batch: int  # The draws that fit in memory at once.
    stochastic = True

    @abstractmethod
    def log_density(self, inputs: Inputs, q: Q, z: Array) -> Array:
        """The log density that the block is fitted to."""

    @property
    def tolerance(self) -> float:
        return 0.01 + 0.002 * self.size

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Gaussian:
        mean = rng.uniform(-1, 1, self.size) * SPREADS[attempt % len(SPREADS)]
        log_det = np.array(self.size * np.log(FIRST_SCALE))
        return Gaussian(mean, FIRST_SCALE * np.eye(self.size), log_det)

    def draw(self, key: Array, averaging: Array) -> Array:
        """Antithetic draws along random orthogonal axes.

        At the fixed radius √d they hit a Gaussian target in one step but are biased on
        others, so averaging takes χ radii, which make each draw standard normal.
        """
        size = self.size
        normal = jax.random.normal(key, (self.frames, size, size))
        axes = jnp.linalg.qr(normal)[0].mT if size > 1 else jnp.ones_like(normal)
        radii = jnp.where(averaging, jnp.linalg.norm(normal, axis=1), size**0.5)
        half = (radii[..., None] * axes).reshape(-1, size)
        return jnp.concatenate([half, -half])

    def estimate(self, inputs: Inputs, q: Q, noise: Array) -> Estimate:
        gaussian = q[self.name]
        density = jax.value_and_grad(lambda z: self.log_density(inputs, q, z))
        draws = gaussian.mean + noise @ gaussian.root.T
        values, gradients = batched(density, draws, self.batch)
        residuals = gradients @ gaussian.root + noise
        finite = jnp.isfinite(values)
        # A draw without a density pushes q back towards its centre.
        residuals = jnp.where(finite[:, None], residuals, -noise)
        worst = jnp.min(jnp.where(finite, values, jnp.inf))
        elbo = self.elbo(gaussian, noise, jnp.where(finite, values, worst - WALL))
        curvature, basis = jnp.linalg.eigh(residuals.T @ noise / len(noise))
        gradient = residuals.mean(axis=0) @ basis
        distance = gradient @ gradient / 2 + curvature @ curvature / 4
        distance = jnp.where(finite.any(), distance, jnp.nan)
        return Estimate(elbo, elbo, Direction(basis, gradient, curvature), distance)

    def share(self, inputs: Inputs, q: Q, noise: Array) -> Array:
        gaussian = q[self.name]
        draws = gaussian.mean + noise @ gaussian.root.T
        values = batched(lambda z: self.log_density(inputs, q, z), draws, self.batch)
        return self.elbo(gaussian, noise, values)

    def elbo(self, gaussian: Gaussian, noise: Array, values: Array) -> Array:
        """The mean of log p − log q, which has no variance at an exact fit."""
        excess = (jnp.sum(noise**2) / len(noise) - self.size) / 2
        return values.mean() + gaussian.entropy() + excess

    def move(self, eta: Gaussian, direction: Direction, rate: Array) -> Gaussian:
        precision, axes = direction.precision(rate), eta.root @ direction.basis
        return Gaussian(
            eta.mean + axes @ (rate * direction.gradient / precision),
            (axes * lax.rsqrt(precision)) @ direction.basis.T,
            eta.log_det - jnp.log(precision).sum() / 2,
        )

    def step_kl(self, eta: Gaussian, direction: Direction, rate: Array) -> Array:
        precision = direction.precision(rate)
        shift = rate * direction.gradient / precision
        return jnp.sum(shift**2 + 1 / precision - 1 + jnp.log(precision)) / 2

    def kl(self, eta: Gaussian, other: Gaussian) -> Array:
        both = jnp.column_stack([eta.root, eta.mean - other.mean])
        upper = jnp.linalg.qr(other.root.T, mode="r")
        spread = jnp.sum(solve_triangular(upper, both, trans="T") ** 2)
        return (spread - self.size) / 2 + other.log_det - eta.log_det

    def separation(self, eta: Gaussian, other: Gaussian) -> float:
        """In the narrower one's sds, so that a spike differs from a slab around it."""
        sds = np.sort([np.linalg.norm(g.root, axis=1) for g in (eta, other)], axis=0)
        gaps = np.hypot(np.subtract(eta.mean, other.mean), (sds[1] - sds[0]) / 2)
        return float(np.max(gaps / sds[0]))
