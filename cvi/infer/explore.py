"""Once a second mode is in sight, look until no new one turns up."""

from dataclasses import dataclass, field, replace

import numpy as np

from cvi.blocks.gaussian import Gaussian
from cvi.correct import modes
from cvi.correct.correction import Corrector
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import heights, is_large
from cvi.correct.mixture import Mode
from cvi.correct.survey import FAR, TIED, marks, weigh_mode
from cvi.correct.weights import OWN_SDS
from cvi.engine.climb import Climb
from cvi.engine.search import APART, CLEARLY_WORSE, Search
from cvi.infer.effort import count_starts
from cvi.infer.fitting import recentred
from cvi.infer.scout import FIRST_SCALES, SCOUT_WORK, SCOUTED, scout, scout_labellings
from cvi.plan.choose import Plan
from cvi.posterior.part import Draws

# The modes that may be kept, by the number of starts that a model can afford at first.
MOST_MODES = {2: 4, 4: 16, 6: 32}
# Starts in a row that must find nothing new, for each mode. If basins are alike, a mode
# then stays hidden from them once in twenty fits, and the scans must also miss it.
QUIET = 3
STRAY = 1e-3  # The share of the weights from which a far draw gets a start.


@dataclass
class Optimum:
    climb: Climb
    view: View
    marks: Draws
    log_mass: float | None = None  # As weights measure it.
    scanned: bool = False


@dataclass
class Atlas:
    """The distinct optima of a search."""

    plan: Plan
    search: Search
    corrector: Corrector
    first: View  # Whose labelling they are compared in.
    optima: list[Optimum] = field(default_factory=list)
    seen: int = 0  # Of the starts.

    def update(self) -> list[Optimum]:
        """Those that matter, from the highest."""
        search, fresh = self.search, self.search.climbs[self.seen :]
        self.seen = len(search.climbs)
        for climb in sorted(filter(search.has_ended, fresh), key=lambda x: -x.elbo):
            if climb.elbo > search.best.elbo - FAR:
                self.add(climb)
        self.optima.sort(key=lambda x: -x.climb.elbo)
        return list(filter(self.matters, self.optima))

    def add(self, climb: Climb) -> None:
        search, rng = self.search, self.search.rng
        agreeing = (search.agree(climb, x.climb) for x in self.optima)
        if self.plan.joint.plain and any(agreeing):
            return
        view = View(self.first.maps, search.inputs, climb.state.q)
        view = view.labelled(self.first.relabellings, rng)
        own = marks(view, self.first, rng)
        same = [x for x in self.optima if modes.separation(x.marks, own) < APART]
        if not same:
            self.optima.append(Optimum(climb, view, own))
        elif climb.elbo > same[0].climb.elbo + TIED:
            same[0].climb, same[0].view, same[0].marks = climb, view, own

    def matters(self, optimum: Optimum) -> bool:
        """By its ELBO or, since that may be far below its evidence, by weights."""
        best = self.optima[0]
        lag = best.climb.elbo - optimum.climb.elbo
        distance = modes.mode_distance(optimum.marks, best.marks)
        lags = best.climb.elbo - np.array([x.climb.elbo for x in self.optima])
        # Many that are each negligible may not be so together.
        if lag < TIED or modes.matters(np.exp(-lags[lags >= lag]).sum(), distance):
            return True
        if lag > FAR or is_large(optimum.view):
            return False
        share = np.exp(min(self.log_mass(optimum) - self.log_mass(best), 0))
        return bool(modes.matters(modes.MEASURED * share, distance))

    def log_mass(self, x: Optimum) -> float:
        if x.log_mass is None:
            x.log_mass = weigh_mode(
                x.view, self.first, x.marks, self.corrector
            ).log_mean
        return x.log_mass

    def scan(self, optimum: Optimum, others: list[Optimum]) -> None:
        """Add starts wherever this optimum suggests another."""
        search, view, optimum.scanned = self.search, optimum.view, True
        if not (self.plan.joint.outer.size and self.plan.bounded):
            return
        scout(search, self.plan, view)
        scout_labellings(search, view)
        self.try_guesses(strays(view, self.corrector))
        self.try_crosses(optimum, others)

    def try_crosses(self, optimum: Optimum, others: list[Optimum]) -> None:
        view = optimum.view
        means, sds = crosses(view.outer, [x.view.outer for x in others])
        most = int(np.clip(SCOUT_WORK / view.work, *SCOUTED))
        rows = np.r_[0, 1 + self.search.rng.permutation(len(means) - 1)[:most]]
        means, sds = means[rows], sds[rows]
        masses = np.nan_to_num(heights(view, means), nan=-np.inf) + np.log(sds).sum(1)
        lags = masses[0] - masses + self.search.best.elbo - optimum.climb.elbo
        hopeful = np.argsort(lags)[: np.sum(lags < CLEARLY_WORSE)]
        self.try_guesses([Gaussian(means[i], np.diag(sds[i]), 0.0) for i in hopeful])

    def try_guesses(self, guesses: list[Gaussian]) -> None:
        """Climb from each that is no known optimum, until several have led nowhere."""
        failures = 0
        for guess in guesses:
            if all(guess.separation(x.view.outer) > APART for x in self.optima):
                scale = min(FIRST_SCALES[0], guess.sd.min())
                start = replace(
                    self.first, inputs=self.search.inputs, q=self.search.best.state.q
                )
                known = len(self.optima)
                self.search.attempt(start.moved_to(guess.mean, scale))
                count = len(self.update())
                failures += len(self.optima) == known
                if failures >= QUIET or count > most_modes(self.plan):
                    return


def most_modes(plan: Plan) -> int:
    return MOST_MODES.get(count_starts(plan, None)[0], 1)


def list_modes(
    plan: Plan, search: Search, corrector: Corrector, first: View, several: bool
) -> list[Mode] | None:
    """The modes that matter, from the highest; None if they are too many.

    Random starts go on if two have been found, or there are known to be `several`.
    """
    atlas, quiet, known = Atlas(plan, search, corrector, first), 0, 0
    while len(found := atlas.update()) <= most_modes(plan):
        quiet, known = quiet * (len(found) == known), len(found)
        if fresh := next((x for x in found if not x.scanned), None):
            atlas.scan(fresh, found)
        elif (several or len(found) > 1) and quiet < QUIET * max(len(found), 2):
            search.attempt(search.start(len(search.climbs) + quiet))
            quiet += 1
        else:
            return [as_mode(search, x, found[0]) for x in found]
    return None


def as_mode(search: Search, optimum: Optimum, best: Optimum) -> Mode:
    view = recentred(replace(search, climbs=[optimum.climb]), optimum.view)
    return Mode(view, optimum.marks, best.climb.elbo - optimum.climb.elbo)


def strays(view: View, corrector: Corrector) -> list[Gaussian]:
    """The draws far from q that have much weight, from the heaviest."""
    if is_large(view):
        return []
    sample, size = corrector.first_draws(view.whole()), len(view.outer.mean)
    noise, weights = sample.points.noise[:, :size], sample.posterior.values
    (rows,) = np.nonzero((np.abs(noise).max(axis=1) > OWN_SDS) & (weights > STRAY))
    points = view.point(noise[rows[np.argsort(-weights[rows])]])
    return [view.outer._replace(mean=point) for point in points]


def crosses(own: Gaussian, others: list[Gaussian]) -> tuple[np.ndarray, np.ndarray]:
    """The means and sds of a mode, and then of others that its like would have.

    They have one entry of another mode or of the mirror image, or lie a period further.
    """
    mean, sd = np.asarray(own.mean), np.asarray(own.sd)
    found = [(mean, sd), *((2 * mean - x.mean, sd) for x in others)]
    for other in (own._replace(mean=-mean), *others):
        theirs = other.sd
        gaps = np.hypot(mean - other.mean, (sd - theirs) / 2) / np.minimum(sd, theirs)
        for taken in np.eye(len(mean), dtype=bool)[gaps > APART]:
            found.append(
                (np.where(taken, other.mean, mean), np.where(taken, theirs, sd))
            )
    means, sds = np.array(found).transpose(1, 0, 2)
    return means, sds
