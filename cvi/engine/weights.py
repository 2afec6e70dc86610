"""Importance weights, and what they say about a fit."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpyro.infer.importance import _psis_khat

SOUND_K = 0.7
STRICT_K, MANY = 0.5, 10  # For the variances of a site with this many entries.
TAME = 3.0  # Weights below this multiple of their mean have no tail to fit: k is 0.
NEGLIGIBLE = 5e-4  # Nor have weights of which none exceeds this share.
EVEN = 0.97  # Nor have weights that keep this share of their draws effective.
FAIR, MINOR = 0.7, 0.02  # Or this share, if no single weight exceeds the second.
TAIL_ESS = 100  # With more effective draws than this, a variance is taken as known.

NEGLIGIBLE_MASS = 1e-3  # Less than this moves no end of a 95% interval by 0.02 sd.


@dataclass(frozen=True)
class Weights:
    """Self-normalised importance weights."""

    values: np.ndarray
    pareto_k: float

    @property
    def ess(self) -> float:
        return float(1 / np.sum(self.values**2))

    @property
    def even(self) -> bool:
        """Whether reweighting would add more noise than it removes error."""
        return self.ess > EVEN * len(self.values)

    def truncated(self) -> np.ndarray:
        """Weights capped so that at least √n draws count: stable, but biased."""
        cap = np.sort(self.values)[-int(np.sqrt(len(self.values)))]
        values = np.minimum(self.values, cap) if cap > 0 else self.values
        return values / values.sum()


class Undefined(NamedTuple):
    """Where the density is NaN, although the posterior seems to go on."""

    share: float  # Of the posterior's mass, by a cautious guess.
    point: Mapping[str, np.ndarray]  # Values of some latents there.
    sites: tuple[str, ...] = ()  # Those whose density is NaN there.


@dataclass(frozen=True)
class Evidence:
    """How near some latents' fit is to their posterior."""

    sites: tuple[str, ...]
    pareto_k: float  # Of the importance weights that test or correct the fit.
    ess: float
    reweighted: bool
    bias: float = 0.0  # The largest error that is known to remain, in posterior sds.
    cut: bool = False  # Whether the fit ignores dependences between these latents.
    needed_ess: float = 200.0  # Less will do for a stratified sample in few dimensions.
    heavy: tuple[str, ...] = ()  # See `heavy_tails`.
    undefined: Undefined | None = None

    @property
    def enough(self) -> bool:
        return self.ess >= self.needed_ess


def normalise(log_weights: np.ndarray) -> np.ndarray:
    return np.exp(log_weights - np.logaddexp.reduce(log_weights))


def weigh(log_weights: np.ndarray) -> Weights:
    """Normalise log weights; a draw without a density gets weight zero.

    Where it is NaN rather than zero, the caller must report that as `Undefined`.
    """
    finite = np.isfinite(log_weights)
    if not finite.any():
        return Weights(np.full(len(finite), 1 / len(finite)), np.inf)
    shifted = np.where(finite, log_weights - log_weights[finite].max(), -np.inf)
    values = np.exp(shifted)
    values /= values.sum()
    tame = values.max() < max(TAME / finite.sum(), NEGLIGIBLE)
    efficiency = 1 / (np.sum(values**2) * finite.sum())
    tame |= efficiency > EVEN or (efficiency > FAIR and values.max() < MINOR)
    with warnings.catch_warnings(action="ignore"):  # An infinite k says as much.
        return Weights(values, 0.0 if tame else float(_psis_khat(shifted)))


def heavy_tails(
    draws: Mapping[str, np.ndarray], weights: np.ndarray
) -> tuple[str, ...]:
    """Name the latents whose weighted variance rests on a few far draws."""
    used, found = weights > 0, []
    weights = weights[used] / weights[used].sum()
    for name, x in draws.items():
        x = x[used].reshape(len(weights), -1)
        with np.errstate(all="ignore"):
            terms = weights[:, None] * (x - weights @ x) ** 2
            terms /= terms.sum(axis=0)
            few = np.log(terms[:, np.sum(terms**2, axis=0) > 1 / TAIL_ESS].T)
        # In many dimensions the tails are not stratified, and some go unseen.
        limit = STRICT_K if x.shape[1] >= MANY else SOUND_K
        if len(weights) > 4 * TAIL_ESS and any(weigh(t).pareto_k > limit for t in few):
            found.append(name)
    return tuple(found)
