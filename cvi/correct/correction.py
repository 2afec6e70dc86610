"""Weights first; then moves, if the weights do not suffice."""

from dataclasses import dataclass, replace

import numpy as np

from cvi.correct.chains import CHAINS
from cvi.correct.error import (
    DISTINCT,
    ENOUGH_ESS,
    Report,
    Worst,
    moment_gap,
    weighted_ess,
)
from cvi.correct.moves import run_chains, starts, unvisited
from cvi.correct.record import capacity
from cvi.correct.space import Draws, Space, Watch
from cvi.correct.undefined import behind_weights
from cvi.correct.weights import Sample, draw, levelled, shared_ess

# The worst of many latents is off by over three standard errors, so by default the
# correction aims well above the effective draws that the verdict asks for.
AIM = 1000
# Work is counted in additions, of which a core does about 10⁹ in a second.
FIRST_WORK = 3e8  # For the first draws: less time than a compilation takes.
# The most of them, four for each of the aim; and the fewest, which give k a tail of 13.
FIRST_DRAWS, FEWEST_DRAWS = 4096, 64
BUDGET = 2e11  # For the default aim, and in proportion for a higher one.
DRAWS_PER_EFFECTIVE = 24  # The most that weights may take, which moves need as well.
FEWEST_GRADIENTS = 6000  # With fewer, chains cannot give the verdict what it needs.
USUAL_GRADIENTS = 40_000  # Chains that have begun may take what many latents need.
MAX_STORED = 20_000_000  # The numbers in all weighted draws: 160 MB.
USABLE_ESS = 50  # With fewer effective draws, q itself is the better guess.


@dataclass
class Corrector:
    """The correction of some sites, to so many effective draws."""

    sites: tuple[str, ...]
    wanted: int | None  # Effective draws, if not the default.
    rng: np.random.Generator
    show: Watch  # Hears the share of the budget that has been spent.
    spent: float = 0.0

    @property
    def needed(self) -> float:
        """The effective draws that the verdict asks for."""
        return max(self.wanted or 0, ENOUGH_ESS)

    @property
    def aim(self) -> float:
        return max(self.wanted or 0, AIM)

    @property
    def budget(self) -> float:
        return BUDGET * self.aim / AIM

    def watch(self, stage: str, work: float) -> None:
        self.spent += work
        self.show(stage, min(self.spent / self.budget, 1))

    def first_draws(self, space: Space) -> Sample:
        """As many as cost little, and at least enough to tell how good q is."""
        count = min(FIRST_WORK / space.work, MAX_STORED / 10 / space.stored)
        count = int(np.clip(count, FEWEST_DRAWS, FIRST_DRAWS))
        return draw(space, self.rng, count, self.watch)

    def extend(self, space: Space, sample: Sample, count: float) -> Sample:
        if (lacking := int(count) - len(sample)) <= 0:
            return sample
        return sample + draw(space, self.rng, lacking, self.watch)

    def most_stored(self, space: Space) -> float:
        return MAX_STORED / space.stored * self.aim / AIM

    def most_draws(self, space: Space) -> float:
        stored = self.most_stored(space)
        # Where a draw costs next to nothing, many are quicker than a compilation.
        free = min(FIRST_WORK / space.work, stored / 50)
        return min(
            max(DRAWS_PER_EFFECTIVE * self.aim, free), self.budget / space.work, stored
        )

    def weigh(self, space: Space, sample: Sample) -> tuple[Sample, Report]:
        """Add draws for as long as the aim looks to be within their reach."""
        most = self.most_draws(space)
        most = min(most, max(self.budget / 20 / space.work, 2 * self.aim))
        while True:
            report = self.report(space, sample)
            assert report.ess
            needed = len(sample) * self.aim / report.ess.value
            # The whiskers bound most weights, as more draws would show.
            if report.heavy:
                needed = max(needed, 0.75 * min(most, DRAWS_PER_EFFECTIVE * self.aim))
            if not len(sample) < needed < most:
                return sample, report
            # By stages, since few draws flatter their weights.
            count = min(1.2 * needed, 4 * len(sample), most) + 1
            sample = self.extend(space, sample, count)

    def report(self, space: Space, sample: Sample) -> Report:
        weights = sample.posterior
        used = weights.values > 0
        values = sample.points.take(used).values
        ess, each = weighted_ess(values, weights.values[used])
        return Report(
            self.sites,
            "weights",
            ess,
            levelled(weights, [sample.points.values[x] for x in space.labels]).pareto_k,
            len(sample),
            distinct=int(np.minimum(weights.values * 20 * DISTINCT, 1).sum()),
            undefined=behind_weights(space, sample),
            log_evidence=weights.log_mean,
            log_evidence_error=weights.log_mean_error,
            each=each,
        )

    def test(self, space: Space, sample: Sample) -> Report:
        """Judge q as it is, by how far the weights would move its means and sds.

        Both weightings share their draws, so the effective number is that of the
        difference: the nearer q is, the fewer draws show it.
        """
        report = self.report(space, sample)
        truth, fitted = sample.posterior.values, sample.fitted.values
        assert report.ess
        gap = moment_gap(sample.points.values, truth, fitted)
        ess = max(report.ess.value, shared_ess(sample.posterior, sample.fitted))
        ess = Worst(float(ess), gap.where or report.ess.where)
        remedy = "Let the fit be corrected, with correct=True."
        return replace(
            report, method="test", ess=ess, bias=gap, distinct=None, remedy=remedy
        )

    def for_chains(self, work: float) -> float:
        """Their budget, which grows with a gradient's work, as that of NUTS would."""
        return self.budget * max(USUAL_GRADIENTS * work / BUDGET, 1)

    def can_move(self, size: int, work: float) -> bool:
        """Whether chains fit in memory and the budget, if a gradient takes `work`."""
        return capacity(size) >= 2 * DISTINCT and FEWEST_GRADIENTS * work < self.budget

    def move(
        self, space: Space, sample: Sample, report: Report
    ) -> tuple[Draws, Report]:
        noise = starts(sample, CHAINS, self.rng)
        left = max(
            self.for_chains(space.work) - self.spent, FEWEST_GRADIENTS * space.work
        )
        draws, report = run_chains(
            space, noise, report, self.aim, left, self.rng, self.watch
        )
        return draws, replace(
            report, missed=unvisited(sample, draws, report.log_evidence)
        )

    def salvage(self, space: Space, sample: Sample) -> Sample:
        """Spend what weights may, if that can give the verdict its effective draws."""
        most = self.most_draws(space)
        hopeful = sample.posterior.ess * most / len(sample) > self.needed
        return self.extend(space, sample, most) if hopeful else sample

    def weights(self, sample: Sample, report: Report) -> np.ndarray:
        """Those of the posterior, unless q is to be returned or they are useless."""
        usable = report.method == "weights" and sample.posterior.ess > USABLE_ESS
        return (sample.posterior if usable else sample.fitted).values
