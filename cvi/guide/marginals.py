"""Fitted family blocks as parts of a posterior."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints
from scipy.special import expit

from cvi.devices.compile import jit
from cvi.devices.sharded import fetch
from cvi.families import Family
from cvi.families.host import draw_members
from cvi.graph.model import Model
from cvi.graph.rewrite import split
from cvi.graph.supports import bounds_of, unwrapped
from cvi.guide.part import Part
from cvi.guide.particles import Particles
from cvi.messages.block import PARAMS, Inputs, Q
from cvi.messages.family_block import FamilyBlock
from cvi.plan.factorised import Factorised

STATIC = {"static": True}
NUM_PARTICLES, MAX_STORED = 4000, 20_000_000
# The supports that NumPyro maps into as `Bounded` does; others have their own maps.
PLAIN = {
    *map(type, (constraints.real, constraints.positive, constraints.nonnegative)),
    *map(type, (constraints.unit_interval, constraints.circular)),
    *(constraints.greater_than, constraints.greater_than_eq),
    *(constraints.less_than, constraints.less_than_eq),
    *(constraints.interval, constraints.open_interval),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Members(Part):
    """Independent members of one family, which tile one site."""

    eta: np.ndarray
    site: str = field(metadata=STATIC)
    family: Family = field(metadata=STATIC)
    axis: int = field(metadata=STATIC)  # The site's axis that is the family's last.

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.site,)

    def draw(self, key: Array) -> dict[str, Array]:
        x = self.family.sample(key, jnp.array(np.array(self.eta)))
        return {self.site: x if self.axis == -1 else jnp.moveaxis(x, -1, self.axis)}

    def sample(self, rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
        x = draw_members(self.family, self.eta, rng, n)
        return {self.site: x if self.axis == -1 else np.moveaxis(x, -1, self.axis + 1)}

    def with_density(self, rng: np.random.Generator, n: int) -> tuple[dict, np.ndarray]:
        draws = self.sample(rng, n)
        x = (
            draws[self.site]
            if self.axis == -1
            else np.moveaxis(draws[self.site], self.axis + 1, -1)
        )
        return draws, np.asarray(log_density(self.family, np.array(self.eta), x))

    def marginal(self, site: str) -> dist.Distribution | None:
        if self.axis != -1:
            return None
        with jax.enable_x64(True):
            return jax.device_get(jax.jit(self.family.distribution)(np.array(self.eta)))


@partial(jit, work=0, static_argnums=0)
def log_density(family: Family, eta: Array, x: Array) -> Array:
    return jnp.reshape(family.distribution(eta).log_prob(x), (len(x), -1)).sum(axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bounded(Part):
    """Sites that are Gaussian until they are mapped, by element, into their bounds."""

    free: Members
    lower: dict[str, np.ndarray]  # For each site that has such a bound.
    upper: dict[str, np.ndarray]
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata=STATIC)

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(site for site, _ in self.shapes)

    def draw(self, key: Array) -> dict[str, Array]:
        free = split(self.free.draw(key)[self.free.site], dict(self.shapes))
        return {site: self.transform(site)(x) for site, x in free.items()}

    def sample(self, rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
        return self.constrain(self.free.sample(rng, n))[0]

    def with_density(self, rng: np.random.Generator, n: int) -> tuple[dict, np.ndarray]:
        free, log_q = self.free.with_density(rng, n)
        values, log_jacobian = self.constrain(free)
        return values, log_q - log_jacobian

    def constrain(self, free: dict[str, np.ndarray]) -> tuple[dict, Any]:
        """Map draws into their bounds; give the log Jacobian, up to a constant."""
        values, log_jacobian = split(free[self.free.site], dict(self.shapes)), 0.0
        for site, x in values.items():
            low, high = self.lower.get(site), self.upper.get(site)
            if low is not None and high is not None:
                values[site] = low + (high - low) * expit(x)
                log_jacobian += (x - 2 * np.logaddexp(0, x)).reshape(len(x), -1).sum(1)
            elif low is not None or high is not None:
                values[site] = high - np.exp(x) if low is None else low + np.exp(x)
                log_jacobian += x.reshape(len(x), -1).sum(1)
        return values, log_jacobian

    def transform(self, site: str) -> Any:
        low, high = (
            np.array(x[site]) if site in x else None for x in (self.lower, self.upper)
        )
        if high is None:
            return biject_to(
                constraints.real if low is None else constraints.greater_than(low)
            )
        return biject_to(
            constraints.less_than(high)
            if low is None
            else constraints.interval(low, high)
        )

    def marginal(self, site: str) -> dist.Distribution | None:
        free: Any = self.free.marginal(self.free.site)
        if free is None:
            return None
        if len(self.shapes) > 1:
            index = split(np.arange(len(free.loc)), dict(self.shapes))[site]
            root = free.scale_tril[index]
            if index.ndim > 1:
                return None
            free = (
                dist.MultivariateNormal(free.loc[index], root @ root.T)
                if index.ndim
                else dist.Normal(free.loc[index], np.linalg.norm(root))
            )
        if site not in self.lower and site not in self.upper:
            return free
        if (
            type(free) is dist.Normal
            and site not in self.upper
            and not self.lower[site].any()
        ):
            return dist.LogNormal(free.loc, free.scale)
        return dist.TransformedDistribution(free, self.transform(site))


def parts_of(
    model: Model, plan: Factorised, inputs: Inputs, q: Q, rng: np.random.Generator
) -> list[Part]:
    """The fitted blocks, as parts of a posterior."""
    members = {
        b: Members(np.asarray(q[b.name]), b.latent, b.form.family, b.form.axis)
        for b in plan.blocks
    }
    tied = tied_blocks(model, plan)
    parts: list[Part] = [
        bounded(model, block, part, inputs, q) if block.sites else part
        for block, part in members.items()
        if block not in tied
    ]
    if tied:
        parts.append(particles(model, {b: members[b] for b in tied}, inputs, q, rng))
    return parts


def tied_blocks(model: Model, plan: Factorised) -> list[FamilyBlock]:
    """The blocks whose sites cannot be constrained without the model."""
    names: set[str] = set()
    for latent in (
        model.latents[site] for block in plan.blocks for site in block.sites
    ):
        parents = latent.bounds.intersection(model.latents)
        if parents or type(unwrapped(latent.support)) not in PLAIN:
            names |= {latent.name, *parents}
    return [b for b in plan.blocks if names.intersection(b.sites or (b.latent,))]


def bounded(
    model: Model, block: FamilyBlock, free: Members, inputs: Inputs, q: Q
) -> Bounded:
    ends = {s: bounds_of(model.latents[s].support) or (None, None) for s in block.sites}
    nodes = [{s: x[i] for s, x in ends.items() if x[i] is not None} for i in (0, 1)]
    find = jax.jit(lambda data, params: evaluate_bounds(model, nodes, data, params))
    lower, upper = fetch(find(inputs.data, q.get(PARAMS, {})))
    return Bounded(free, lower, upper, tuple(block.sites.items()))


def evaluate_bounds(model: Model, nodes: Any, data: Any, params: Any) -> Any:
    def value(x: Any) -> Array:
        return jnp.asarray(
            x if np.isscalar(x) else model.evaluate(x, data, params), float
        )

    return jax.tree.map(value, nodes)


def particles(
    model: Model,
    members: dict[FamilyBlock, Members],
    inputs: Inputs,
    q: Q,
    rng: np.random.Generator,
) -> Particles:
    size = sum(math.prod(block.form.shape) for block in members)
    count = int(np.clip(MAX_STORED // size, 200, NUM_PARTICLES))
    free, values = {}, {}
    for block, part in members.items():
        x = part.sample(rng, count)
        free |= split(x[block.latent], block.sites) if block.sites else {}
        values |= {} if block.sites else x

    def constrain(data: Any, params: Any, free: dict, values: dict) -> dict:
        found = model.constrain(free, data, {**params, **values})[0]
        return {name: found[name] for name in (*values, *free)}

    mapped = jax.jit(jax.vmap(constrain, (None, None, 0, 0)))
    found = mapped(inputs.data, dict(q.get(PARAMS, {})), free, values)
    return Particles(np.full(count, 1 / count), fetch(found))
