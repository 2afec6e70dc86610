"""The Monte Carlo error of draws, latent by latent, and the published limits on it.

Effective draws in bulk and tails, and rank R-hat, are those of Vehtari et al. (2021).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from cvi.correct.space import Draws
from cvi.devices.threads import MAX_THREADS, on_threads

ENOUGH_ESS, MAX_RHAT, TAIL = 400, 1.01, 0.05  # Vehtari et al. (2021).
MAX_K = 0.7  # Vehtari et al. (2024).
DISTINCT = 1000  # Values, so that 25 lie beyond each end of a 95% interval.
# What those effective draws leave unknown anyway: three standard errors of a mean, in
# sds, and one of the probability beyond an end of a 95% interval.
MAX_BIAS = 3 / ENOUGH_ESS**0.5
MAX_MISSED = (0.025 * 0.975 / ENOUGH_ESS) ** 0.5
CHUNK = 500_000  # The numbers that are ranked at once, which bounds the memory.
# Ranks are dear. In a larger site, so many entries are ranked for each plain measure.
SUSPECTS = 100

# By latent: each entry's effective draws, or one number for all. NaN if not measured.
EntryEss = dict[str, np.ndarray | float]


class Worst(NamedTuple):
    """The worst value of a measure, and the entry of a latent that has it."""

    value: float
    where: str = ""


class Undefined(NamedTuple):
    """Where the density is NaN, although the posterior seems to go on."""

    share: float  # Of the posterior's mass, by a cautious guess.
    point: Draws  # Values of some latents there, without an axis of draws.
    sites: tuple[str, ...] = ()  # Those whose density is NaN there.


@dataclass(frozen=True)
class Report:
    """What was measured of the fit of some latents; None where nothing was."""

    sites: tuple[str, ...]
    method: Literal["weights", "moves", "tilt", "exact", "test"]  # A test leaves q be.
    ess: Worst | None = None
    pareto_k: float | None = None
    weighed: int = 0  # The draws behind k.
    rhat: Worst | None = None
    divergent: float = 0.0  # A share of the trajectories.
    missed: Worst | None = None  # A share that weights found and chains did not.
    distinct: int | None = None
    bias: Worst | None = None  # An error that is known to remain, in posterior sds.
    undefined: Undefined | None = None
    remedy: str = ""  # If a test fails.
    log_evidence: float = np.nan
    log_evidence_error: float = np.nan
    each: EntryEss = field(default_factory=dict)  # Of which `ess` is the fewest.

    def with_ess(self, change: Callable[[Any], Any]) -> "Report":
        """Change every number of effective draws."""
        ess = self.ess and self.ess._replace(value=float(change(self.ess.value)))
        return replace(self, ess=ess, each={n: change(x) for n, x in self.each.items()})

    @property
    def heavy(self) -> bool:
        """Whether the fit rests on weights whose tail is too heavy for their number."""
        if self.pareto_k is None or self.method not in ("weights", "test"):
            return False
        return not self.pareto_k < min(1 - 1 / np.log10(self.weighed), MAX_K)

    @property
    def unmixed(self) -> bool:
        return self.rhat is not None and not self.rhat.value < MAX_RHAT

    @property
    def biased(self) -> bool:
        return self.bias is not None and not self.bias.value < MAX_BIAS

    @property
    def partial(self) -> bool:
        return self.missed is not None and self.missed.value > MAX_MISSED

    def meets(self, ess: float) -> bool:
        """Whether every limit is kept, with so many effective draws."""
        faults = self.heavy, self.unmixed, self.biased, self.partial, self.undefined
        many = self.ess is not None and self.ess.value >= ess
        varied = self.distinct is None or self.distinct >= DISTINCT
        return many and varied and not any(faults) and self.divergent < MAX_MISSED

    def is_within(self, ess: float) -> bool:
        """Whether its bias is also less than the error of so many effective draws."""
        return self.meets(ess) and not (self.bias and self.bias.value > ess**-0.5)


def entry_ess(reports: Sequence[Report], sites: Iterable[str]) -> EntryEss:
    """Of the draws that were corrected; those of `sites` that none tested are exact."""
    tested = {site for x in reports if x.method != "exact" for site in x.sites}
    found: EntryEss = {site: np.inf for site in sites if site not in tested}
    for report in reports:
        found |= report.each if report.method in ("weights", "moves") else {}
    return found


class Places(NamedTuple):
    """Some entries of a latent."""

    site: str
    shape: tuple[int, ...]
    indices: np.ndarray

    def name(self, row: int) -> str:
        return entry(self.site, self.shape, self.indices[row])

    def note(self, values: np.ndarray, found: dict[str, Any]) -> None:
        if self.site not in found:
            found[self.site] = np.full(self.shape, np.nan)
        found[self.site].flat[self.indices] = values


def columns(
    draws: Draws, suspicion: Callable[[np.ndarray], np.ndarray] | None = None
) -> Iterator[tuple[np.ndarray, Places]]:
    """The entries that vary, some at a time as rows, with their places.

    Of a large site, it gives only those that are high in some row of `suspicion`.
    """
    for site, x in draws.items():
        flat = x.reshape(len(x), -1)
        varying = np.flatnonzero((flat != flat[:1]).any(axis=0))
        if suspicion and len(varying) > 5 * SUSPECTS:
            varying = varying[suspects(flat, varying, suspicion)]
        for start in range(0, len(varying), step := max(CHUNK // len(x), 1)):
            chosen = varying[start : start + step]
            places = Places(site, x.shape[1:], chosen)
            yield np.ascontiguousarray(flat[:, chosen].T), places


@np.errstate(all="ignore")
def suspects(
    flat: np.ndarray, among: np.ndarray, suspicion: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Places among some columns; `suspicion` sees them standardised. NaN is high."""
    scores, step = [], max(CHUNK // len(flat), 1)
    for start in range(0, flat.shape[1], step):
        x = flat[:, start : start + step] - flat[:, start : start + step].mean(axis=0)
        x /= np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
        scores.append(suspicion(x))
    return np.unique(np.argsort(np.hstack(scores)[:, among])[:, -SUSPECTS:])


def slowness(x: np.ndarray, chains: int) -> np.ndarray:
    """Of x and of |x|: how far half-chains disagree, and the first autocorrelation."""
    length, found = len(x) // chains // 2, []
    for h in (x, np.abs(x)):
        means = h[: 2 * length * chains].reshape(2, length, chains, -1).mean(axis=1)
        level = means.mean(axis=(0, 1)) ** 2
        lagged = np.einsum("ij,ij->j", h[chains:], h[:-chains]) / (len(h) - chains)
        found += [means.var(axis=(0, 1)) / (1 - level), (lagged - level) / (1 - level)]
    return np.array(found)


def entry(site: str, shape: tuple[int, ...], index: int) -> str:
    place = ",".join(map(str, np.unravel_index(index, shape)))
    return f"{site}[{place}]" if shape else site


def weighted_ess(draws: Draws, weights: np.ndarray) -> tuple[Worst, EntryEss]:
    """The fewest effective draws in a bulk or tail, under weights, and each entry's.

    A function h has Var h / Σ w² (h − E h)² of them (Owen, 2013, section 9.3).
    """
    kish, found, each = 1 / np.sum(weights**2), [], {}
    for x, places in columns(
        draws, lambda x: np.array([weights**2 @ h for h in (x, -x, x * x)])
    ):
        w = weights[np.argsort(x, axis=1)]
        rank, squares = (np.cumsum(w, axis=1) - w / 2).clip(1e-12, 1 - 1e-12), w**2
        scores = ndtri(rank), *((t - TAIL) for t in (rank < TAIL, rank > 1 - TAIL))
        variances = 1, *[TAIL * (1 - TAIL)] * 2
        errors = [np.einsum("ij,ij,ij->i", squares, h, h) for h in scores]
        ess = np.min([v / e for v, e in zip(variances, errors, strict=True)], axis=0)
        found.append(Worst(float(ess.min()), places.name(int(ess.argmin()))))
        places.note(np.minimum(ess, kish), each)
    worst = min(found, default=Worst(kish))
    # A few draws that hold all of the weight give no estimate of their own error.
    return worst._replace(value=float(min(worst.value, kish))), each


def chain_error(draws: Draws, chains: int) -> tuple[Worst, Worst, EntryEss]:
    """The fewest effective draws, the largest R-hat, and each entry's effective draws.

    The chains take turns.
    """
    fewest, largest, each = [], [], {}
    chunks = columns(draws, partial(slowness, chains=chains))
    while some := list(islice(chunks, MAX_THREADS)):
        found = on_threads(lambda chunk: mixing(chunk[0], chains), some)
        for (_, places), (ess, rhat) in zip(some, found, strict=True):
            fewest.append(Worst(float(ess.min()), places.name(int(ess.argmin()))))
            largest.append(Worst(float(rhat.max()), places.name(int(rhat.argmax()))))
            places.note(ess, each)
    return min(fewest, default=Worst(1.0)), max(largest, default=Worst(np.inf)), each


@np.errstate(all="ignore")
def mixing(x: np.ndarray, chains: int) -> tuple[np.ndarray, np.ndarray]:
    """The effective draws and R-hat of each row."""
    fractions = (np.arange(count := x.shape[1]) + 5 / 8) / (count + 1 / 4)  # Blom's.
    rank, scores = ranks(x), ndtri(fractions)
    folded = ranks(np.abs(x - np.median(x, axis=1, keepdims=True)))
    ends = (fractions < TAIL)[rank], (fractions > 1 - TAIL)[rank]
    bulk, spread, *tails = (
        halves(h, chains) for h in (scores[rank], scores[folded], *ends)
    )
    times = [count / effective_sample_size(h) for h in (bulk, *tails)]
    rhat = np.maximum(gelman_rubin(bulk), gelman_rubin(spread))
    time = np.nan_to_num(np.max(times, axis=0), nan=count)
    return count / time, np.nan_to_num(rhat, nan=np.inf, posinf=np.inf)


def kurtosis(draws: Draws) -> float:
    """The largest of any latent."""
    found = [0.0]
    for x, _ in columns(draws, lambda x: np.square(x * x).mean(axis=0)[None]):
        with np.errstate(all="ignore"):
            squares = ((x - x.mean(axis=1)[:, None]) / x.std(axis=1)[:, None]) ** 2
        found.append(np.nan_to_num(squares**2).mean(axis=1).max())
    return float(max(found))


def ranks(x: np.ndarray) -> np.ndarray:
    """By row, from zero."""
    result = np.empty(x.shape, int)
    np.put_along_axis(result, np.argsort(x, axis=1), np.arange(x.shape[1]), axis=1)
    return result


def halves(x: np.ndarray, chains: int) -> np.ndarray:
    """Split each chain in two: from (entries, draws) to (halves, draws, entries)."""
    length = x.shape[1] // chains // 2
    x = x[:, : 2 * length * chains].reshape(len(x), 2, length, chains)
    x = np.ascontiguousarray(x.mT, float)  # So that each chain's transform is quick.
    return x.reshape(len(x), 2 * chains, length).transpose(1, 2, 0)


def moment_gap(draws: Draws, truth: np.ndarray, other: np.ndarray) -> Worst:
    """The most that a mean or an sd differs between two weightings, in true sds."""
    found = [Worst(0.0)]
    for x, places in columns(draws):
        x = np.clip(np.nan_to_num(x), -1e150, 1e150)
        means = x @ truth, x @ other
        sd, spread = (
            np.sqrt((x - mean[:, None]) ** 2 @ weights)
            for mean, weights in zip(means, (truth, other), strict=True)
        )
        gap = np.maximum(np.abs(means[0] - means[1]), np.abs(sd - spread))
        gap /= np.maximum(sd, 1e-150)
        found.append(Worst(float(gap.max()), places.name(int(gap.argmax()))))
    return max(found)
