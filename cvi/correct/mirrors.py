"""Find and keep the modes in which some latents have the opposite sign.

The scan of θ has its own mirror images. In a field of products, such as loadings times
scores, or of squares, starts alone would often miss them.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvi.blocks.block import PARAMS
from cvi.blocks.joint import Joint
from cvi.correct.groups import fragile_factors
from cvi.correct.joint.outcome import Outcome
from cvi.correct.joint.view import View
from cvi.devices.sharded import fetch
from cvi.engine.search import CLEARLY_WORSE
from cvi.graph.check.audit import Audit
from cvi.graph.model import Values
from cvi.plan.free import is_linear
from cvi.posterior.part import Draws
from cvi.posterior.particles import Particles

DRAWS = 200
FAR = 5.0  # The sds between a mean and zero, beyond which draws lack its mirror image.
MOST_TRIALS = 64  # Every subset of six sites.
MOST_COLUMNS = 16  # A longer axis is taken for one of rows.
EXACT = 1e-6  # Nats. A change of sign is exact, so even rounding seldom differs.


Flip = dict[str, np.ndarray]  # By site, which entries change sign.


class Mirrors(NamedTuple):
    outcome: Outcome
    flipped: tuple[str, ...] = ()  # The sites that it has with both signs.
    lacking: tuple[str, ...] = ()  # Some that can change sign together, and do not.


def survey_mirrors(
    audit: Audit | None,
    view: View,
    outcome: Outcome,
    rng: np.random.Generator,
    keep: bool = False,
) -> Mirrors:
    """With `keep`, give each draw one of its exact mirror images at random."""
    joint, part, report = view.maps.joint, outcome.part, outcome.report
    # Summed labels make a likelihood look fragile, but give it no mirror image.
    fragile = fragile_factors(view) and not joint.model.summed
    if not audit or (joint.plain and not fragile):
        return Mirrors(outcome)
    draws, params = part.sample(rng, DRAWS), fetch(view.q.get(PARAMS, {}))
    marked = sided(joint, draws)
    trials = try_flips(audit, marked, draws, params)
    drawn = isinstance(part, Particles) and not part.layout
    exact = EXACT if keep and drawn and not view.pivots else 0
    high = (x for x, gain in trials if gain > -CLEARLY_WORSE / 2 and abs(gain) >= exact)
    lacking = tuple(next(high, ()))
    flips = independent((x for x, gain in trials if abs(gain) < exact), marked)
    if not flips:
        return Mirrors(outcome, (), lacking)
    assert isinstance(part, Particles)
    values = dict(part.values)
    for flip in flips:
        chosen = rng.uniform(size=len(part.weights)) < 0.5
        for site, entries in flip.items():
            values[site] = values[site] * (1 - 2 * np.multiply.outer(chosen, entries))
    report = replace(report, log_evidence=report.log_evidence + len(flips) * np.log(2))
    outcome = outcome._replace(part=Particles(part.weights, values), report=report)
    return Mirrors(outcome, tuple(dict.fromkeys(itertools.chain(*flips))), lacking)


def sided(joint: Joint, draws: Draws) -> Flip:
    """The entries that keep to one sign, of the sites that could have either."""
    latents = (joint.model.latents[site] for site in joint.sites)
    sites = (x.name for x in latents if not x.discrete and is_linear(x))
    return {x: abs(draws[x].mean(0)) > FAR * draws[x].std(0) for x in sites}


def try_flips(
    audit: Audit, marked: Flip, draws: Draws, params: Values
) -> list[tuple[Flip, float]]:
    """Each flip of some one-sided entry, with what the log density gains by it."""
    flips = (x for x in candidates(marked) if any((x[n] & marked[n]).any() for n in x))
    trials = [{}, *itertools.islice(flips, MOST_TRIALS)]
    points = {
        name: np.stack([x[0] * (1 - 2 * flip.get(name, 0)) for flip in trials])
        for name, x in draws.items()
    }
    heights = np.sum([x.numpyro for x in audit.sums(points, params).values()], axis=0)
    return list(zip(trials, heights - heights[0], strict=True))[1:]


def candidates(sites: Flip) -> Iterator[Flip]:
    """One column of every matrix that has so many, as of loadings; then whole sites."""
    lengths = {k for x in sites.values() if x.ndim > 1 for k in x.shape}
    for count in sorted(k for k in lengths if 1 < k <= MOST_COLUMNS):
        own = {n: x.shape for n, x in sites.items() if count in x.shape}
        for column in range(count):
            yield {n: np.indices(x)[x.index(count)] == column for n, x in own.items()}
    for count in (len(sites), *range(1, len(sites))):
        for subset in itertools.combinations(sites, count):
            yield {name: np.ones_like(sites[name]) for name in subset}


def independent(flips: Iterable[Flip], marked: Flip) -> list[Flip]:
    """Those that no others add up to in the marked entries, by elimination modulo 2."""
    kept, rows = [], []
    for flip in flips:
        row = np.concatenate(
            [np.ravel(x & flip.get(n, False)) for n, x in marked.items()]
        )
        for other in rows:
            row ^= other & row[other.argmax()]
        if row.any():
            kept.append(flip)
            rows.append(row)
    return kept
