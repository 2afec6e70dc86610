"""Which entries a summary shows when it is not told."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cvi.posterior.posterior import Posterior
from cvi.results.columns import Columns, draw_columns, size_of
from cvi.results.outline import DETERMINISTIC, LATENT, with_role
from cvi.results.source import Source

SMALL = 10  # A site with so few entries is always shown.
ROWS = 30  # Longer ones are too, the shortest first, while the table has so few rows.
INSPECTED = 64  # A larger site is long even if it is triangular or symmetric.
ASKED = 50  # The entries of each deterministic site, if all those are asked for.
ROUNDING = 1e-14  # Relative; entries that differ by less are the same.


class Selection(NamedTuple):
    shown: dict[str, Columns]
    long: dict[str, int]  # The sizes of the sites that are left out or cut short.


def select(
    posterior: Posterior, source: Source, deterministic: bool | None
) -> Selection:
    """With `deterministic` None, such sites are treated as latents are."""
    outline, model = source.record.outline, source.model
    latents = with_role(outline, LATENT)
    nodes = model.deterministic if model and deterministic is not False else {}
    derived = [name for name, x in nodes.items() if source.can_compute(x)]
    sites = with_role(outline, LATENT, DETERMINISTIC)
    sizes = {x: size_of(source, x) for x in sites if x in latents or x in derived}

    def draw(most: Mapping[str, int]) -> dict[str, Columns]:
        found = draw_columns(posterior, source, most)
        return {name: x.take(is_news(x, source)) for name, x in found.items()}

    cut = dict.fromkeys(derived if deterministic else (), ASKED)
    found = draw({x: n for x, n in sizes.items() if n <= INSPECTED} | cut)
    counts = {name: len(x.places) for name, x in found.items() if x.site not in cut}
    longest = longest_shown(list(counts.values()))
    shown = {name: x for name, x in found.items() if counts.get(name, 0) <= longest}
    if not any(x.site in latents for x in shown.values()):
        cut |= dict.fromkeys(latents, SMALL)
        shown = draw({x.site: sizes[x.site] for x in shown.values()} | cut)
    whole = {x.site for x in shown.values() if cut.get(x.site, np.inf) >= sizes[x.site]}
    return Selection(shown, {x: n for x, n in sizes.items() if x not in whole})


def longest_shown(counts: list[int]) -> int:
    """Sites of one length are shown together or not at all."""
    fitting = (n for n in counts if sum(x for x in counts if x <= n) <= ROWS)
    return max([SMALL, *fitting])


def is_news(x: Columns, source: Source) -> np.ndarray:
    """Whether each entry varies, and does not mirror one below the diagonal.

    A latent that never varies, or a discrete one, is a finding and stays whole.
    """
    news = ~np.all(np.isclose(x.draws, x.draws[:1], ROUNDING, atol=0), axis=0)
    latent = source.model.latents.get(x.site) if source.model else None
    if latent and (latent.discrete or not news.any()):
        return np.ones_like(news)
    square = len(x.shape) > 1 and x.shape[-1] == x.shape[-2]
    if square and len(x.places) == math.prod(x.shape):
        matrices = x.draws.reshape(len(x.draws), *x.shape)
        scale = np.abs(matrices).max(axis=(-2, -1), keepdims=True, initial=0)
        if np.all(np.abs(matrices - matrices.mT) <= ROUNDING**0.5 * scale):
            news &= np.tril(np.ones(x.shape, bool)).ravel()
    return news
