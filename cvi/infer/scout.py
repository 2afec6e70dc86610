"""Look far from the fit, for a mode that the starts missed."""

import itertools

import numpy as np

from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import Joint
from cvi.blocks.priors import Frame
from cvi.correct.joint.maps import View
from cvi.correct.joint.whole import first_space, heights, is_large
from cvi.engine.search import CLEARLY_WORSE, Search
from cvi.plan.choose import Plan

SCOUT_WORK, SCOUTED = 2e8, (8, 2048)  # A fifth of a second, and the range of points.
WIDTHS = np.array([1.0, 3, 10, 30, 100, 1000])  # For any scale that the data may have.
MAX_SIZE = 12  # In more dimensions, points that are scattered in all find nothing.
MAX_STARTS = 3  # Each costs as much as one of the search.
FAR = 6.0  # Sds from an optimum, beyond those of a typical draw.
FIRST_SCALES = 1e-3, 1e-7  # Small, so that a peak is not blurred away; less if higher.


def scout(search: Search, plan: Plan, view: View, share: float) -> None:
    """Add starts at the highest of some points that lie far from every optimum."""
    joint, size, rng = plan.joint, plan.joint.outer.size, search.rng
    if not (size and plan.bounded and search.has_ended(search.best)):
        return
    if plan.tame and (is_large(view) or not view.lossless):
        return
    space = first_space(view)
    count = int(np.clip(SCOUT_WORK / space.work, *SCOUTED))
    count = min(count, max(int(share * SCOUT_WORK / space.work), space.batch))
    gaussian, frame = view.outer, joint.frame(joint.outer, search.inputs.data)
    theta = landmarks(joint, gaussian.mean, frame)[: count // 2 + 1]
    wide, log_volume = far_and_wide(frame, count - len(theta), rng)
    # A point matters if it is nearly as high as the optimum, or may hold as much mass.
    breadth = np.maximum(log_volume - gaussian.entropy(), 0) + CLEARLY_WORSE / 2
    lone = (rng.uniform(size=len(wide)) < 0.25) | (size > MAX_SIZE)
    held = lone[:, None] & (np.arange(size) != rng.integers(size, size=(len(wide), 1)))
    allowance = np.r_[np.zeros(len(theta)), np.where(held.any(axis=1), 0, breadth)]
    theta = np.vstack([theta, np.where(held, gaussian.mean, wide)])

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
        # To ask whether a height is only rounding costs a compilation.
        sound = (i for i in hopeful if lower[i] or not view.is_lost(theta[[i]]).item())
        if (index := next(sound, None)) is None:
            return
        score[index], top = -np.inf, max(top, found[index])
        search.attempt(view.moved_to(theta[index], FIRST_SCALES[not lower[index]]))


def landmarks(joint: Joint, mean: np.ndarray, frame: Frame) -> np.ndarray:
    """The optimum, its mirror images by site, and it with entries at priors' peaks."""
    size, places = len(mean), joint.outer.unpack(np.arange(len(mean))).values()
    masks = [np.isin(np.arange(size), place) for place in places]
    masks = [True, *masks, *(a | b for a, b in itertools.combinations(masks, 2))]
    mirrored = [np.where(mask, -mean, mean) for mask in masks]
    peaks = [0 * mean, *frame.peaks]
    single = [np.where(np.eye(size, dtype=bool), peak, mean) for peak in peaks]
    points = np.vstack([mean, *mirrored, *peaks, *single])
    return points[np.sort(np.unique(points, axis=0, return_index=True)[1])]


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
