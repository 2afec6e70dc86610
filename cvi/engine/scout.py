"""Look far from the fit, for a mode that the starts missed or a tail without end."""

import itertools
from collections.abc import Callable

import jax
import numpy as np
from numpyro.distributions import ImproperUniform
from scipy.special import logsumexp

from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER, Joint
from cvi.blocks.priors import Frame
from cvi.engine.run import CLEARLY_WORSE, Search
from cvi.graph.analyse.cost import is_bounded

Height = Callable[[np.ndarray], np.ndarray]  # The log density of each θ, roughly.

SPREADS = np.array([1.0, 3, 10, 30, 100, 1000])
MAX_SIZE = 12  # In more dimensions, points that are scattered in all find nothing.
MAX_STARTS = 3
FAR = 6.0  # Sds from an optimum, beyond those of a typical draw.
FIRST_SCALES = 1e-3, 1e-7  # Small, so that a peak is not blurred away; less if higher.


def scout(
    search: Search, joint: Joint, height: Height, is_lost: Height, count: int
) -> None:
    """Add starts at the highest of some points that lie far from every optimum.

    `is_lost` marks heights that are only rounding. It costs a compilation, so it is
    asked only of points above the optimum.
    """
    size, rows = joint.outer.size, [f.log_prob for f in joint.model.factors.values()]
    if not (
        size and is_bounded(rows) and search.climbs and search.has_ended(search.best)
    ):
        return
    q, rng = search.best.state.q, search.rng
    gaussian, frame = jax.device_get(q[OUTER]), joint.frame(search.inputs.data)
    theta = landmarks(joint, gaussian.mean, frame)[: count // 2 + 1]
    wide, log_volume = scatter(frame, count - len(theta), rng)
    # A point matters if it is nearly as high as the optimum, or may hold as much mass.
    breadth = np.maximum(log_volume - gaussian.entropy(), 0) + CLEARLY_WORSE / 2
    lone = (rng.uniform(size=len(wide)) < 0.25) | (size > MAX_SIZE)
    held = lone[:, None] & (np.arange(size) != rng.integers(size, size=(len(wide), 1)))
    allowance = np.r_[np.zeros(len(theta)), np.where(held.any(axis=1), 0, breadth)]
    theta = np.vstack([theta, np.where(held, gaussian.mean, wide)])

    found = np.nan_to_num(height(theta), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    score, top = found - found[0] + allowance, found[0]
    for _ in range(MAX_STARTS):
        # A q that is blurred over a higher peak does not account for it.
        lower = ~(found > top + CLEARLY_WORSE / 2)
        for climb in search.climbs:
            if climb.elbo > search.best.elbo - CLEARLY_WORSE:
                score[lower & is_near(climb.state.q[OUTER], theta)] = -np.inf
        hopeful = np.argsort(-score)[: np.sum(score > -CLEARLY_WORSE / 2)]
        sound = (i for i in hopeful if lower[i] or not is_lost(theta[[i]]).item())
        if (index := next(sound, None)) is None:
            return
        score[index], top = -np.inf, max(top, found[index])
        scale = FIRST_SCALES[not lower[index]]
        root, log_det = scale * np.eye(size), np.array(size * np.log(scale))
        search.attempt({**q, OUTER: Gaussian(theta[index], root, log_det)})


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


def scatter(
    frame: Frame, n: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from wide Gaussians and the priors; give the log volume for each point."""
    loc, scale = frame.loc, frame.scale
    scales = [
        *np.outer(SPREADS, np.ones(len(loc))),
        *[np.where(scale > 0, scale, 2)] * 2,
    ]
    locs, scales = np.array([0 * loc] * len(SPREADS) + [loc] * 2), np.array(scales)
    part = np.arange(n) % len(locs)
    theta = locs[part] + scales[part] * rng.standard_normal((n, len(loc)))
    white = (theta[:, None] - locs) / scales
    densities = -np.sum(white**2 / 2 + np.log(scales * np.sqrt(2 * np.pi)), axis=2)
    return theta, -logsumexp(densities, axis=1) - np.log(max(n, 1) / len(locs))


def is_near(gaussian: Gaussian, theta: np.ndarray) -> np.ndarray:
    white = (theta - np.asarray(gaussian.mean)) @ np.linalg.pinv(gaussian.root).T
    return np.linalg.norm(white, axis=1) < FAR + np.sqrt(theta.shape[1])


def plateaus(joint: Joint, gaussian: Gaussian, height: Height) -> tuple[str, ...]:
    """Name outer latents with a flat prior along which the density stops falling."""
    model, places = joint.model, joint.outer.unpack(np.arange(joint.outer.size))
    axes = [
        (name, index)
        for name, indices in places.items()
        if model.factors[name].kind is ImproperUniform
        for index in indices.ravel()
    ]
    if not axes or not is_bounded([f.log_prob for f in model.factors.values()]):
        return ()
    steps = np.diag(np.abs(gaussian.root).max(axis=1))[[index for _, index in axes]]
    theta = gaussian.mean + np.concatenate([r * steps for r in (1e3, -1e3, 1e6, -1e6)])
    near, far = height(theta).reshape(2, 2, -1)
    # A density must fall faster than 1 / x to have an integral.
    level = np.isfinite(far) & (far > near - np.log(1e3))
    flagged = zip(axes, level.any(axis=0), strict=True)
    return tuple(dict.fromkeys(name for (name, _), flag in flagged if flag))
