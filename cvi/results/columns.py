"""Draws of some of a fit's entries, in bounded time and memory."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from cvi.posterior.posterior import Posterior, default_generator
from cvi.results.drawn import Drawn
from cvi.results.source import Source

DRAWS = 200, 20_000  # The fewest and the most.
NUMBERS = 10_000_000  # In all draws or, if even the fewest have more, in each batch.


class Columns(NamedTuple):
    """Entries of a site, or of one array in a site that is a pytree."""

    site: str
    shape: tuple[int, ...]
    places: np.ndarray  # In the flattened array.
    draws: np.ndarray  # By draw and place.

    def take(self, kept: np.ndarray | slice) -> "Columns":
        return self._replace(places=self.places[kept], draws=self.draws[:, kept])


def size_of(source: Source, site: str) -> int:
    if source.model and site in source.model.deterministic:
        return sum(x.size for x in jax.tree.leaves(source.model.deterministic[site]))
    return math.prod(source.record.outline[site].shape)


def parents_of(source: Source, sites: Iterable[str]) -> set[str]:
    """The latents behind the deterministic ones among some sites."""
    if not (model := source.model):
        return set()
    nodes = jax.tree.leaves([model.deterministic.get(site) for site in sites])
    return {name for x in nodes for name in x.unknowns if name in model.latents}


def draw_columns(
    posterior: Posterior, source: Source, most: Mapping[str, int]
) -> dict[str, Columns]:
    """So many leading entries of each site, with fewer draws if they are dear."""
    posterior = posterior.restricted({*most, *parents_of(source, most)})
    made = {*most, *(site for part in posterior.parts for site in part.sites)}
    size = max(sum(size_of(source, site) for site in made), 1)
    n, rng = int(np.clip(NUMBERS // size, *DRAWS)), default_generator()
    batch = -(-n // math.ceil(n * size / NUMBERS))

    def columns() -> dict[str, Columns]:
        found = Drawn.of(posterior, source, rng, batch).sites(most)
        return {
            site + jax.tree_util.keystr(path): leading(site, x, most[site])
            for site, tree in found.items()
            for path, x in jax.tree.leaves_with_path(tree)
        }

    batches = [columns() for _ in range(0, n, batch)]
    return {
        name: x._replace(draws=np.concatenate([b[name].draws for b in batches])[:n])
        for name, x in batches[0].items()
    }


def leading(site: str, x: np.ndarray, count: int) -> Columns:
    flat = x.reshape(len(x), math.prod(x.shape[1:]))[:, :count].astype(float)
    return Columns(site, x.shape[1:], np.arange(flat.shape[1]), flat)
