"""Weigh a Gaussian field that is fenced in by bounds, which q leaves out.

Without the bounds, a grid gives the posterior of θ, and the field is exact. The weights
of such draws do little more than reject those beyond the bounds. Chains would fare
badly against so many walls.
"""

import numpy as np

from cvi.correct import grid as grids
from cvi.correct.correction import DRAWS_PER_EFFECTIVE, FIRST_DRAWS, Corrector
from cvi.correct.joint.collapsed import MAX_NODES
from cvi.correct.joint.maps import View
from cvi.correct.joint.outcome import Outcome, as_draws
from cvi.correct.space import join_draws, log_normal
from cvi.correct.weights import Sample


def is_fenced_in(view: View) -> bool:
    joint = view.maps.joint
    fenced = joint.field and joint.field.fenced and not joint.field.likelihoods
    few = 0 < joint.outer.size <= grids.MAX_SIZE
    return bool(fenced and few and not joint.members and view.lossless)


def weigh_fenced(view: View, corrector: Corrector) -> Outcome | None:
    """None if no grid holds θ, or too few draws lie within the bounds."""
    space, basis, rng = view.whole(), grids.axes_for(view.outer.root), corrector.rng
    grid = grids.Grid(view.collapsed(), corrector.watch, 1.0, basis)
    if not grid.cover(MAX_NODES):
        return None
    logs = grid.table(lambda x: x.log_density)

    def draw(count: float) -> Sample:
        outer = grid.sample(logs, rng, int(count))
        inner = rng.standard_normal((len(outer), space.size - len(basis)))
        noise, found = np.hstack([outer.points.noise, inner]), []
        for part in np.split(noise, range(space.batch, len(noise), space.batch)):
            found.append(space.evaluate(part))
            corrector.watch("weights", len(part) * space.work)
        return Sample(join_draws(found), outer.log_proposal + log_normal(inner))

    most = min(DRAWS_PER_EFFECTIVE * corrector.aim, corrector.most_stored(space))
    sample = draw(min(FIRST_DRAWS / 2, most))
    while not (report := corrector.report(space, sample)).meets(corrector.aim):
        if (
            len(sample) + 1 >= most
            or sample.posterior.ess * most / len(sample) < corrector.needed
        ):
            break
        sample += draw(min(len(sample) / 2, most - len(sample)))
    if not report.meets(corrector.needed):
        return None
    part = as_draws(view.maps.joint, sample.points.values, sample.posterior.values)
    return Outcome(part, report, sample.elbo())
