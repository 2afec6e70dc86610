"""Importance sampling in noise space, from a standard normal with long whiskers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from cvi.correct.space import Points, Space, Watch, join_draws, log_normal
from cvi.devices.threads import in_turn, on_threads

# A q that is too narrow has flat weights on its own draws, so now and then a coordinate
# is drawn from a Cauchy. These are its scale, and how many such a point has on average.
WHISKER, WHISKERS = 2.0, 0.5
# In up to so many dimensions, this share of the points comes from a round Cauchy, which
# finds the tails that lie between the axes.
HALO, MAX_HALO = 0.2, 6
OWN_SDS = 5.0  # q puts under a millionth of a coordinate's mass further out.
FAR_SDS = 15.0  # Only Cauchy draws get so far, where a density may be all rounding.
FEWEST_IN_STATE = 8  # With fewer draws, levelling would hide a tail within the state.
EVEN = 3.0  # Weights below this multiple of their mean have no tail to fit a shape to.


@dataclass(frozen=True)
class Weights:
    """Importance weights. A draw without a density has none, so see `undefined`."""

    log_ratios: np.ndarray

    @cached_property
    def logs(self) -> np.ndarray:
        return np.where(self.log_ratios < np.inf, self.log_ratios, -np.inf)

    @cached_property
    def log_mean(self) -> float:
        return float(np.logaddexp.reduce(self.logs) - np.log(len(self.logs)))

    @property
    def log_mean_error(self) -> float:
        return float(np.sqrt(max(1 / self.ess - 1 / len(self.logs), 0)))

    @cached_property
    def values(self) -> np.ndarray:
        """They sum to one."""
        if self.log_mean == -np.inf:
            return np.full(len(self.logs), 1 / len(self.logs))
        return softmax(self.logs)

    @property
    def ess(self) -> float:
        return float(1 / np.sum(self.values**2))

    @cached_property
    def pareto_k(self) -> float:
        """The shape of the tail, by the fit of Vehtari et al. (2024).

        That fit ignores scale, so on even weights it would describe their last digits.
        There Hill's estimate, from the same largest weights, takes its place.
        """
        if self.log_mean == -np.inf:
            return np.inf
        if self.values.max() * np.isfinite(self.logs).sum() < EVEN:
            top = np.sort(self.logs[np.isfinite(self.logs)])
            top = top[-1 - int(tail_length(len(top))) :]
            return float(np.mean(top - top[0]))
        logs = np.sort(self.logs - self.logs.max())
        cutoff = logs[-1 - int(np.ceil(tail_length(len(logs))))]
        cutoff = max(cutoff, np.log(np.finfo(float).tiny))
        return pareto_shape(np.exp(logs[logs > cutoff]) - np.exp(cutoff))


def tail_length(count: int) -> float:
    """How many of so many weights are their tail (Vehtari et al., 2024)."""
    return min(count / 5, 3 * count**0.5)


@np.errstate(all="ignore")
def pareto_shape(excess: np.ndarray) -> float:
    """Fit a generalised Pareto to sorted excesses (Zhang and Stephens, 2009).

    The constants and the shrinkage towards ½ are those of ArviZ's PSIS, whose import
    would add a second to every first fit.
    """
    if (n := len(excess)) < 5:
        return np.inf
    m, quartile = 30 + int(n**0.5), excess[int(n / 4 + 0.5) - 1]
    # A grid of b = −k / σ, on which the likelihood's best k has a closed form.
    b = 1 / excess[-1] + (1 - np.sqrt(m / (np.arange(m) + 0.5))) / (3 * quartile)
    k = np.log1p(-np.outer(b, excess)).mean(axis=1)
    mean_b = softmax(n * (np.log(-b / k) - k - 1)) @ b
    return float((np.log1p(-mean_b * excess).sum() + 10 * 0.5) / (n + 10))


def levelled(weights: Weights, labels: list[np.ndarray]) -> Weights:
    """Scale each heavy joint state of some labels down to the mean weight.

    Every state is drawn, so the steps between them are no tail, though they fit one.
    """
    if not labels:
        return weights
    states = np.hstack([x.reshape(len(x), -1) for x in labels])
    _, state, counts = np.unique(
        states, axis=0, return_inverse=True, return_counts=True
    )
    means = np.bincount(state.ravel(), weights.values) / counts * len(state)
    excess = np.where(counts >= FEWEST_IN_STATE, np.maximum(means, 1), 1)
    return Weights(weights.logs - np.log(excess)[state.ravel()])


def shared_ess(a: Weights, b: Weights) -> float:
    """The effective draws behind a difference of two weightings of the same draws."""
    return float(1 / max(np.sum((a.values - b.values) ** 2), 1e-12))


@dataclass(frozen=True)
class Sample:
    """Draws from the proposal, which weights make into the posterior or into q."""

    points: Points
    log_proposal: np.ndarray
    log_fitted: Callable[[np.ndarray], np.ndarray] = log_normal  # As in `Space`.

    @cached_property
    def posterior(self) -> Weights:
        return Weights(self.points.log_density - self.log_proposal)

    @cached_property
    def uncut(self) -> Weights:
        """For q."""
        return Weights(self.log_fitted(self.points.noise) - self.log_proposal)

    @cached_property
    def fitted(self) -> Weights:
        """For q, cut off where the model has no density."""
        defined = np.isfinite(self.posterior.logs)
        return Weights(np.where(defined, self.uncut.logs, -np.inf))

    @cached_property
    def near(self) -> Weights:
        """For the posterior, cut off where another mode may begin."""
        own = np.abs(self.points.noise).max(axis=1, initial=0) < OWN_SDS
        return Weights(np.where(own, self.posterior.logs, -np.inf))

    def elbo(self) -> float:
        used = np.isfinite(self.fitted.logs)
        if not used.any():
            return -np.inf
        gain = self.posterior.logs[used] - self.fitted.logs[used]
        kept = self.fitted.log_mean - self.uncut.log_mean
        return float(gain @ self.fitted.values[used] + kept)

    def __len__(self) -> int:
        return len(self.log_proposal)

    def __add__(self, other: "Sample") -> "Sample":
        both = join_draws([(x.points, x.log_proposal) for x in (self, other)])
        return Sample(*both, self.log_fitted)


def draw(space: Space, rng: np.random.Generator, n: int, watch: Watch) -> Sample:
    """Evaluate n draws from the proposal, or the few more that fill a batch."""
    batches = -(-n // space.batch)
    noise = propose(space, rng, batches * space.batch)
    # Far points share their batches, since a solver can take far longer on them.
    noise = noise[np.argsort(np.abs(noise).max(axis=1, initial=0))]
    found = (on_threads if space.threaded else in_turn)(
        space.evaluate,
        np.split(noise, batches),
        lambda _: watch("weights", space.batch * space.work),
    )
    sample = Sample(join_draws(found), log_proposal(space, noise), space.log_fitted)
    return without_lost(space, sample)


def without_lost(space: Space, sample: Sample) -> Sample:
    """Far out, terms that cancel can leave a density that is all rounding, and vast."""
    points, logs = sample.points, sample.posterior.logs
    far = np.abs(points.noise).max(axis=1, initial=0) > FAR_SDS
    (rows,) = np.nonzero(far & (logs > sample.near.log_mean))
    if not (space.is_lost and len(rows)):
        return sample
    density = points.log_density.copy()
    density[rows[space.is_lost(points.noise[rows])]] = -np.inf
    return replace(sample, points=points._replace(log_density=density))


def whisker_odds(space: Space) -> float:
    return WHISKERS / max(space.rough, 2)


def halo_odds(space: Space) -> float:
    return HALO if 1 < space.rough <= MAX_HALO else 0.0


def propose(space: Space, rng: np.random.Generator, n: int) -> np.ndarray:
    """A Latin hypercube in the rough coordinates, and the halo."""
    count = rng.binomial(1, halo_odds(space) * n % 1) + int(halo_odds(space) * n)
    level, odds = hypercube(rng, n - count, space.rough), whisker_odds(space)
    rough = ndtri((level - odds) / (1 - odds))
    wide = level <= odds
    rough[wide] = WHISKER * np.tan(np.pi * (level[wide] / odds - 0.5))
    normal = ndtri(hypercube(rng, count, space.rough + 1))
    halo = WHISKER * normal[:, 1:] / np.abs(normal[:, :1])
    rest = rng.standard_normal((n, space.size - space.rough))
    return np.hstack([np.vstack([rough, halo]), rest])


def hypercube(rng: np.random.Generator, n: int, size: int) -> np.ndarray:
    strata = rng.permuted(np.tile(np.arange(n), (size, 1)), axis=1).T
    return (strata + rng.uniform(1e-9, 1, strata.shape)) / max(n, 1)


def log_proposal(space: Space, noise: np.ndarray) -> np.ndarray:
    rough, odds = noise[:, : space.rough] ** 2, whisker_odds(space)
    normal = np.exp(-rough / 2) / np.sqrt(2 * np.pi)
    cauchy = WHISKER / np.pi / (WHISKER**2 + rough)
    mixed = np.log((1 - odds) * normal + odds * cauchy).sum(axis=1)
    if odds := halo_odds(space):
        power, squares = (space.rough + 1) / 2, WHISKER**2 + rough.sum(axis=1)
        halo = gammaln(power) + np.log(WHISKER) - power * np.log(np.pi * squares)
        mixed = np.logaddexp(np.log1p(-odds) + mixed, np.log(odds) + halo)
    return mixed + log_normal(noise[:, space.rough :])
