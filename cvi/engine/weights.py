"""Importance weights, and what they say about a fit."""

from dataclasses import dataclass

import numpy as np
from numpyro.infer.importance import _psis_khat

SOUND_K = 0.7
FLAT = 1e-3  # A spread of log weights below which the tail is only rounding.


@dataclass(frozen=True)
class Weights:
    """Self-normalised importance weights."""

    values: np.ndarray
    pareto_k: float

    @property
    def ess(self) -> float:
        return float(1 / np.sum(self.values**2))


@dataclass(frozen=True)
class Evidence:
    """How near some latents' fit is to their posterior."""

    sites: tuple[str, ...]
    pareto_k: float  # Of the importance weights that test or correct the fit.
    ess: float
    reweighted: bool
    bias: float = 0.0  # The largest error that is known to remain, in posterior sds.
    cut: bool = False  # Whether the fit ignores dependences between these latents.


def weigh(log_weights: np.ndarray) -> Weights:
    """Normalise log weights; a draw without a density gets weight zero."""
    finite = np.isfinite(log_weights)
    if not finite.any():
        return Weights(np.full(len(finite), 1 / len(finite)), np.inf)
    shifted = np.where(finite, log_weights - log_weights[finite].max(), -np.inf)
    values = np.exp(shifted)
    flat = np.ptp(shifted[shifted >= np.quantile(shifted[finite], 0.75)]) < FLAT
    k = -np.inf if flat and finite.sum() > 20 else float(_psis_khat(shifted))
    return Weights(values / values.sum(), k)
