"""From the best start to a `Fit`: correct, judge and collect."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions import ImproperUniform

from cvi.blocks.block import PARAMS, Block
from cvi.correct.blocks import assess
from cvi.correct.correction import Corrector
from cvi.correct.error import Report, entry_ess
from cvi.correct.examine import examine, locate
from cvi.correct.exchange import log_labellings
from cvi.correct.improper import find_improper
from cvi.correct.joint.collapsed import with_field_draws
from cvi.correct.joint.outcome import Outcome, as_draws
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import (
    is_closed,
    is_large,
    solved,
)
from cvi.correct.parts import any_members, parts_of
from cvi.correct.space import join_draws
from cvi.correct.survey import survey_starts
from cvi.correct.verdict import Course, Finding, Modes, amended, judge
from cvi.devices.sharded import fetch
from cvi.engine.mixtures import relabellings
from cvi.engine.search import Search
from cvi.graph.check.audit import Audit
from cvi.graph.model import Model
from cvi.infer.modes import flag_modes, keep_modes
from cvi.infer.program import Program
from cvi.infer.resume import flatten
from cvi.labels.masked import masked_states
from cvi.plan.choose import Plan
from cvi.plan.forecast import describe
from cvi.posterior.part import Part
from cvi.posterior.posterior import Posterior
from cvi.posterior.projected import Projected
from cvi.results.fit import Fit, History, Source

LABELLED_DRAWS = 128  # They weigh uneven labellings to about a tenth of a nat.
MOST_DRAWS = 4096  # Of a fit that was interrupted; as many as weights begin with.


class Appraisal(NamedTuple):
    outcome: Outcome | None
    course: Course
    reports: list[Report]
    modes: Modes


def appraise(
    plan: Plan,
    search: Search,
    corrector: Corrector,
    view: View,
    correct: bool,
    audit: Audit | None = None,
) -> Appraisal:
    """Correct the q in `view` or, if that is not wanted, only test it."""
    joint, best, reports, outcome = plan.joint, search.best, [], None
    rising, improper = search.is_rising(best), find_improper(plan, view)
    relabelled = tuple(site for x in view.pivots for site in x.relabelling.sites)
    if plan.rough:  # Weights are never sound there.
        reports.append(Report(tuple(plan.model.latents), "test"))
    elif plan.factorised and not plan.factorised.exact:
        report = assess(plan.factorised, view.inputs, fetch(view.q), corrector)
        sites, more = relabellings(search, plan.family_blocks)
        reports.append(replace(report, log_evidence=report.log_evidence + more))
        relabelled = sites + relabelled
    if is_closed(view) and not (joint.field and joint.field.likelihoods):
        outcome = solved(view) if joint.sites else None
        modes, _ = survey_starts(plan, search, corrector, view, outcome)
    elif correct and not (improper or rising or best.misled):
        outcome, modes = keep_modes(plan, search, corrector, view, audit)
    else:
        outcome, modes = flag_modes(plan, search, corrector, view, audit)
    if outcome:
        reports.append(with_labellings(view, outcome.part, outcome.report, search.rng))
    # Draws that the correction vouches for do not need a q that has converged.
    vouched = not plan.factorised and any(
        x.method in ("weights", "moves") for x in reports
    )
    settled = best.converged or vouched
    exact = search.one_step and view.lossless
    course = Course(exact, rising, settled, False, best.misled, improper)
    return Appraisal(outcome, course, reports, modes._replace(relabelled=relabelled))


def with_labellings(
    view: View, part: Part, report: Report, rng: np.random.Generator
) -> Report:
    """The evidence is that of all labellings, though the draws keep one."""
    for relabelling, *_ in view.pivots:
        draws = part.sample(rng, LABELLED_DRAWS)
        more, error = log_labellings(relabelling, view.sums, draws, rng)
        report = replace(
            report,
            log_evidence=report.log_evidence + more,
            log_evidence_error=float(np.hypot(report.log_evidence_error, error)),
        )
    return report


@dataclass(frozen=True)
class Ending:
    """A search that has ended or was stopped, and what a `Fit` needs besides."""

    program: Program
    search: Search
    audit: Audit
    source: Source
    began: float  # When the run did, by `time.monotonic`.
    notes: tuple[str, ...]
    corrector: Corrector
    caveat: str = ""

    def conclude(self, view: View, correct: bool) -> Fit:
        plan, search, corrector = self.program.plan, self.search, self.corrector
        view = self.unfolded(view)
        found = appraise(plan, search, corrector, view, correct, self.audit)
        return self.fit(view, *found)

    def cut_short(self, seconds: float) -> Fit:
        """Give q as it stands, with the draws that so many seconds allow."""
        search, joint, outcome = self.search, self.program.plan.joint, None
        view = self.unfolded(
            View(self.program.maps, search.inputs, search.best.state.q)
        )
        if not is_closed(view):
            outcome = some_draws(view, search.rng, time.monotonic() + seconds)
        elif joint.field:
            outcome = solved(view)
        course = Course(False, False, search.best.converged, interrupted=True)
        return self.fit(view, outcome, course, [], Modes())

    def unfolded(self, view: View) -> View:
        q = self.program.unfold(view.inputs, view.q)
        return view if q is view.q else replace(view, q=q)

    def parts(self, view: View, outcome: Outcome | None) -> tuple[Part, ...]:
        plan, parts = self.program.plan, []
        if plan.factorised:
            q, rng = fetch(view.q), self.search.rng
            parts += parts_of(plan.model, plan.factorised, view.inputs, q, rng)
        if outcome and (blocks := plan.projection):
            members = any_members(plan.model, blocks, view.inputs, view.q)
            return *parts, Projected(outcome.part, members)
        return (*parts, outcome.part) if outcome else tuple(parts)

    def fit(
        self,
        view: View,
        outcome: Outcome | None,
        course: Course,
        reports: list[Report],
        modes: Modes,
    ) -> Fit:
        plan, search, best = self.program.plan, self.search, self.search.best
        params = jax.device_get(dict(view.q.get(PARAMS, {})))
        posterior = Posterior(self.parts(view, outcome), params)
        witness = outcome.witness if outcome else None
        flaws = examine(self.audit, plan, posterior, witness, search.rng)
        if not best.converged or search.step_size < 1:  # Only a full step is exact.
            flaws = flaws._replace(inexact=())
        reports = [locate(x, self.audit, posterior, search.rng) for x in reports]
        names = [block.name for block in search.blocks]
        shares = dict(zip(names, best.settled_shares, strict=True))
        if outcome and outcome.elbo is not None:
            shares = with_total(shares, plan.joint_blocks, outcome.elbo)
        unknown = course.interrupted or course.improper or has_flat_prior(plan.model)
        found = judge(course, flaws, reports, modes, self.corrector.needed)
        if self.caveat and found.remedy:
            found = amended(found, [Finding(found.verdict, self.caveat)])
        log_z, error = (np.nan, np.nan) if unknown else evidence(plan, shares, reports)
        if np.isfinite(log_z):
            log_z -= masked_states(plan.model, search.inputs.data)
        return Fit(
            posterior,
            float(sum(shares.values())),
            best.converged,
            found,
            describe(plan, search.inputs, search.engine.plate, self.notes),
            history(search, self.began),
            self.source,
            flatten(fetch(best.state.q)),
            log_z,
            error,
            {} if course.interrupted else entry_ess(reports, plan.model.latents),
        )


def some_draws(view: View, rng: np.random.Generator, deadline: float) -> Outcome:
    space = with_field_draws(view, rng, False) if is_large(view) else view.whole()
    found = []
    while len(found) * space.batch < MOST_DRAWS:
        found.append(space.evaluate(rng.standard_normal((space.batch, space.size))))
        if time.monotonic() > deadline:
            break
    points = join_draws(found)
    if not (usable := np.isfinite(points.log_density)).any():
        raise KeyboardInterrupt
    joint = view.maps.joint
    part = as_draws(joint, points.values, usable / usable.sum())
    return Outcome(part, Report(joint.sites, "test"), None)


def has_flat_prior(model: Model) -> bool:
    """Whether a latent's prior is improper or masked, so that it has no constant."""
    priors = (model.factors[name] for name in model.latents)
    return any(f.kind is ImproperUniform or not f.parameters for f in priors)


def with_total(
    shares: dict[str, float], blocks: Sequence[Block], total: float
) -> dict[str, float]:
    """Replace the shares of some blocks by a better figure for their sum."""
    return shares | {block.name: 0.0 for block in blocks} | {blocks[0].name: total}


def evidence(
    plan: Plan, shares: dict[str, float], reports: list[Report]
) -> tuple[float, float]:
    """The ELBO, with each tested part's share replaced by its evidence."""
    variance = 0.0
    for report in reports:
        if report.method != "exact":
            blocks = plan.joint_blocks
            if plan.factorised and report.sites != plan.joint.sites:
                blocks = plan.factorised.blocks
            shares = with_total(shares, blocks, report.log_evidence)
            variance += report.log_evidence_error**2
    return float(sum(shares.values())), float(np.sqrt(variance))


def history(search: Search, began: float) -> History:
    best, courses = search.best, [climb.course(began) for climb in search.climbs]
    elbos, rates, seconds = map(list, zip(*courses, strict=True))
    return History(
        elbos, rates, [x is best for x in search.climbs].index(True), seconds
    )
