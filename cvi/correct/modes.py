"""Look for modes that the corrected draws lack: other starts', and single groups'."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cvi.correct.error import MAX_BIAS, MAX_MISSED
from cvi.correct.space import Draws

SCAN, ZOOM = 48, 16  # The points on each side of a scan, and in each closer look.
PRIOR_SDS, FARTHEST = 5.0, 1e4  # A scan's reach: in prior sds, but at most in its own.
# Draws lack a mode if they give it so many times too little: where weights have
# measured its mass, and where an ELBO or a profile has only suggested it.
MEASURED, SUGGESTED = 1.5, 4.0


class Peaks(NamedTuple):
    """By latent: the highest peak of its profile other than the one that q is on."""

    offset: np.ndarray
    share: np.ndarray  # Of the profile's mass.
    undefined: np.ndarray  # The share within an sd beyond where it turns NaN.


def matters(share: np.ndarray | float, sds: np.ndarray | float) -> np.ndarray:
    """Whether such a mass moves an interval or a mean, or else doubles a variance."""
    shift = share * sds
    return np.greater(share, MAX_MISSED) | (shift > MAX_BIAS) | (shift * sds > 1)


def among(mode: Draws, draws: Draws) -> np.ndarray:
    """Which draws lie in the box that a mode's own draws mark out."""
    inside = []
    for x, y in paired(mode, draws):
        low, high = np.nanmin(x, axis=0), np.nanmax(x, axis=0)
        inside.append(
            np.all(np.abs(y - (low + high) / 2) <= 0.75 * (high - low), axis=1)
        )
    return np.all(inside, axis=0)


def spans(draws: Draws, mode: Draws) -> bool:
    """Whether draws reach across a mode, as those of a spike do not across a slab."""
    return all(
        np.all(np.mean((x >= y.min(axis=0)) & (x <= y.max(axis=0)), axis=0) > 0.5)
        for x, y in paired(mode, draws)
    )


def mode_distance(mode: Draws, draws: Draws) -> float:
    """Of a mode's draws from the others' mean, in their sds, for the farthest entry."""
    squares = (
        np.nanmean((x - y.mean(axis=0)) ** 2, axis=0) / (y.var(axis=0) + 1e-300)
        for x, y in paired(mode, draws)
    )
    return float(np.sqrt(max(x.max(initial=0) for x in squares)))


def paired(mode: Draws, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """By site, the entries that vary within the mode."""
    for site, x in mode.items():
        x, y = (z.reshape(len(z), -1) for z in (x, draws[site]))
        varying = (x != x[:1]).any(axis=0)
        yield x[:, varying], y[:, varying]


def scan(
    heights: Callable[[np.ndarray], np.ndarray],
    sd: np.ndarray,
    prior_centre: np.ndarray,
    prior_sd: np.ndarray,
) -> Peaks:
    """Follow many profiles over their priors' ranges, in ever longer steps."""
    reach = np.nan_to_num(np.abs(prior_centre) + PRIOR_SDS * prior_sd, nan=np.inf)
    extent = np.arcsinh(np.minimum(reach / sd, FARTHEST) / 2)
    offsets = 2 * sd * np.sinh(np.outer(np.linspace(-1, 1, 2 * SCAN), extent))
    found = heights(offsets)
    nan, found = np.isnan(found), np.where(found < np.inf, found, -np.inf)
    # From the mean the profile rises to q's own peak, and then falls to a valley.
    own = np.vstack([uphill(found[:SCAN][::-1])[::-1], uphill(found[SCAN:])])
    widths = np.gradient(offsets, axis=0)
    log_own = log_sum(np.where(own, found, -np.inf), widths)
    rim = own & (np.roll(nan, 1, axis=0) | np.roll(nan, -1, axis=0))
    rim[[0, -1]] = False
    undefined = np.exp(log_sum(np.where(rim, found, -np.inf), sd) - log_own)

    found = np.where(own, -np.inf, found)
    exists = np.isfinite(found).any(axis=0)
    for _ in range(3):
        best = found.argmax(axis=0)[None]
        peak, width = (np.take_along_axis(x, best, 0)[0] for x in (offsets, widths))
        coarse = log_sum(found, widths)
        offsets = peak + np.outer(np.linspace(-1, 1, ZOOM), np.maximum(width, 3 * sd))
        found, widths = heights(offsets), np.gradient(offsets, axis=0)
        found = np.where(found < np.inf, found, -np.inf)
    share = 1 / (1 + np.exp(log_own - np.fmax(coarse, log_sum(found, widths))))
    return Peaks(peak, np.nan_to_num(share * exists), np.nan_to_num(undefined))


def uphill(heights: np.ndarray) -> np.ndarray:
    """Mark the points along axis 0 that come before the first rise after a fall."""
    change = np.diff(heights, axis=0, prepend=heights[:1])
    fallen = np.logical_or.accumulate(change < 0, axis=0)
    return ~np.logical_or.accumulate(fallen & (change > 0), axis=0)


def log_sum(heights: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(heights + np.log(widths), axis=0)


def lacking_peaks(mean: np.ndarray, peaks: Peaks, draws: np.ndarray) -> np.ndarray:
    """By latent, whether another peak matters, and too few draws get halfway to it."""
    sds = np.abs(mean + peaks.offset - draws.mean(axis=0)) / draws.std(axis=0)
    beyond = np.mean((draws - mean) / peaks.offset > 0.5, axis=0)
    return matters(peaks.share, sds) & (beyond < peaks.share / SUGGESTED)
