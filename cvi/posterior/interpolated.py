"""Weighted values of the outer latents, with a field that is known at a few of them."""

from collections.abc import Set
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.batching import batch_size
from cvi.linalg import PrecisionFactor
from cvi.posterior.part import Draws, Part
from cvi.posterior.particles import (
    MAX_BATCH,
    FieldSites,
    Particles,
    correlate,
    field_sites,
    pick,
    resample,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Interpolated(Part):
    """A draw of the field blends those that nearby nodes make of the same noise."""

    weights: np.ndarray  # By component, like the next three.
    values: Draws
    nodes: np.ndarray
    blend: np.ndarray  # Each of those nodes' coefficient.
    mean: np.ndarray  # By node, like the next.
    precision: PrecisionFactor
    layout: FieldSites = field(metadata={"static": True})

    @property
    def sites(self) -> tuple[str, ...]:
        return (*self.values, *(name for name, _, _ in self.layout))

    def draw(self, key: Array) -> dict[str, Array]:
        choice, key = jax.random.split(key)
        index = jax.random.choice(choice, len(self.weights), p=jnp.array(self.weights))
        values, nodes, blend = pick((self.values, self.nodes, self.blend), index)
        mean, precision = pick((self.mean, self.precision), nodes)
        noise = jax.random.normal(key, mean.shape[1:])
        x = mean + jax.vmap(lambda p: p.correlate(noise))(precision)
        return values | field_sites(self.layout, blend @ x)

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        index = rng.permutation(resample(self.weights, rng, n))
        nodes, blend, size = self.nodes[index], self.blend[index], self.mean.shape[1]
        noise, x = rng.standard_normal((n, size)), np.zeros((n, size))
        batch = min(batch_size(4 * size), MAX_BATCH)
        for node in np.unique(nodes):
            precision = jax.device_put(
                jax.tree.map(lambda x, node=node: np.array(x[[node]]), self.precision)
            )
            users = np.argwhere(nodes == node)
            for part in np.split(users, range(batch, len(users), batch)):
                rows, place = part.T
                padded = noise[np.resize(rows, batch)][None]
                offsets = np.asarray(correlate(precision, padded))[0, : len(rows)]
                x[rows] += blend[rows, place, None] * (self.mean[node] + offsets)
        values = {name: value[index] for name, value in self.values.items()}
        return {
            n: np.asarray(v) for n, v in (values | field_sites(self.layout, x)).items()
        }

    def restricted(self, sites: Set[str]) -> Part:
        wanted = any(name in sites for name, _, _ in self.layout)
        return self if wanted else Particles(self.weights, self.values)

    def marginal(self, site: str) -> None:
        return None
