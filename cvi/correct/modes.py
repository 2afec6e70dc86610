"""Look for modes that the corrected draws lack: other starts', and single groups'."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from cvi.correct.error import MAX_BIAS, MAX_MISSED
from cvi.correct.space import Draws
from cvi.correct.undefined import NEGLIGIBLE

SCAN, ZOOM = 48, 16  # The points on each side of a scan, and in each closer look.
MOST_PEAKS = 5  # Of a profile. If the last of them matters, there may be more.
LOOKS = 3  # They find a peak 150 times narrower than the scan's step.
PRIOR_SDS, FARTHEST = 5.0, 1e4  # A scan's reach: in prior sds, but at most in its own.
# Draws lack a mode if they give it so many times too little: where weights have
# measured its mass, and where an ELBO or a profile has only suggested it.
MEASURED, SUGGESTED = 1.5, 4.0
ONE_SD = 0.16, 0.5, 0.84  # The quantiles at a normal's mean and an sd to each side.


class Peaks(NamedTuple):
    """By peak and latent: those of its profile, from the one that q is on."""

    offset: np.ndarray
    width: np.ndarray  # An sd.
    share: np.ndarray  # Of the profile's mass.
    undefined: np.ndarray  # By latent, the share within an sd beyond where it is NaN.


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


def separation(a: Draws, b: Draws) -> float:
    """As that of two Gaussians, from quantiles, which a long tail leaves steady."""
    gaps = [0.0]
    for pair in paired(a, b):
        (low, centre, high) = np.stack(
            [np.quantile(x, ONE_SD, axis=0) for x in pair], 1
        )
        sds = (high - low) / 2 + 1e-300
        gap = np.hypot(centre[0] - centre[1], (sds[0] - sds[1]) / 2) / sds.min(axis=0)
        gaps.append(np.nan_to_num(gap).max(initial=0))
    return float(max(gaps))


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

    rest, peaks = found, []
    while len(peaks) < MOST_PEAKS:
        # The first is q's own, even if q is blurred over a valley beside it.
        top = (rest if peaks else np.where(own, found, -np.inf)).argmax(axis=0)
        basin = basin_of(found, top)
        near = (np.take_along_axis(x, top[None], 0)[0] for x in (offsets, widths))
        peak, height, close = zoom(heights, *near)
        flanks = basin & (np.abs(np.arange(len(found))[:, None] - top) > 1)
        log_mass = np.logaddexp(close, log_sum(np.where(flanks, rest, -np.inf), widths))
        log_mass = np.where(np.isfinite(rest).any(axis=0), log_mass, -np.inf)
        width = np.exp(log_mass - height) / np.sqrt(2 * np.pi)
        peaks.append((peak, width, log_mass))
        rest = np.where(basin, -np.inf, rest)
        heavy = log_mass >= peaks[0][2] + np.log(NEGLIGIBLE)
        if not np.any(heavy & np.isfinite(rest).any(axis=0)):
            break
    offset, width, log_mass = np.stack(peaks, axis=1)
    share = np.nan_to_num(softmax(log_mass, axis=0))
    return Peaks(offset, width, share, np.nan_to_num(undefined))


def zoom(
    heights: Callable[[np.ndarray], np.ndarray], peak: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The place, height and log mass of each profile's peak within three steps.

    Each closer look takes the place of the three points around the last one's highest.
    """
    log_mass, rows = np.full(len(peak), -np.inf), np.arange(ZOOM)[:, None]
    for look in range(LOOKS):
        step = 3 * step / ZOOM
        offsets = peak + (rows - (ZOOM - 1) / 2) * step
        found = heights(offsets)
        found = np.where(found < np.inf, found, -np.inf)
        top = found.argmax(axis=0).clip(1, ZOOM - 2)
        peak, height = np.take_along_axis(offsets, top[None], 0)[0], found.max(axis=0)
        counted = (np.abs(rows - top) > 1) | (look == LOOKS - 1)
        flanks = log_sum(np.where(counted, found, -np.inf), step)
        log_mass = np.logaddexp(log_mass, flanks)
    return peak, height, log_mass


def basin_of(heights: np.ndarray, top: np.ndarray) -> np.ndarray:
    """Mark the points along axis 0 that lie between the same two valleys as `top`."""
    rises = np.diff(heights, axis=0) > 0
    basins = np.cumsum(np.pad(rises[1:] & ~rises[:-1], [(2, 0), (0, 0)]), axis=0)
    return basins == np.take_along_axis(basins, top[None], 0)


def uphill(heights: np.ndarray) -> np.ndarray:
    """Mark the points along axis 0 that come before the first rise after a fall."""
    change = np.diff(heights, axis=0, prepend=heights[:1])
    fallen = np.logical_or.accumulate(change < 0, axis=0)
    return ~np.logical_or.accumulate(fallen & (change > 0), axis=0)


def log_sum(heights: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(heights + np.log(widths), axis=0)


def lacking_peaks(mean: np.ndarray, peaks: Peaks, draws: np.ndarray) -> np.ndarray:
    """By other peak and latent, whether it matters, and too few draws get halfway."""
    own, shares = mean + peaks.offset[0], peaks.share
    offsets = peaks.offset - peaks.offset[0]
    sds = np.abs(own + offsets - draws.mean(axis=0)) / draws.std(axis=0)
    beyond = [np.mean((draws - own) / x > 0.5, axis=0) for x in offsets[1:]]
    scant = np.reshape(beyond, shares[1:].shape) < shares[1:] / SUGGESTED
    return matters(shares, sds)[1:] & scant
