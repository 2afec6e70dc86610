"""Ask whether a density that is NaN somewhere hides any of the posterior there.

Weights count such a point as impossible. That is harmless far out in a tail, or where
the density has already fallen away before it turns NaN, and wrong anywhere else.
"""

import numpy as np

from cvi.engine.proposal import Proposal
from cvi.engine.reweight import Sample
from cvi.engine.weights import NEGLIGIBLE_MASS, Undefined, normalise

HALVINGS = 12
MOST_POINTS = 64


def find_undefined(sample: Sample) -> Undefined | None:
    """Guess the mass at NaN points by a Gaussian that is no higher than their edge."""
    target, log_proposal = sample.target(), sample.log_proposal()
    undefined = ~(target < np.inf)
    if not (undefined.any() and np.isfinite(target).any()):
        return None
    guess = normalise(moment_matched(sample).log_density(sample.theta) - log_proposal)
    if (share := guess[undefined].sum()) < NEGLIGIBLE_MASS:
        return None
    chosen = np.argsort(-guess * undefined)[
        : min(undefined.sum(), MOST_POINTS, sample.effort.batch)
    ]
    finite = np.where(undefined, -np.inf, target)
    height = edge(sample, sample.theta[np.argmax(finite)], sample.theta[chosen])
    log_bound = (
        height - log_proposal[chosen] - np.logaddexp.reduce(finite - log_proposal)
    )
    share *= (
        np.minimum(np.exp(log_bound.clip(max=0)), guess[chosen]).sum()
        / guess[chosen].sum()
    )
    point = {
        name: x[chosen[0]] for name, x in sample.gather(lambda p: p.values).items()
    }
    return Undefined(float(share), point) if share >= NEGLIGIBLE_MASS else None


def moment_matched(sample: Sample) -> Proposal:
    """The Gaussian with the weighted moments, as far as they can be trusted."""
    return sample.gaussian().refit(sample.theta, sample.weights(), max_skew=0)


def edge(sample: Sample, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """The log density just before it turns NaN, on the way from one point to others."""
    inner, height = np.broadcast_to(inner, outer.shape), np.full(len(outer), np.inf)
    for _ in range(HALVINGS):
        middle = (inner + outer) / 2
        found = sample.target_at(middle)
        defined = found < np.inf
        height = np.where(defined, found, height)
        inner, outer = (
            np.where(side[:, None], middle, old)
            for side, old in ((defined, inner), (~defined, outer))
        )
    return height
