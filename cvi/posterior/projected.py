"""Draws whose latents also have marginals in named families."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from cvi.devices.scope import working
from cvi.posterior.marginals import Bounded, Members
from cvi.posterior.part import Deferred, Draws, Part

DRAWS = 8000  # Behind a marginal, whose mean they give to about 0.01 sd.
MAX_DRAWN = 20_000_000  # The numbers in those draws: 160 MB.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projected(Part):
    """A marginal is the member of its family that is nearest to `whole`, in KL."""

    whole: Part
    families: Iterable[Members | Bounded]  # Any member of each.

    @property
    def sites(self) -> tuple[str, ...]:
        return self.whole.sites

    def draw(self, key: Array) -> dict[str, Array]:
        return self.whole.draw(key)

    def sample(self, rng: np.random.Generator, n: int) -> Draws:
        return self.whole.sample(rng, n)

    def restricted(self, sites: Set[str]) -> Part:
        return self.whole.restricted(sites)

    def marginal(self, site: str) -> Distribution | None:
        for part in filter(lambda part: site in part.sites, self.families):
            rng = np.random.default_rng(0)
            size = sum(x.size for x in self.sample(rng, 1).values())
            draws = self.sample(rng, int(np.clip(MAX_DRAWN // size, 200, DRAWS)))
            return part.matching(draws).marginal(site)
        return None


@dataclass(frozen=True, eq=False)
class LazyFamilies(Deferred):
    """To choose them takes a good part of a small fit's time."""

    choose: Callable[[], tuple[Members | Bounded, ...]]

    def __iter__(self) -> Iterator[Members | Bounded]:
        return iter(self.value())

    def value(self) -> tuple[Members | Bounded, ...]:
        with working():
            return self.choose()
