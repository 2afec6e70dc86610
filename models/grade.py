"""Grade posterior draws against a reference, one scalar latent at a time.

A reference is JSON: `sites` holds each site's `mean` and `sd`, and `noisy_sd` holds
`q16`, `q50` and `q84` for the sites whose tails leave the sd ill determined.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_SHIFT = 0.2  # Error of the centre, in reference spreads.
MAX_RATIO = 1.25  # Spread over reference spread, or its inverse.
QUANTILES = {"q16": 16, "q50": 50, "q84": 84}

Draws = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Grade:
    """The worst errors over every scalar latent."""

    shift: float
    narrowest: float
    widest: float

    @property
    def reference_grade(self) -> bool:
        """Whether every latent is as near the reference as a good MCMC run."""
        ratios_hold = self.narrowest >= 1 / MAX_RATIO and self.widest <= MAX_RATIO
        return self.shift <= MAX_SHIFT and ratios_hold


def moments(x: np.ndarray) -> dict[str, Any]:
    return {"mean": x.mean(axis=0).tolist(), "sd": x.std(axis=0).tolist()}


def quantiles(x: np.ndarray) -> dict[str, Any]:
    return {key: np.percentile(x, q, axis=0).tolist() for key, q in QUANTILES.items()}


def centre_and_spread(summary: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    if "sd" in summary:
        return np.array(summary["mean"]), np.array(summary["sd"])
    return np.array(summary["q50"]), np.subtract(summary["q84"], summary["q16"]) / 2


def grade(reference: Mapping[str, Any], draws: Draws) -> Grade:
    """Compare means and sds; quantiles stand in where the reference sd is noisy."""
    shifts, ratios = [], []
    for site, summary in reference["sites"].items():
        x = np.asarray(draws[site], float)
        robust = reference["noisy_sd"].get(site)
        centre, spread = centre_and_spread(quantiles(x) if robust else moments(x))
        true_centre, true_spread = centre_and_spread(robust or summary)
        shifts.extend(np.ravel(abs(centre - true_centre) / true_spread))
        ratios.extend(np.ravel(spread / true_spread))
    return Grade(float(np.max(shifts)), float(np.min(ratios)), float(np.max(ratios)))
