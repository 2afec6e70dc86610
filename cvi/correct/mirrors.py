"""Look for a mode in which some latents have the opposite sign.

The scan of θ has its own mirror images. In a field of products, such as loadings times
scores, starts alone would often miss them.
"""

import itertools

import numpy as np

from cvi.engine.search import CLEARLY_WORSE
from cvi.graph.check.audit import Audit
from cvi.plan.choose import Plan
from cvi.plan.free import is_linear
from cvi.posterior.posterior import Posterior

DRAWS = 200
FAR = 5.0  # The sds between a mean and zero, beyond which draws lack its mirror image.
MOST_TRIALS = 64  # Every subset of six sites.


def find_mirror(
    audit: Audit, plan: Plan, posterior: Posterior, rng: np.random.Generator
) -> tuple[str, ...]:
    """Name the sites that can change sign together, if the draws show only one sign."""
    if plan.joint.plain:
        return ()
    draws = posterior.sample(rng, DRAWS)
    sites = [
        x
        for x in plan.joint.sites
        if not plan.model.latents[x].discrete and is_linear(plan.model.latents[x])
    ]
    sided = {x for x in sites if np.any(abs(draws[x].mean(0)) > FAR * draws[x].std(0))}
    counts = [len(sites), *range(1, len(sites))]
    subsets = itertools.chain(*(itertools.combinations(sites, n) for n in counts))
    trials = [(), *itertools.islice(filter(sided.intersection, subsets), MOST_TRIALS)]
    points = {
        name: np.stack([-x[0] if name in flipped else x[0] for flipped in trials])
        for name, x in draws.items()
    }
    heights = np.sum(
        [x.numpyro for x in audit.sums(points, posterior.params).values()], axis=0
    )
    high = (
        x
        for x, h in zip(trials, heights, strict=True)
        if h > heights[0] - CLEARLY_WORSE / 2
    )
    return next(filter(None, high), ())
