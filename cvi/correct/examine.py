"""Put a few of a fit's draws to NumPyro's own density."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cvi.correct.error import Report
from cvi.correct.verdict import Flaws
from cvi.graph.analyse.cost import cost
from cvi.graph.check.audit import Audit, Sums
from cvi.plan.choose import Plan
from cvi.posterior.part import Draws, Part
from cvi.posterior.posterior import Posterior

DRAWS = 4  # A misreading shows at almost any draw, and each costs two densities.
VAST = 1e7  # The numbers in one array of a density that takes about a second.
EXACT_DRAWS = 8  # Whose range spans about three sds of log p − log q.
# The range of log p − log q, in nats, that an error of about 0.02 sd in a mean gives.
DRIFT = 0.05


def examine(
    audit: Audit,
    plan: Plan,
    posterior: Posterior,
    witness: Part | None,
    rng: np.random.Generator,
) -> Flaws:
    """Refuse a model that was misread, and find what else the draws show."""
    if audit.model.summed:  # The whole model is examined, once it has its labels.
        return Flaws()
    (flaws, draws), params = find_flaws(audit, posterior, rng), posterior.params
    inexact = []
    for part in filter(None, [*exact_parts(plan, posterior), witness]):
        if found := part.with_density(rng, EXACT_DRAWS):
            held = {name: x[[0] * EXACT_DRAWS] for name, x in draws.items()}
            if not is_constant(audit(held | found[0], params), found[1]):
                inexact += part.sites
    return flaws._replace(inexact=tuple(inexact))


def find_flaws(
    audit: Audit, posterior: Posterior, rng: np.random.Generator
) -> tuple[Flaws, Draws]:
    width = cost([factor.log_prob for factor in audit.model.factors.values()]).width
    # Two are the fewest that can show a gap which varies.
    draws = posterior.sample(rng, DRAWS if width < VAST else 2)
    sums = audit(draws, posterior.params)
    outside = (name for name, x in sums.items() if not x.inside.all())
    impossible = (name for name, x in sums.items() if not np.isfinite(x.numpyro).all())
    return Flaws(tuple(outside), tuple(impossible)), draws


def exact_parts(plan: Plan, posterior: Posterior) -> Iterator[Part]:
    """The parts that should be exact: conjugate blocks, or a Gaussian field alone."""
    field, blocks = plan.joint.field, plan.factorised
    for part in posterior.parts:
        if part.sites[0] in plan.joint.sites:
            if field and field.solved:
                yield part
        elif blocks and blocks.exact:
            yield part


def is_constant(sums: dict[str, Sums], log_q: np.ndarray) -> bool:
    """Whether log p − log q is the same at every draw that is not out of range."""
    ratios = sum(x.numpyro for x in sums.values()) - log_q
    size = np.sum([x.size for x in sums.values()], axis=0)
    ratios, size = (x[np.isfinite(ratios)] for x in (ratios, size))
    rounding = 100 * np.finfo(float).eps * size.max(initial=0)
    return not ratios.size or np.ptp(ratios) < DRIFT + rounding


def locate(
    report: Report, audit: Audit, posterior: Posterior, rng: np.random.Generator
) -> Report:
    """Name the sites whose density is NaN, if the report has found such a place."""
    if not (found := report.undefined) or found.sites:
        return report
    draws = posterior.sample(rng, 1) | {
        name: x[None] for name, x in found.point.items()
    }
    sums = audit.sums(draws, posterior.params)
    sites = tuple(name for name, x in sums.items() if not x.numpyro < np.inf)
    return replace(report, undefined=found._replace(sites=sites))
