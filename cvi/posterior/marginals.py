"""Fitted family blocks as parts of a posterior."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform
from scipy.special import expit

from cvi.devices.compile import at_level
from cvi.families import Family
from cvi.families.host import draw_members
from cvi.graph.analyse.rewrite import split
from cvi.posterior.part import Draws, Part

STATIC = {"static": True}
UNSEEN = 1e-9  # The mass left to states that no draw took, so that logits are finite.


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

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        x = draw_members(self.family, self.eta, rng, n)
        return {self.site: x if self.axis == -1 else np.moveaxis(x, -1, self.axis + 1)}

    def with_density(
        self, rng: np.random.Generator, n: int
    ) -> tuple[Draws, np.ndarray]:
        draws = self.sample(rng, n)
        x = draws[self.site]
        x = x if self.axis == -1 else np.moveaxis(x, self.axis + 1, -1)
        return draws, np.asarray(log_density(self.family, np.array(self.eta), x))

    def matching(self, draws: Draws) -> "Members":
        """The members whose statistics have the means that these draws give them."""
        x, family = draws[self.site], self.family
        x = x if self.axis == -1 else np.moveaxis(x, self.axis + 1, -1)
        stray = UNSEEN if x.dtype.kind == "i" else 0.0

        def match(x: Array) -> Array:
            m = family.statistics(x).mean(axis=0)
            any_m = family.expectation(jnp.asarray(family.initial()))
            return family.natural(m + stray * (any_m - m))

        return replace(self, eta=np.asarray(jax.jit(match)(x)))

    def marginal(self, site: str) -> dist.Distribution | None:
        if self.axis != -1:
            return None
        with jax.enable_x64(True):
            return jax.device_get(jax.jit(self.family.distribution)(np.array(self.eta)))


@partial(at_level, optimised=False, static_argnums=0)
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
        return {site: jnp.asarray(self.transform(site)(x)) for site, x in free.items()}

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        return self.constrain(self.free.sample(rng, n))[0]

    def with_density(
        self, rng: np.random.Generator, n: int
    ) -> tuple[Draws, np.ndarray]:
        free, log_q = self.free.with_density(rng, n)
        values, log_jacobian = self.constrain(free)
        return values, log_q - log_jacobian

    def constrain(self, free: Draws) -> tuple[Draws, np.ndarray | float]:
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

    def matching(self, draws: Draws) -> "Bounded":
        free = [np.asarray(self.transform(x).inv(draws[x])) for x in self.sites]
        if len(free) > 1:
            free = [np.hstack([x.reshape(len(x), -1) for x in free])]
        return replace(self, free=self.free.matching({self.free.site: free[0]}))

    def transform(self, site: str) -> Transform:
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
