"""Hand the optima of coordinate ascent to the model with its labels summed out."""

from typing import NamedTuple

import numpy as np

from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER
from cvi.blocks.relabel import mixture_labels, responsibilities
from cvi.correct.parts import parts_of
from cvi.correct.survey import FAR
from cvi.devices.sharded import fetch
from cvi.engine.climb import Climb
from cvi.engine.search import Search
from cvi.infer.program import Program
from cvi.plan.choose import Plan
from cvi.posterior.part import Draws
from cvi.posterior.posterior import Posterior

DRAWS = 64  # They give each sd to a tenth, and mean field's own error is larger.
MOST_SEEDS = 4  # Each costs a start of θ.
# The share of a component's rows that is in doubt, at which mean field loses more than
# its test allows even of the variance of that component's weight.
OVERLAP = 0.15


class Seed(NamedTuple):
    """An optimum of coordinate ascent."""

    draws: Draws  # Of the continuous latents.
    seconded: bool  # Whether two starts found it.


def overlaps(search: Search) -> bool:
    """Whether so many labels are in doubt that a test of mean field is wasted."""
    for block in mixture_labels(search.blocks):
        r = responsibilities(block.form, fetch(search.best.state.q[block.name]))
        if np.any(np.sum(r * (1 - r), axis=0) > OVERLAP * (r.sum(axis=0) + 1)):
            return True
    return False


def seeds_of(plan: Plan, search: Search) -> tuple[Seed, ...]:
    """The distinct optima that may matter, the best first."""
    optima: list[Climb] = []
    for climb in sorted(search.climbs, key=lambda climb: -climb.elbo):
        near = climb.elbo > search.best.elbo - FAR
        if near and all(search.apart(climb, x) for x in optima):
            optima.append(climb)
    return tuple(seed(plan, search, x) for x in optima[:MOST_SEEDS])


def seed(plan: Plan, search: Search, optimum: Climb) -> Seed:
    assert plan.factorised
    model, rng, q = plan.model, search.rng, fetch(optimum.state.q)
    parts = parts_of(model, plan.factorised, search.inputs, q, rng)
    parts = (x for x in parts if not all(model.latents[s].discrete for s in x.sites))
    others = (climb for climb in search.climbs if climb is not optimum)
    seconded = any(search.confirms(climb, optimum) for climb in others)
    return Seed(Posterior(tuple(parts), {}).sample(rng, DRAWS), seconded)


def sow(program: Program, search: Search, seeds: tuple[Seed, ...]) -> bool:
    """Climb from the moments of each; say whether two starts stand behind the best."""
    for draws, seconded in seeds:
        q = search.start(0)
        points = ({name: x[i] for name, x in draws.items()} for i in range(DRAWS))
        theta = np.array([program.maps.position(search.inputs, q, x) for x in points])
        if np.isfinite(theta).all() and (sd := theta.std(axis=0)).all():
            start = Gaussian(theta.mean(axis=0), np.diag(sd), np.log(sd).sum())
            search.attempt({**q, OUTER: start}).seconded = seconded
    return bool(search.climbs) and search.is_seconded()
