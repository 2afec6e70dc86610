"""Hold the corrected draws against the other starts."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from cvi.blocks.angles import on_circles
from cvi.blocks.block import Q
from cvi.blocks.conditional import FIELD
from cvi.correct import modes
from cvi.correct.correction import FIRST_WORK, Corrector
from cvi.correct.error import Report
from cvi.correct.groups import draws_of
from cvi.correct.joint.outcome import Outcome
from cvi.correct.joint.view import MODE_DRAWS, View
from cvi.correct.joint.whole import is_large
from cvi.correct.labelling import fold
from cvi.correct.space import Draws
from cvi.correct.verdict import Modes
from cvi.correct.weights import Weights
from cvi.engine.search import APART, CLEARLY_WORSE, Search
from cvi.plan.choose import Plan

# Lags in ELBO: that no distance makes up for, and that leaves a mode a twentieth.
FAR, TIED = 30.0, 3.0


def survey_starts(
    plan: Plan,
    search: Search,
    corrector: Corrector,
    view: View,
    outcome: Outcome | None,
) -> tuple[Modes, int]:
    """Starts that end apart still agree if the draws reach from one to the other.

    Also count the rivals that differ in their family blocks, which no mixture holds.
    """
    best, blocks, rng, rivals, cut = search.best, plan.factorised, search.rng, 0, 0
    others = [c for c in search.climbs if c is not best and c.elbo > best.elbo - FAR]
    confirmed = any(search.confirms(climb, best) for climb in others)
    if view.hops:  # Starts differ in their groups' modes, and so in their ELBOs.
        confirmed |= any(
            not search.apart(c, best) for c in search.climbs if c is not best
        )
    labels = {block.name for block in plan.joint.labels.values()}
    continuous = {block.name for block in plan.joint_blocks} - labels
    for climb in filter(search.has_ended, others):
        lag, apart = best.elbo - climb.elbo, search.apart(climb, best)
        if not apart and outcome and fields_differ(view, climb.state.q):
            apart = [FIELD]
        if set(apart) - continuous:
            cut += lag < CLEARLY_WORSE / 2
        elif apart and outcome:
            other = View(view.maps, search.inputs, climb.state.q)
            other = other.labelled(view.relabellings, rng)
            mode = marks(other, view, rng)
            if view.pivots and modes.separation(marks(view, view, rng), mode) < APART:
                confirmed |= lag < CLEARLY_WORSE
                continue
            draws = describe(view, draws_of(view, outcome.part, rng))
            share, slack = mass(other, view, mode, corrector, outcome.report, lag)
            held = modes.among(mode, draws).mean()
            if held > share / slack and modes.spans(draws, mode):
                confirmed |= lag < CLEARLY_WORSE / 2
            else:
                matters = modes.matters(share, modes.mode_distance(mode, draws))
                rivals += bool(lag < TIED or matters)
    # Family blocks get no scan for other modes, so one start is no evidence for them.
    lone = len(search.climbs) == 1 and (not blocks or blocks.exact)
    confirmed = confirmed or lone or search.is_rising(best) or search.is_seconded()
    return Modes(len(search.climbs), rivals + cut, confirmed), cut


def fields_differ(view: View, other: Q) -> bool:
    """Whether two starts with the same θ have put a field of bundles in two places."""
    if view.maps.joint.plain or not len(view.outer.mean):
        return False
    ours, theirs = view.middle, replace(view, q={**view.q, FIELD: other[FIELD]}).middle
    return bool(
        np.any(
            np.abs(np.subtract(ours.mean, theirs.mean))
            > 2 * APART * np.asarray(ours.sd)
        )
    )


def marks(view: View, first: View, rng: np.random.Generator) -> Draws:
    """Draws of q that mark out its mode: of θ alone, if that decides the field's."""
    joint = view.maps.joint
    decides = joint.outer.size and joint.field and joint.plain and not view.pivots
    # `draws` needs no new program, but computes densities that are not wanted here.
    if decides or (not joint.field and MODE_DRAWS * view.work > FIRST_WORK):
        noise = rng.standard_normal((MODE_DRAWS, joint.outer.size))
        return describe(first, view.outer_values(noise))
    return describe(first, view.draws(rng, MODE_DRAWS))


def describe(first: View, draws: Draws) -> Draws:
    """Leave only what tells modes apart: no labelling, no seam, and no group's hop."""
    draws = on_circles(first.inputs.layout, fold(first.pivots, draws)[0])
    if first.hops and (field := first.maps.joint.field):
        for site, moving in field.packing.unpack(first.hops.moving).items():
            if site in draws and moving.any():
                draws[site] = np.where(moving, 1.0, draws[site])
    return draws


def weigh_mode(view: View, first: View, mode: Draws, corrector: Corrector) -> Weights:
    """Those of a mode's own draws, within the box that its marks span."""
    sample = corrector.first_draws(view.whole())
    inside = modes.among(mode, describe(first, sample.points.values))
    return Weights(np.where(inside, sample.posterior.logs, -np.inf))


def mass(
    view: View,
    first: View,
    mode: Draws,
    corrector: Corrector,
    report: Report,
    lag: float,
) -> tuple[float, float]:
    """A mode's mass beside the fit's, and the factor by which that may be too high."""
    if is_large(view) or not np.isfinite(report.log_evidence):
        return float(expit(-lag)), modes.SUGGESTED
    weights = weigh_mode(view, first, mode, corrector)
    error = np.hypot(weights.log_mean_error, report.log_evidence_error)
    slack = modes.MEASURED * np.exp(2 * min(error, 1))
    return float(np.exp(min(weights.log_mean - report.log_evidence, 0))), float(slack)
