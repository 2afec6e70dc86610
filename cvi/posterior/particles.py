"""Weighted values of the outer latents, each with its Gaussian field."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import ReshapeTransform, ZeroSumTransform

from cvi.devices.batching import batch_size
from cvi.devices.compile import at_level
from cvi.graph.packing import Packing
from cvi.linalg import PrecisionFactor
from cvi.posterior.part import Draws, Part

MAX_BATCH = 256  # So that any number of draws takes the same compiled program.
MAX_COVARIANCE = 4000  # The largest field whose marginals are matrices, of 128 MB.

# Each latent of the field: name, unconstrained shape, number of zero-sum axes.
FieldSites = tuple[tuple[str, tuple[int, ...], int], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Particles(Part):
    """A mixture. Every array has one entry for each component."""

    weights: np.ndarray
    values: Draws  # The latents that are fixed within a component.
    mean: np.ndarray | None = None  # Of the field, if it is held as Gaussians.
    precision: PrecisionFactor | None = None
    layout: FieldSites = field(default=(), metadata={"static": True})

    @property
    def sites(self) -> tuple[str, ...]:
        return (*self.values, *(name for name, _, _ in self.layout))

    def draw(self, key: Array) -> dict[str, Array]:
        choice, key = jax.random.split(key)
        index = jax.random.choice(choice, len(self.weights), p=jnp.array(self.weights))
        values, mean, precision = pick((self.values, self.mean, self.precision), index)
        if self.layout:
            noise = jax.random.normal(key, (precision.noise_size,))
            values |= field_sites(self.layout, mean + precision.correlate(noise))
        return values

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        index = resample(self.weights, rng, n)
        order = rng.permutation(n)
        values = {name: x[index[order]] for name, x in self.values.items()}
        if self.layout:
            values |= field_sites(self.layout, self.sample_field(rng, index)[0][order])
        return {name: np.asarray(x) for name, x in values.items()}

    def restricted(self, sites: Set[str]) -> "Particles":
        values = {name: x for name, x in self.values.items() if name in sites}
        wanted = any(name in sites for name, _, _ in self.layout)
        return replace(self, values=values, layout=self.layout if wanted else ())

    def with_density(
        self, rng: np.random.Generator, n: int
    ) -> tuple[Draws, np.ndarray] | None:
        """Draw the field of the first component, which is the least extreme."""
        if not self.layout:
            return None
        index = np.zeros(n, int)
        draws, log_q = self.sample_field(rng, index)
        values = {name: x[index] for name, x in self.values.items()}
        return jax.device_get(values | field_sites(self.layout, draws)), log_q

    def sample_field(
        self, rng: np.random.Generator, index: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw from the given components, with −½ |noise|², in batches of one shape."""
        assert self.precision is not None
        shared = len(self.weights) == 1
        stored = sum(x[0].size for x in jax.tree.leaves(self.precision))
        width = self.precision.noise_size
        batch = min(batch_size(width if shared else stored), MAX_BATCH)
        draws, log_q = np.asarray(self.mean)[index], np.zeros(len(index))
        for start in range(0, len(index), batch):
            rows = slice(start, start + batch)
            chosen = np.resize(index[rows], 1 if shared else batch)
            precision = jax.tree.map(lambda x, chosen=chosen: x[chosen], self.precision)
            noise = rng.standard_normal(draws[rows].shape)
            padded = np.resize(noise, (len(chosen), batch // len(chosen), width))
            offsets = np.reshape(np.asarray(correlate(precision, padded)), (batch, -1))
            draws[rows] += offsets[: len(noise)]
            log_q[rows] = -np.einsum("ij,ij->i", noise, noise) / 2
        return draws, log_q

    def marginal(self, site: str) -> dist.Distribution | None:
        if self.values or self.mean is None or self.mean.size > MAX_COVARIANCE:
            return None
        assert self.precision is not None
        width = self.precision.noise_size
        root = np.asarray(correlate(self.precision, np.eye(width)[None]))[0]
        mean, root = (
            np.asarray(field_sites(self.layout, x)[site]) for x in (self.mean[0], root)
        )
        if any(axes for name, _, axes in self.layout if name == site):
            return None
        return gaussian(mean, root)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DrawnField(Particles):
    """Corrected draws of a field without outer latents."""

    def marginal(self, site: str) -> dist.Distribution | None:
        """The Gaussian with their moments; a ridge keeps it proper if they are few."""
        x, shape = self.values[site], self.values[site].shape[1:]
        if x[0].size > MAX_COVARIANCE:
            return None
        x = x.reshape(len(x), -1)
        root = (x - self.weights @ x) * np.sqrt(self.weights)[:, None]
        ridge = np.diag(1e-3 * np.linalg.norm(root, axis=0))
        mean = np.reshape(self.weights @ x, shape)
        return gaussian(mean, np.vstack([root, ridge]))


def gaussian(mean: np.ndarray, root: np.ndarray) -> dist.Distribution:
    """With the covariance rootᵀ root."""
    if not mean.ndim:
        return dist.Normal(mean, np.linalg.norm(root))
    scale_tril = np.linalg.qr(root.reshape(len(root), -1)).R.T
    scale_tril = scale_tril * np.sign(np.diag(scale_tril))
    flat = dist.MultivariateNormal(mean.ravel(), scale_tril=scale_tril)
    if mean.ndim == 1:
        return flat
    return dist.TransformedDistribution(
        flat, ReshapeTransform(mean.shape, (mean.size,))
    )


def pick(tree: Any, rows: Array) -> Any:
    """Index copies, since JAX confuses an array that it saw in another precision."""
    return jax.tree.map(lambda x: jnp.array(np.array(x))[rows], tree)


def resample(weights: np.ndarray, rng: np.random.Generator, n: int) -> np.ndarray:
    """Systematically, which adds the least noise to the weights' own."""
    levels = (np.arange(n) + rng.uniform()) / n
    return np.searchsorted(np.cumsum(weights)[:-1], levels, side="right")


@partial(at_level, optimised=True)
def correlate(precisions: PrecisionFactor, noise: Array) -> Array:
    """Draw around zero, with several rows of noise for each precision."""
    return jax.vmap(lambda p, rows: jax.vmap(p.correlate)(rows))(precisions, noise)


def field_sites(layout: FieldSites, x: np.ndarray | Array) -> dict[str, Any]:
    """Split the last axis of a field by site, and make zero-sum sites whole."""
    free = Packing(tuple((name, shape) for name, shape, _ in layout)).unpack(x)
    return {
        name: ZeroSumTransform(axes)(free[name]) if axes else free[name]
        for name, _, axes in layout
    }
