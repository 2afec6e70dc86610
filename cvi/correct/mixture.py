"""Correct several modes apart, and weigh each by its evidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from cvi.correct.cells import Chart, divide
from cvi.correct.correction import MAX_STORED, Corrector
from cvi.correct.error import Report, Worst
from cvi.correct.groups import Corrected, correct_groups, draws_of
from cvi.correct.joint.outcome import Outcome
from cvi.correct.joint.view import View
from cvi.correct.labelling import fold
from cvi.correct.modes import matters, mode_distance
from cvi.correct.space import Draws, join_draws
from cvi.correct.survey import TIED, describe
from cvi.posterior.particles import Particles

# Heavy modes that miss their limits, after which no more are corrected.
MOST_FAILURES = 2
DRAWS = 4  # For each of the aim, of a mode that is held as Gaussians.
FEWEST_DRAWS = 100  # Of a mode, however large.


class Mode(NamedTuple):
    view: View
    marks: Draws  # As `survey.describe` gives them.
    lag: float  # Of its ELBO, behind the best.


def correct_modes(
    modes: Sequence[Mode], corrector: Corrector
) -> tuple[Corrected, tuple[float, ...]] | None:
    """The mixture and its shares; None if too many modes fail for it to be of use."""
    first, found, views = modes[0].view, [], [mode.view for mode in modes]
    if len(modes) > 1:
        relabellings = [pivot.relabelling for pivot in first.pivots]
        chart = Chart.of(first.maps.joint.model, list(modes[0].marks), relabellings)
        cells = divide(
            chart, [x.marks for x in modes], -np.array([x.lag for x in modes])
        )
        views = [replace(x, cell=cell) for x, cell in zip(views, cells, strict=True)]
    for view in views:
        heavy = (x for x, mode in zip(found, modes, strict=False) if mode.lag < TIED)
        if sum(not is_sound(x.outcome.report) for x in heavy) >= MOST_FAILURES:
            return None
        found.append(correct_groups(view, corrector))
    if not np.isfinite([x.outcome.report.log_evidence for x in found]).all():
        return None
    stored = (as_particles(x.outcome, corrector, len(modes)) for x in found)
    parts, reports = zip(*stored, strict=True)
    shares = softmax([report.log_evidence for report in reports])
    weights = [share * x.weights for share, x in zip(shares, parts, strict=True)]
    values = fold(first.pivots, join_draws([x.values for x in parts]))[0]
    part = Particles(np.concatenate(weights), values)
    draws = describe(first, draws_of(first, part, corrector.rng))
    report = mixed(reports, np.array([mode_distance(x.marks, draws) for x in modes]))
    elbos = [x.outcome.elbo for x in found if x.outcome.elbo is not None]
    elbo = float(logsumexp(elbos)) if elbos else None
    outcome = Outcome(part, report, elbo)
    lacking = tuple(dict.fromkeys(name for x in found for name in x.lacking))
    hopping = tuple(dict.fromkeys(name for x in found for name in x.hopping))
    return Corrected(first, outcome, lacking, hopping), tuple(shares)


def is_sound(report: Report) -> bool:
    """Whether it keeps every limit but that on the number of effective draws."""
    return report.meets(0)


def as_particles(
    outcome: Outcome, corrector: Corrector, modes: int
) -> tuple[Particles, Report]:
    """Draw from a mode that is held as Gaussians, or in too many draws."""
    part, report, rng = outcome.part, outcome.report, corrector.rng
    size = sum(x.size for x in part.sample(rng, 1).values())
    most = max(MAX_STORED // (size * modes), FEWEST_DRAWS)
    if isinstance(part, Particles) and not part.layout:
        if len(part.weights) <= most:
            return part, report
        count = int(most)
    else:
        count = int(min(DRAWS * corrector.aim, most))
    report = replace(
        report.with_ess(lambda ess: 1 / (1 / ess + 1 / count)),
        distinct=min(report.distinct or np.inf, count * modes),
    )
    return Particles(np.full(count, 1 / count), part.sample(rng, count)), report


def mixed(reports: Sequence[Report], distances: np.ndarray) -> Report:
    """The report of the worst mode that matters, with the error of the whole.

    For a function of unit variance, the modes' own errors add up to at most the largest
    w / ess. The errors of their evidences add most to the indicator of one mode.
    """
    logs, errors = np.array([(x.log_evidence, x.log_evidence_error) for x in reports]).T
    shares = softmax(logs)
    counts = np.array([x.ess.value if x.ess else 0.0 for x in reports])
    within = shares / np.maximum(counts, 1)
    weighing = share_errors(shares, errors) ** 2 / np.maximum(
        shares * (1 - shares), 1e-300
    )
    where = (reports[within.argmax()].ess or Worst(0.0)).where

    def each(site: str) -> np.ndarray:
        own = np.stack([np.maximum(x.each[site], 1) for x in reports], axis=-1)
        return 1 / (np.max(shares / own, axis=-1) + weighing.max())

    measured = (n for n in reports[0].each if all(n in x.each for x in reports))
    faulty = ~np.array([is_sound(x) for x in reports])
    faulty &= matters(faulty @ (shares * np.exp(2 * errors.clip(max=10))), distances)
    return replace(
        reports[int(np.argmax(faulty + shares))],
        ess=Worst(float(1 / (within.max() + weighing.max())), where),
        each={site: each(site) for site in measured},
        log_evidence=float(logsumexp(logs)),
        log_evidence_error=float(np.linalg.norm(shares * errors)),
    )


def share_errors(shares: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The standard errors of a softmax, from those of its arguments."""
    return np.linalg.norm((np.diag(shares) - np.outer(shares, shares)) * errors, axis=1)
