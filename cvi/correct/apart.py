"""Correct each of many independent parts with its share of the effort, and judge."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cvi.correct.correction import AIM, DRAWS_PER_EFFECTIVE, Corrector
from cvi.correct.error import EntryEss, Report, Worst, entry_ess
from cvi.correct.space import Space
from cvi.correct.verdict import (
    Course,
    Diagnostics,
    Flaws,
    Modes,
    judge,
    of_reading,
    severity,
)
from cvi.correct.weights import Sample, draw
from cvi.graph.host import compute
from cvi.graph.model import Data, Model
from cvi.plan.apart import Index, Parts

FIRST_DRAWS = 1.5  # For each of the aim: enough where q is good.
SPARE = 1.03  # The worst latent has a few less effective draws than the weights.
# However many parts there are, each may spend so much, and so many densities: about
# eight times what ordinary chains need.
LEAST_WORK, LEAST_DENSITIES = 2e9, 250_000
# The stored draws of a part, for each of the aim, and the numbers in all of them up to
# which it gets the most: 240 MB.
STORED, MAX_STORED = (2, 4), 30_000_000
MARGIN = 1.5  # An aim so far above a wish still meets it in the fewest stored draws.


@dataclass
class PartCorrector(Corrector):
    count: int = 1  # Of the parts.
    work: float = 0.0  # Of one part's density.

    @property
    def aim(self) -> float:
        return max(MARGIN * (self.wanted or 0), AIM)

    @property
    def budget(self) -> float:
        least = (LEAST_WORK + LEAST_DENSITIES * self.work) * self.aim / AIM
        return max(super().budget / self.count, least)

    def first_draws(self, space: Space) -> Sample:
        """If they just fall short, a few more cost less than a report of that."""
        sample = draw(space, self.rng, int(FIRST_DRAWS * AIM), self.watch)
        lacking = SPARE * self.aim / sample.posterior.ess
        return self.extend(space, sample, min(lacking, 2) * len(sample))

    def most_draws(self, space: Space) -> float:
        most = super().most_draws(space)
        return min(most, max(most / self.count, DRAWS_PER_EFFECTIVE * self.aim))

    def stored_draws(self, size: int) -> int:
        """Of each part, if all together have so many latents."""
        fewest, most = (count * self.aim for count in STORED)
        return int(np.clip(MAX_STORED / size, fewest, most))


def resampled(report: Report, weights: np.ndarray, count: int) -> Report:
    """Add the error of rounding each weight to a whole number of `count` draws."""
    if not report.ess:
        return report
    fractions = weights * count % 1
    variance = fractions @ (1 - fractions) / count**2
    distinct = report.distinct and min(
        report.distinct, int(np.minimum(weights * count, 1).sum())
    )
    report = report.with_ess(lambda ess: 1 / (1 / ess + variance))
    return replace(report, distinct=distinct)


def located(report: Report, part: Model, data: Data) -> Report:
    """Name the sites whose density is NaN, if the report has found such a place."""
    if not (found := report.undefined):
        return report
    factors = part.factors_of(report.sites)
    rows = compute([f.log_prob for f in factors], part.known(data, found.point))
    sites = (f.name for f, x in zip(factors, rows, strict=True) if not x.sum() < np.inf)
    return replace(report, undefined=found._replace(sites=tuple(dict.fromkeys(sites))))


class Findings(NamedTuple):
    """What is known of one part."""

    course: Course
    reports: list[Report]
    modes: Modes


def in_whole(parts: Parts, index: Index, report: Report) -> Report:
    """Name the entries in a part's report by their places in the whole."""

    def moved(worst: Worst | None) -> Worst | None:
        if not (worst and worst.where):
            return worst
        site, _, own = worst.where[:-1].rpartition("[")
        pairs = zip(parts.place(site, index), own.split(","), strict=True)
        entry = ",".join(i if at.start is None else str(at.start) for at, i in pairs)
        return worst._replace(where=f"{site}[{entry}]")

    names = "ess", "rhat", "missed", "bias"
    return replace(report, **{name: moved(getattr(report, name)) for name in names})


def ess_of_parts(parts: Parts, found: Mapping[Index, Findings]) -> EntryEss:
    whole = {site: np.full(x.shape, np.nan) for site, x in parts.whole.latents.items()}
    for index, findings in found.items():
        for site, ess in entry_ess(findings.reports, ()).items():
            whole[site][parts.place(site, index)] = ess
    return {**whole}


def judge_parts(
    parts: Parts, found: Mapping[Index, Findings], flaws: Flaws, ess: float
) -> Diagnostics:
    """The worst part's verdict, with the name of every part that fails."""
    verdicts = {
        index: judge(course, Flaws(), reports, modes, ess)
        for index, (course, reports, modes) in found.items()
    }
    worst = max(verdicts, key=lambda i: (severity(verdicts[i]), -verdicts[i].ess))
    failing = [index for index, x in verdicts.items() if x.verdict != "good"]
    misread = list(of_reading(flaws, []))
    methods = Counter(r.method for x in found.values() for r in x.reports)
    sentences = [f"The model is {parts.description}, each judged apart."]
    if methods["moves"] and methods["weights"]:
        sentences.append(f"{methods['moves']:,} of them needed Hamiltonian chains.")
    if mixtures := sum(len(x.modes.shares) > 1 for x in found.values()):
        sentences.append(f"{mixtures:,} of them have several modes, which are kept.")
    if len(failing) == parts.count:
        sentences.append("All of them fail.")
    elif failing:
        sentences.append(f"These fail: {listed(parts, failing)}.")
        if not misread:
            sentences.append(
                f"The other {parts.count - len(failing):,} may be trusted."
            )
    sentences.append(f"The worst is {parts.name(worst)}: {verdicts[worst].reason}")
    deciding = max([verdicts[worst], *misread], key=severity)
    return Diagnostics(
        deciding.verdict,
        " ".join([*sentences, *(x.reason for x in misread)]),
        deciding.remedy,
        max(x.pareto_k for x in verdicts.values()),
        min(x.ess for x in verdicts.values()),
    )


def listed(parts: Parts, indices: list[Index]) -> str:
    """Every one, with three or more in a row as a range."""
    order = {index: place for place, index in enumerate(parts.indices)}
    runs = groupby(enumerate(indices), lambda pair: order[pair[1]] - pair[0])
    names = ([parts.name(index) for _, index in run] for _, run in runs)
    return ", ".join(f"{x[0]} to {x[-1]}" if x[2:] else ", ".join(x) for x in names)
