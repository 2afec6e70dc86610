"""Starting points for family blocks, which break the symmetry between components."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from cvi import families
from cvi.blocks.clusters import ascending, cluster, regrouped
from cvi.devices.sharded import fetch
from cvi.families.arrays import packed_identity
from cvi.graph.analyse.selection import Selection
from cvi.graph.model import Data, Factor
from cvi.messages.beliefs import GAMMA_SIGNS, GAUSSIANS, Form
from cvi.messages.expected import Expected

# A Gaussian starts narrow, so that the next block reads it as a point and not as noise.
FIRST_PRECISION = 100.0
CONFIDENCE = 12.0  # The logit of a starting label: each other state has 6e-6.
AT_RANDOM = 3  # The start in each four whose labels ignore the data.
# The components whose clusters are near enough to Gaussian to be regrouped unseen.
BELLS = dist.Normal, dist.MultivariateNormal, dist.StudentT, dist.MultivariateStudentT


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
        if self.measured and attempt % 4 != AT_RANDOM and size > count:
            points = given = self.points(data)
            if attempt % 2:
                points = points / np.maximum(points.std(0), 1e-300)
            labels = cluster(points, count, rng)
            if attempt % 4 < 2 and self.measured[0].factor.kind in BELLS:
                labels = regrouped(points, labels, count)
            if attempt < 3:  # If the second ties, no component has a prior of its own.
                labels = (ascending(given, labels, count) + attempt % 2) % count
        elif size <= count and not attempt:
            return np.zeros(self.form.eta_shape)
        else:
            labels = rng.integers(count, size=size)
        return self.at(labels)

    def at(self, labels: np.ndarray) -> np.ndarray:
        """The η that starts from these labels."""
        coupled = any(not term.is_conjugate(self.latent) for term in self.terms)
        chosen = labels[:, None] == np.arange(self.form.num_points)
        return self.form.of_logits((1.0 if coupled else CONFIDENCE) * chosen)

    @cached_property
    def measured(self) -> tuple[Expected, Selection] | None:
        """A term with observed numbers for each element."""
        for term in self.terms:
            for selection in term.summed:
                direct = selection.node is term.model.latents[self.latent].node
                if direct and selection.axes and is_measured(term.factor):
                    return term, selection
        return None

    @cached_property
    def observations(self) -> Callable[[Data], Array]:
        assert self.measured
        return jax.jit(partial(by_element, *self.measured))

    def points(self, data: Data) -> np.ndarray:
        """The observed numbers that each element explains."""
        found = np.asarray(fetch(self.observations(data)), float)
        return np.nan_to_num(found, posinf=0, neginf=0)


def is_measured(factor: Factor) -> bool:
    """Whether a factor's value is data in which distances mean something."""
    nominal = factor.kind.__name__.startswith(("Categorical", "Unit"))
    return factor.observed and not factor.value.unknowns and not nominal


def by_element(term: Expected, selection: Selection, data: Data) -> Array:
    factor = term.factor
    shape = factor.log_prob.shape + factor.event_shape
    value = jnp.broadcast_to(term.model.evaluate(factor.value, data, {}), shape)
    axes = [axis - len(factor.event_shape) for axis in selection.axes.values()]
    value = jnp.moveaxis(value, axes, range(len(axes)))
    return value.reshape(selection.node.size, -1)
