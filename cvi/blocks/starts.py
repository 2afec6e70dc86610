"""Starting points for family blocks, which break the symmetry between components."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi import families
from cvi.devices.sharded import fetch
from cvi.families.arrays import packed_identity
from cvi.graph.analyse.selection import Selection
from cvi.graph.model import Data
from cvi.messages.beliefs import GAMMA_SIGNS, GAUSSIANS, Form
from cvi.messages.expected import Expected

# A Gaussian starts narrow, so that the next block reads it as a point and not as noise.
FIRST_PRECISION = 100.0
CONFIDENCE = 12.0  # The logit of a starting label: each other state has 6e-6.
# For k-means, whose labels only start a fit: a subsample and a few rounds will do.
MAX_POINTS, NUM_REFINEMENTS = 5000, 10


@dataclass(frozen=True, eq=False)
class Starter:
    latent: str
    form: Form
    terms: tuple[Expected, ...]

    def __call__(
        self, data: Data, rng: np.random.Generator, attempt: int
    ) -> np.ndarray:
        family, shape = self.form.family, self.form.eta_shape
        eta = np.broadcast_to(family.initial(), shape).astype(float)
        if self.form.discrete:
            return self.logits(data, rng, attempt)
        if type(family) in GAUSSIANS:
            size = getattr(family, "size", 1)
            mean = rng.normal(size=(*shape[:-1], size)) * (1.0 if attempt else 0.3)
            spread = np.broadcast_to(
                -packed_identity(size) / 2, (*shape[:-1], shape[-1] - size)
            )
            return FIRST_PRECISION * np.concatenate([mean, spread], -1)
        if type(family) in GAMMA_SIGNS:
            eta[..., 1] *= np.exp(rng.normal(size=shape[:-1]) / 2)
        elif type(family) in (families.VonMises, families.VonMisesFisher):
            eta = rng.normal(size=shape)
        elif type(family) in (families.Beta, families.Dirichlet):
            eta += 2 * rng.uniform(size=shape) + 1
        return eta

    def logits(self, data: Data, rng: np.random.Generator, attempt: int) -> np.ndarray:
        """Label each element by clustering what it explains, or else at random."""
        count, size = self.form.num_points, int(np.prod(self.form.shape))
        if self.observations and attempt % 4 < 3 and size > count:
            points = np.nan_to_num(
                np.asarray(fetch(self.observations(data)), float), posinf=0, neginf=0
            )
            if attempt % 2:
                points = points / np.maximum(points.std(0), 1e-300)
            labels = cluster(points, count, rng)
        elif size <= count and not attempt:
            return np.zeros(self.form.eta_shape)
        else:
            labels = rng.integers(count, size=size)
        coupled = any(not term.is_conjugate(self.latent) for term in self.terms)
        logits = (1.0 if coupled else CONFIDENCE) * (
            labels[:, None] == np.arange(count)
        )
        if type(self.form.family) is families.Bernoulli:
            logits = logits[:, ::-1]
        return (logits[:, :-1] - logits[:, -1:]).reshape(self.form.eta_shape)

    @cached_property
    def observations(self) -> Callable[[Data], Array] | None:
        """A function that lists the observed numbers that each element explains."""
        for term in self.terms:
            for selection in term.summed:
                direct = selection.node is term.model.latents[self.latent].node
                if direct and selection.axes and is_measured(term):
                    return jax.jit(
                        lambda data, t=term, s=selection: by_element(t, s, data)
                    )
        return None


def is_measured(term: Expected) -> bool:
    """Whether a factor's value is data in which distances mean something."""
    factor = term.factor
    nominal = factor.kind.__name__.startswith(("Categorical", "Unit"))
    return factor.observed and not factor.value.unknowns and not nominal


def by_element(term: Expected, selection: Selection, data: Data) -> Array:
    factor = term.factor
    shape = factor.log_prob.shape + factor.event_shape
    value = jnp.broadcast_to(term.model.evaluate(factor.value, data, {}), shape)
    axes = [axis - len(factor.event_shape) for axis in selection.axes.values()]
    value = jnp.moveaxis(value, axes, range(len(axes)))
    return value.reshape(selection.node.size, -1)


def cluster(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Label points by k-means, from greedy k-means++ seeds."""
    points = points - points.mean(0)
    some = points[rng.permutation(len(points))[:MAX_POINTS]]
    centres = some[:1]
    nearest = squared_distances(some, centres)[:, 0]
    for _ in range(count - 1):
        odds = nearest + 1e-300
        candidates = some[rng.choice(len(some), 4 + count // 2, p=odds / odds.sum())]
        trials = np.minimum(nearest[:, None], squared_distances(some, candidates))
        best = trials.sum(0).argmin()
        centres, nearest = np.vstack([centres, candidates[best]]), trials[:, best]
    for _ in range(NUM_REFINEMENTS):
        members = squared_distances(some, centres).argmin(1)[:, None] == np.arange(
            count
        )
        sizes = members.sum(0)[:, None]
        centres = np.where(sizes, members.T @ some / np.maximum(sizes, 1), centres)
    return squared_distances(points, centres).argmin(1)


def squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = np.sum(points**2, 1)[:, None] + np.sum(centres**2, 1)
    return np.maximum(squares - 2 * points @ centres.T, 0)
