"""Look far from the fit, for a mode that the starts missed."""

import itertools
from typing import NamedTuple

import numpy as np

from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import Joint
from cvi.blocks.priors import Frame
from cvi.correct.exchange import find_relabellings, mixed_latents, swapped
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import first_space, heights, is_large
from cvi.correct.labelling import Relabelling
from cvi.devices.sharded import fetch
from cvi.engine.search import CLEARLY_WORSE, Search
from cvi.plan.choose import Plan

SCOUT_WORK, SCOUTED = 2e8, (8, 2048)  # A fifth of a second, and the range of points.
WIDTHS = np.array([1.0, 3, 10, 30, 100, 1000])  # For any scale that the data may have.
MAX_SIZE = 12  # In more dimensions, points that are scattered in all find nothing.
MAX_STARTS = 3  # Each costs as much as one of the search.
ASKED = 16  # The points whose rounding is bounded at once.
MAX_PERMUTED = 4  # Components, all 24 of whose orders are tried.
FAR = 6.0  # Sds from an optimum, beyond those of a typical draw.
CHORD = np.array([1, 2, 4, 8, 12, 16, 20, 24, 28]) / 32  # Shares of the way to a point.
SAG = 1.0  # The nats below the chord that make no valley.
FIRST_SCALES = 1e-3, 1e-7  # Small, so that a peak is not blurred away; less if higher.


class Scan(NamedTuple):
    """Points, as θ = keep · mean + offset, which suit any optimum under one prior."""

    keep: np.ndarray
    offset: np.ndarray
    log_volume: np.ndarray  # That each stands for, if it is drawn in all entries.

    @classmethod
    def of(
        cls, joint: Joint, frame: Frame, count: int, rng: np.random.Generator
    ) -> "Scan":
        keep, offset = (x[: count // 2 + 1] for x in landmarks(joint, frame))
        wide, log_volume = far_and_wide(frame, count - len(keep), rng)
        n, size = wide.shape
        lone = (rng.uniform(size=n) < 0.25) | (size > MAX_SIZE)
        held = lone[:, None] & (np.arange(size) != rng.integers(size, size=(n, 1)))
        log_volume[held.any(axis=1)] = np.nan
        return cls(
            np.vstack([keep, held]),
            np.vstack([offset, np.where(held, 0, wide)]),
            np.r_[np.full(len(keep), np.nan), log_volume],
        )

    def around(self, gaussian: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """The points, each with an allowance: a low one may yet hold much mass."""
        breadth = (
            np.maximum(self.log_volume - gaussian.entropy(), 0) + CLEARLY_WORSE / 2
        )
        return self.keep * gaussian.mean + self.offset, np.fmax(breadth, 0)


def scout(search: Search, plan: Plan, view: View, scan: Scan | None = None) -> None:
    """Add starts at the highest of some points that lie far from every optimum."""
    joint = plan.joint
    if not (joint.outer.size and plan.bounded and search.has_ended(search.best)):
        return
    if plan.tame and (is_large(view) or not view.lossless):
        return
    shared = scan is not None
    if not scan:
        count = int(np.clip(SCOUT_WORK / first_space(view).work, *SCOUTED))
        frame = joint.frame(joint.outer, search.inputs.data)
        scan = Scan.of(joint, frame, count, search.rng)
    theta, allowance = scan.around(view.outer)
    found = heights(view, theta)
    found = np.nan_to_num(found, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    score, top = found - found[0] + allowance, found[0]
    for _ in range(MAX_STARTS):
        # A q that is blurred over a higher peak does not account for it.
        lower = ~(found > top + CLEARLY_WORSE / 2)
        for climb in search.climbs:
            if not climb.joined and climb.elbo > search.best.elbo - CLEARLY_WORSE:
                other = View(view.maps, view.inputs, climb.state.q)
                score[lower & is_near(other.outer, theta)] = -np.inf
        hopeful = np.argsort(-score)[: np.sum(score > -CLEARLY_WORSE / 2)]
        hopeful = off_the_flanks(view, theta, found, hopeful)
        # To ask whether a height is only rounding costs a compilation. Many parts share
        # that, and some of them are sure to meet rounding that looks like a low peak.
        spared = lower & (not shared)
        if (index := first_sound(view, theta, hopeful, spared)) is None:
            return
        score[index], top = -np.inf, max(top, found[index])
        search.attempt(view.moved_to(theta[index], FIRST_SCALES[not lower[index]]))


def first_sound(
    view: View, theta: np.ndarray, hopeful: np.ndarray, spared: np.ndarray
) -> int | None:
    """The first of some points that is spared the question, or is not all rounding."""
    for rows in np.split(hopeful, range(ASKED, len(hopeful), ASKED)):
        if len(rows) and not spared[rows[0]]:
            rows = rows[spared[rows] | ~view.is_lost(theta[rows])]
        if len(rows):
            return int(rows[0])
    return None


def off_the_flanks(
    view: View, theta: np.ndarray, found: np.ndarray, hopeful: np.ndarray
) -> np.ndarray:
    """Drop low points on the flank of the first; all of them, if the likeliest are.

    There the density falls as a log-concave one would, and so stays above the chord.
    A valley, or a slab around a spike, would take it below.
    """
    low = hopeful[found[hopeful] < found[0] - CLEARLY_WORSE / 2]
    rows = low[: max(len(theta) // len(CHORD) // 4, MAX_STARTS)]
    if not len(rows):
        return hopeful
    between = theta[0] + CHORD[:, None, None] * (theta[rows] - theta[0])
    along = heights(view, between.reshape(-1, theta.shape[1])).reshape(-1, len(rows))
    chord = found[0] + CHORD[:, None] * (found[rows] - found[0])
    flank = np.all(along > chord - SAG, axis=0)
    return hopeful[~np.isin(hopeful, low if flank.all() else rows[flank])]


def find_labels(view: View, rng: np.random.Generator) -> tuple[Relabelling, ...]:
    if is_large(view) or not mixed_latents(view.maps.joint):
        return ()
    return find_relabellings(view.maps.joint, view.sums, view.draws(rng, 1))


def scout_labellings(search: Search, view: View) -> None:
    """Add starts at the other labellings that the priors tell apart, but allow."""
    uneven = [x for x in view.relabellings if len(set(x.classes)) > 1]
    if not (uneven and view.maps.joint.outer.size):
        return
    centre = view.whole().evaluate(np.zeros((1, view.whole().size))).values
    points = [x.apply(centre, order[None]) for x in uneven for order in crossings(x)]
    gains = np.array([view.sums(x).total for x in points]) - view.sums(centre).total
    for index in np.argsort(-gains)[: np.sum(gains > -CLEARLY_WORSE)][:MAX_STARTS]:
        values = {name: x[0] for name, x in points[index].items()}
        theta = fetch(view.maps.position(*view.resident, values))
        optima = (View(view.maps, view.inputs, x.state.q) for x in search.climbs)
        if not any(is_near(x.outer, theta[None]).item() for x in optima):
            search.attempt(view.moved_to(theta, FIRST_SCALES[0]))


def crossings(relabelling: Relabelling) -> list[np.ndarray]:
    """The orders that mix the classes, each in another way; of many, only the swaps."""
    classes = np.array(relabelling.classes)
    every = range(len(classes))
    orders = [swapped(len(classes), *x) for x in itertools.combinations(every, 2)]
    if len(classes) <= MAX_PERMUTED:
        orders = list(map(np.array, itertools.permutations(every)))
    distinct = {tuple(classes[order]): order for order in orders}
    return [order for key, order in distinct.items() if key != relabelling.classes]


def landmarks(joint: Joint, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """The optimum, its mirror images by site, and it with entries at priors' peaks."""
    size = joint.outer.size
    places, eye = joint.outer.unpack(np.arange(size)).values(), np.eye(size)
    masks = [np.isin(np.arange(size), place) for place in places]
    masks = [0, 1, *masks, *(a | b for a, b in itertools.combinations(masks, 2))]
    zero, peaks = np.zeros(size), [np.zeros(size), *frame.peaks]
    rows = [np.r_[1 - 2 * (mask + zero), zero] for mask in masks]
    rows += [np.r_[zero, peak] for peak in peaks]
    both = np.vstack([*rows, *(np.hstack([1 - eye, eye * x + 0]) for x in peaks)])
    both = both[np.sort(np.unique(both, axis=0, return_index=True)[1])]
    return both[:, :size], both[:, size:]


def far_and_wide(
    frame: Frame, n: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from wide Gaussians and the priors; give the log volume for each point."""
    loc, scale = frame.loc, frame.scale
    scales = [
        *np.outer(WIDTHS, np.ones(len(loc))),
        *[np.where(scale > 0, scale, 2)] * 2,
    ]
    locs, scales = np.array([0 * loc] * len(WIDTHS) + [loc] * 2), np.array(scales)
    part = np.arange(n) % len(locs)
    theta = locs[part] + scales[part] * rng.standard_normal((n, len(loc)))
    white = (theta[:, None] - locs) / scales
    densities = -np.sum(white**2 / 2 + np.log(scales * np.sqrt(2 * np.pi)), axis=2)
    mixed = np.logaddexp.reduce(densities, axis=1)
    return theta, -mixed - np.log(max(n, 1) / len(locs))


def is_near(gaussian: Gaussian, theta: np.ndarray) -> np.ndarray:
    white = (theta - np.asarray(gaussian.mean)) @ np.linalg.pinv(gaussian.root).T
    return np.linalg.norm(white, axis=1) < FAR + np.sqrt(theta.shape[1])
