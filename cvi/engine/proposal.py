"""The proposal for importance sampling: a Gaussian, stretched and then skewed."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from cvi.engine.weights import Weights

STRETCH = 0.7  # Of the tails in one dimension; more dimensions can afford less.
MAX_SKEW = 0.6


class Warp(NamedTuple):
    """θ = centre + scale · (y + c (√(1 + y²) − 1)), whose tails have slopes 1 ± c."""

    centre: np.ndarray
    scale: np.ndarray
    skew: np.ndarray

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * (y + self.skew * (np.hypot(1, y) - 1))

    def invert(self, theta: np.ndarray) -> np.ndarray:
        c, u = self.skew, (theta - self.centre) / self.scale + self.skew
        return (u - c * np.sqrt(u**2 + 1 - c**2)) / (1 - c**2)

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        return np.log(self.scale * (1 + self.skew * y / np.hypot(1, y))).sum(axis=1)


class Proposal(NamedTuple):
    """θ = warp(mean + root · sinh(a ε) / a), for standard normal ε."""

    mean: np.ndarray
    root: np.ndarray
    stretch: float
    warp: Warp

    @classmethod
    def of(cls, mean: np.ndarray, root: np.ndarray) -> "Proposal":
        """A plain Gaussian."""
        sd, zero = np.linalg.norm(root, axis=1), np.zeros_like(mean)
        return cls(zero, root / sd[:, None], 1e-6, Warp(mean, sd, zero))

    def stretched(self) -> "Proposal":
        return self._replace(stretch=STRETCH / max(len(self.mean), 1) ** 0.25)

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Draw a Latin hypercube."""
        size = len(self.mean)
        strata = rng.permuted(np.tile(np.arange(n), (size, 1)), axis=1).T
        noise = ndtri((strata + rng.uniform(1e-9, 1 - 1e-9, (n, size))) / n)
        return self.warp(
            self.mean + np.sinh(self.stretch * noise) / self.stretch @ self.root.T
        )

    def whiten(self, y: np.ndarray) -> np.ndarray:
        return (y - self.mean) @ np.linalg.pinv(self.root).T

    def log_density(self, theta: np.ndarray) -> np.ndarray:
        y = self.warp.invert(theta)
        scaled = self.stretch * self.whiten(y)
        noise = np.arcsinh(scaled) / self.stretch
        terms = noise**2 + np.log1p(scaled**2) + np.log(2 * np.pi)
        log_det = np.linalg.slogdet(self.root)[1] + self.warp.log_slope(y)
        return -terms.sum(axis=1) / 2 - log_det

    def refit(
        self, theta: np.ndarray, weights: Weights, max_skew: float = MAX_SKEW
    ) -> "Proposal":
        """Move towards the weighted moments, as far as the weights can be trusted."""
        values, size = weights.truncated(), len(self.mean)
        ess = 1 / np.sum(values**2)
        y = self.warp.invert(theta)
        y -= values @ y
        skewness = values @ y**3 / (values @ y**2) ** 1.5
        # To first order, a skew c gives a skewness of 1.7 c.
        skew = self.warp.skew + skewness / 1.7 * ess / (ess + 100)
        warp = self.warp._replace(
            skew=np.clip(np.nan_to_num(skew), -max_skew, max_skew)
        )

        white, trust = self.whiten(warp.invert(theta)), ess / (ess + 2 * size)
        centre = trust * values @ white
        spread = (white - centre).T * values @ (white - centre)
        root = self.root @ np.linalg.cholesky(
            trust * spread + (1 - trust) * np.eye(size)
        )
        return Proposal(self.mean + self.root @ centre, root, self.stretch, warp)
