"""Hold the corrected draws against the other starts, and against a scan of each group."""

from dataclasses import replace

import numpy as np

from cvi.correct import modes
from cvi.correct.error import Report, Undefined, entry
from cvi.correct.space import Draws
from cvi.correct.undefined import NEGLIGIBLE
from cvi.correct.verdict import Modes
from cvi.devices.sharded import fetch
from cvi.engine.run import Climb, Search
from cvi.infer.maps import View
from cvi.infer.outcome import Outcome
from cvi.plan.choose import Plan

MODE_DRAWS, DRAWS, MAX_STORED = 256, 2000, 10_000_000
HOPELESS = 30.0  # A lag in nats that no distance makes up for.


def survey_starts(
    plan: Plan, search: Search, view: View | None, outcome: Outcome | None
) -> Modes:
    """Starts that end apart on one ridge agree, if the draws reach from one to the other."""
    best, blocks = search.best, plan.factorised
    others = [
        c for c in search.climbs if c is not best and c.elbo > best.elbo - HOPELESS
    ]
    confirmed = any(search.confirms(c, best) for c in others)
    rivals = 0
    for climb in others:
        if not climb.converged:
            continue
        lag = best.elbo - climb.elbo
        apart = search.apart(climb, best)
        if set(apart) - {b.name for b in plan.joint_blocks}:
            rivals += lag < modes.NEAR
        elif apart and view and outcome:
            lacking = is_lacking(search, view, climb, outcome, lag)
            rivals += lacking
            confirmed |= not lacking and lag < modes.NEAR
    # Family blocks get no scan for other modes, so one start is no evidence for them.
    lone = len(search.climbs) == 1 and (not blocks or blocks.unique)
    return Modes(len(search.climbs), rivals, confirmed or lone or not best.converged)


def is_lacking(
    search: Search, view: View, climb: Climb, outcome: Outcome, lag: float
) -> bool:
    other, rng = View(view.maps, search.inputs, climb.state.q), search.rng
    if size := len(other.outer.mean):
        mode = other.outer_values(rng.standard_normal((MODE_DRAWS, size)))
    else:
        space = other.whole()
        mode = space.evaluate(rng.standard_normal((MODE_DRAWS, space.size))).values
    evidence, elbo = outcome.report.log_evidence, outcome.elbo
    slack = np.nan_to_num(evidence - elbo).clip(0) if elbo else 0.0
    return modes.is_lacking(mode, draws_of(view, outcome, rng), lag, -lag - slack)


def draws_of(view: View, outcome: Outcome, rng: np.random.Generator) -> Draws:
    count = int(np.clip(MAX_STORED // view.whole().size, 100, DRAWS))
    return outcome.part.sample(rng, count)


def survey_groups(
    view: View, outcome: Outcome, rng: np.random.Generator
) -> tuple[tuple[str, ...], Report]:
    """Name the entries with a mode that the draws lack, and report any NaN beside one."""
    field, report = view.maps.joint.field, outcome.report
    likelihoods = field.likelihoods if field else ()
    fragile = tuple(x.factor.name for x in likelihoods if not x.predictor.log_concave)
    if not (field and fragile):
        return (), report

    def profile(offsets: np.ndarray):  # noqa: ANN202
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
            if draws[site].shape[1:] == place.shape:
                own, x = place.ravel(), draws[site].reshape(-1, place.size)
                mine = modes.Peaks(*(y[own] for y in peaks))
                lacking = modes.lacking_peaks(first.mean[own], mine, x)
                found += [entry(site, place.shape, i) for i in np.flatnonzero(lacking)]
    if (share := peaks.undefined.max()) >= NEGLIGIBLE and not report.undefined:
        report = replace(report, undefined=Undefined(float(share), {}, fragile))
    return tuple(found), report
