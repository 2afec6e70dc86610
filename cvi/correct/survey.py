"""Hold the corrected draws against the other starts and a scan of each group."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from cvi.blocks.block import Q
from cvi.blocks.conditional import FIELD
from cvi.correct import modes
from cvi.correct.correction import Corrector
from cvi.correct.error import Report, Undefined, entry
from cvi.correct.joint.outcome import Outcome
from cvi.correct.joint.profile import Profile
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import is_large
from cvi.correct.space import Draws
from cvi.correct.undefined import NEGLIGIBLE
from cvi.correct.verdict import Modes
from cvi.correct.weights import Weights
from cvi.devices.sharded import fetch
from cvi.engine.search import APART, CLEARLY_WORSE, Search
from cvi.plan.choose import Plan

MODE_DRAWS = 256  # Their range, near ±2.8 sds, marks out a mode.
DRAWS, MAX_STORED = 2000, 10_000_000  # Of the fit, to find a share of 1%; and 80 MB.
# Lags in ELBO: that no distance makes up for, and that leaves a mode a twentieth.
FAR, TIED = 30.0, 3.0


def survey_starts(
    plan: Plan,
    search: Search,
    corrector: Corrector,
    view: View,
    outcome: Outcome | None,
) -> Modes:
    """Starts that end apart still agree if the draws reach from one to the other."""
    best, blocks, rivals = search.best, plan.factorised, 0
    others = [c for c in search.climbs if c is not best and c.elbo > best.elbo - FAR]
    confirmed = any(search.confirms(climb, best) for climb in others)
    labels = {block.name for block in plan.joint.labels.values()}
    continuous = {block.name for block in plan.joint_blocks} - labels
    for climb in filter(search.has_ended, others):
        lag, apart = best.elbo - climb.elbo, search.apart(climb, best)
        if not apart and outcome and fields_differ(view, climb.state.q):
            apart = [FIELD]
        if set(apart) - continuous:
            rivals += lag < CLEARLY_WORSE / 2
        elif apart and outcome:
            other = View(view.maps, search.inputs, climb.state.q)
            mode, draws = marks(other, search.rng), draws_of(view, outcome, search.rng)
            share, slack = mass(other, mode, corrector, outcome, lag)
            held = modes.among(mode, draws).mean()
            if held > share / slack and modes.spans(draws, mode):
                confirmed |= lag < CLEARLY_WORSE / 2
            else:
                matters = modes.matters(share, modes.mode_distance(mode, draws))
                rivals += bool(lag < TIED or matters)
    # Family blocks get no scan for other modes, so one start is no evidence for them.
    lone = len(search.climbs) == 1 and (not blocks or blocks.exact)
    return Modes(
        len(search.climbs), rivals, confirmed or lone or search.is_rising(best)
    )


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


def marks(view: View, rng: np.random.Generator) -> Draws:
    """Draws of q that mark out its mode: of θ alone, if that decides the field's."""
    if (size := len(view.outer.mean)) and view.maps.joint.plain:
        return view.outer_values(rng.standard_normal((MODE_DRAWS, size)))
    space = view.whole()
    return space.evaluate(rng.standard_normal((MODE_DRAWS, space.size))).values


def mass(
    view: View, mode: Draws, corrector: Corrector, outcome: Outcome, lag: float
) -> tuple[float, float]:
    """A mode's mass beside the fit's, and the factor by which that may be too high."""
    evidence = outcome.report.log_evidence
    if is_large(view) or not np.isfinite(evidence):
        return float(expit(-lag)), modes.SUGGESTED
    sample = corrector.first_draws(view.whole())
    inside = modes.among(mode, sample.points.values)
    weights = Weights(np.where(inside, sample.posterior.logs, -np.inf))
    error = np.hypot(weights.log_mean_error, outcome.report.log_evidence_error)
    slack = modes.MEASURED * np.exp(2 * min(error, 1))
    return float(np.exp(min(weights.log_mean - evidence, 0))), float(slack)


def draws_of(view: View, outcome: Outcome, rng: np.random.Generator) -> Draws:
    count = int(np.clip(MAX_STORED // view.whole().size, 100, DRAWS))
    return outcome.part.sample(rng, count)


def survey_groups(
    view: View, outcome: Outcome, rng: np.random.Generator
) -> tuple[tuple[str, ...], Report]:
    """Name the entries with a mode that the draws lack; report a NaN beside one."""
    field, report = view.maps.joint.field, outcome.report
    likelihoods = field.likelihoods if field else ()
    fragile = tuple(x.factor.name for x in likelihoods if not x.predictor.log_concave)
    if not (field and fragile):
        return (), report

    def profile(offsets: np.ndarray) -> Profile:
        arguments = view.inputs, view.q, view.outer.mean, np.nan_to_num(offsets)
        return fetch(view.maps.profile(*arguments))

    def heights(offsets: np.ndarray) -> np.ndarray:
        parts = np.split(offsets, len(offsets) // modes.ZOOM)
        return np.concatenate([profile(part).heights for part in parts])

    first = profile(np.zeros((modes.ZOOM, field.packing.size)))
    if not np.isfinite(first.sd).any():
        return (), report
    draws, found = draws_of(view, outcome, rng), []
    with np.errstate(all="ignore"):
        peaks = modes.scan(heights, first.sd, first.prior_centre, first.prior_sd)
        for site, place in field.packing.unpack(np.arange(len(first.sd))).items():
            restated = field.states and field.states.replaces(site)
            if draws[site].shape[1:] == place.shape and not restated:
                own, x = place.ravel(), draws[site].reshape(-1, place.size)
                mine = modes.Peaks(*(y[own] for y in peaks))
                lacking = modes.lacking_peaks(first.mean[own], mine, x)
                found += [entry(site, place.shape, i) for i in np.flatnonzero(lacking)]
    if (share := peaks.undefined.max()) >= NEGLIGIBLE and not report.undefined:
        report = replace(report, undefined=Undefined(float(share), {}, fragile))
    return tuple(found), report
