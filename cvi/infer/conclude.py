"""From the best start to a `Fit`: correct, judge and collect."""

import time
from dataclasses import dataclass

import jax
import numpy as np
from numpyro.distributions import ImproperUniform

from cvi.blocks.block import PARAMS, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.joint import OUTER
from cvi.correct.blocks import assess
from cvi.correct.correction import Corrector
from cvi.correct.error import Report
from cvi.correct.examine import examine, locate
from cvi.correct.joint.collapsed import with_field_draws
from cvi.correct.joint.maps import View
from cvi.correct.joint.outcome import Outcome, as_draws
from cvi.correct.joint.whole import (
    correct_joint,
    heights,
    is_large,
    leave_joint,
    solved,
)
from cvi.correct.parts import parts_of
from cvi.correct.space import join
from cvi.correct.survey import survey_groups, survey_starts
from cvi.correct.verdict import Course, Modes, judge
from cvi.devices.sharded import fetch
from cvi.engine.recentre import recentre
from cvi.engine.run import Search
from cvi.engine.scout import plateaus
from cvi.graph.check.audit import Audit
from cvi.infer.program import Program
from cvi.infer.resume import flatten
from cvi.plan.choose import Plan
from cvi.plan.table import Table
from cvi.posterior.part import Part
from cvi.posterior.posterior import Posterior
from cvi.results.fit import Fit, History, Source

RIDGE = 1e8  # A ratio of length to width that only rounding holds in check.
RUNAWAY = 1e12  # An unconstrained sd beyond any proper posterior's.
MOST_DRAWS = 4096  # Of a fit that was interrupted.


@dataclass(frozen=True)
class Ending:
    """A search that has ended or was stopped, and what a `Fit` needs besides."""

    program: Program
    search: Search
    audit: Audit
    source: Source
    notes: tuple[str, ...]
    corrector: Corrector

    def conclude(self, correct: bool) -> Fit:
        plan, search, corrector = self.program.plan, self.search, self.corrector
        joint, best, reports = plan.joint, search.best, []
        rising = search.is_rising(best)
        improper, view, outcome, groups = runaway(plan, best.state.q), None, None, ()
        if plan.factorised and not plan.factorised.exact:
            q = fetch(best.state.q)
            reports.append(assess(plan.factorised, search.inputs, q, corrector))
        if joint.sites:
            view = View(self.program.maps, search.inputs, best.state.q)
            improper = improper or plateaus(joint, view.outer, heights(view))
            if joint.effects and best.converged:
                centre = view.outer_values(np.zeros((1, joint.outer.size)))
                values = {name: x[0] for name, x in centre.items()}
                inputs, climb = recentre(search, joint, values)
                view = View(view.maps, inputs, climb.state.q)
            if not (joint.outer.size or (joint.field and joint.field.likelihoods)):
                outcome = solved(view)
            elif correct and not (improper or rising or best.misled):
                outcome = correct_joint(view, corrector)
            else:
                outcome = leave_joint(view, corrector)
            groups, report = survey_groups(view, outcome, search.rng)
            reports.append(report)
        # Draws that the correction vouches for do not need a q that has converged.
        vouched = not plan.factorised and reports[-1].method in ("weights", "moves")
        settled = best.converged or vouched
        course = Course(search.one_step, rising, settled, False, best.misled, improper)
        modes = survey_starts(plan, search, corrector, view, outcome)._replace(
            groups=groups
        )
        return self.fit(view, outcome, course, reports, modes)

    def cut_short(self, seconds: float) -> Fit:
        """Give q as it stands, with the draws that so many seconds allow."""
        search, joint, outcome = self.search, self.program.plan.joint, None
        view = View(self.program.maps, search.inputs, search.best.state.q)
        if joint.outer.size:
            outcome = some_draws(view, search.rng, time.monotonic() + seconds)
        elif joint.field:
            outcome = solved(view)
        course = Course(False, False, search.best.converged, interrupted=True)
        return self.fit(view, outcome, course, [], Modes())

    def block_parts(self) -> list[Part]:
        plan, search = self.program.plan, self.search
        if not plan.factorised:
            return []
        q = fetch(search.best.state.q)
        return parts_of(plan.model, plan.factorised, search.inputs, q, search.rng)

    def fit(
        self,
        view: View | None,
        outcome: Outcome | None,
        course: Course,
        reports: list[Report],
        modes: Modes,
    ) -> Fit:
        plan, search, best = self.program.plan, self.search, self.search.best
        params = dict((view or best.state).q.get(PARAMS, {}))
        parts = (*self.block_parts(), *([outcome.part] if outcome else []))
        posterior = Posterior(parts, jax.device_get(params))
        witness = outcome.witness if outcome else None
        flaws = examine(self.audit, plan, posterior, witness, search.rng)
        if not best.converged or search.step_size < 1:  # Only a full step is exact.
            flaws = flaws._replace(inexact=())
        reports = [locate(x, self.audit, posterior, search.rng) for x in reports]
        names = [block.name for block in self.program.blocks]
        shares = dict(zip(names, best.settled_shares, strict=True))
        if outcome and outcome.elbo is not None:
            shares |= {FIELD: 0.0, OUTER: outcome.elbo}
        unknown = course.interrupted or course.improper or has_flat_prior(plan)
        return Fit(
            posterior,
            float(sum(shares.values())),
            best.converged,
            judge(course, flaws, reports, modes, self.corrector.needed),
            plan.table(search.inputs) + Table((), (), self.notes),
            history(search),
            self.source,
            flatten(fetch(best.state.q)),
            *((np.nan, np.nan) if unknown else evidence(plan, shares, reports)),
        )


def some_draws(view: View, rng: np.random.Generator, deadline: float) -> Outcome:
    space = with_field_draws(view, rng, False) if is_large(view) else view.whole()
    found = []
    while len(found) * space.batch < MOST_DRAWS:
        found.append(space.evaluate(rng.standard_normal((space.batch, space.size))))
        if time.monotonic() > deadline:
            break
    points = join(found)
    if not (usable := np.isfinite(points.log_density)).any():
        raise KeyboardInterrupt
    joint = view.maps.joint
    part = as_draws(joint, points.values, usable / usable.sum())
    return Outcome(part, Report(joint.sites, "test"), None)


def has_flat_prior(plan: Plan) -> bool:
    """Whether a latent's prior is improper or masked, so that it has no constant."""
    priors = (plan.model.factors[name] for name in plan.model.latents)
    return any(f.kind is ImproperUniform or not f.parameters for f in priors)


def evidence(
    plan: Plan, shares: dict[str, float], reports: list[Report]
) -> tuple[float, float]:
    """The ELBO, with each tested part's share replaced by its evidence."""
    shares, variance = dict(shares), 0.0
    for report in reports:
        if report.method != "exact":
            blocks = plan.joint_blocks
            if plan.factorised and report.sites != plan.joint.sites:
                blocks = plan.factorised.blocks
            shares |= {block.name: 0.0 for block in blocks}
            shares[blocks[0].name] = report.log_evidence
            variance += report.log_evidence_error**2
    return float(sum(shares.values())), float(np.sqrt(variance))


def history(search: Search) -> History:
    best = search.best
    return History(
        [np.array(climb.elbos) for climb in search.climbs],
        [np.array(climb.rates) for climb in search.climbs],
        kept=[climb is best for climb in search.climbs].index(True),
    )


def runaway(plan: Plan, q: Q) -> tuple[str, ...]:
    """Name the outer latents that are, or lie along a ridge that is, without bound."""
    if OUTER not in q:
        return ()
    root = np.asarray(q[OUTER].root)
    sd = np.abs(root).max(axis=1)
    axes, lengths, _ = np.linalg.svd(np.nan_to_num(root / sd[:, None]))
    ridge = (lengths[-1] < lengths[0] / RIDGE) & (np.abs(axes[:, -1]) > 0.01)
    flags = plan.joint.outer.unpack(ridge | ~(sd < RUNAWAY))
    return tuple(name for name, flag in flags.items() if flag.any())
