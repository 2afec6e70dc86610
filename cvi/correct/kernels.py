"""A proposal of a few dimensions that follows a curved ridge: a mixture of kernels.

It is refitted to its own weighted draws: population Monte Carlo (Cappé et al., 2008).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

from cvi.correct.weights import tail_length

COUNT, NEIGHBOURS = 100, 30  # The kernels, and the centres that shape each.
WIDE = 2.5  # Every fourth is so many times wider, for what the centres have missed.
FREEDOM = 4.0  # Of each Student's t, whose tails keep the weights bounded.


class Kernels(NamedTuple):
    centres: np.ndarray
    roots: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, logs: np.ndarray, rng: np.random.Generator
    ) -> "Kernels":
        """Centre them on distinct draws, by weight; the heaviest few count alike."""
        ceiling = np.sort(logs)[-int(tail_length(len(logs)) / 5)]
        centres = x[
            np.argsort(-logs.clip(max=ceiling) - rng.gumbel(size=len(x)))[:COUNT]
        ]
        scaled = centres / np.subtract(*np.quantile(centres, [0.8, 0.2], axis=0))
        gaps = np.linalg.norm(scaled[:, None] - scaled, axis=2)
        near = centres[np.argsort(gaps, axis=1)[:, :NEIGHBOURS]]
        near = near - near.mean(axis=1, keepdims=True)
        widths = np.where(np.arange(COUNT) % 4, 1, WIDE)[:, None, None]
        return cls(centres, widths * np.linalg.cholesky(near.mT @ near / NEIGHBOURS))

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        which, size = rng.integers(len(self.centres), size=n), self.centres.shape[1]
        t = rng.standard_normal((n, size, 1)) / np.sqrt(
            rng.chisquare(FREEDOM, (n, 1, 1)) / FREEDOM
        )
        return self.centres[which] + (self.roots[which] @ t)[..., 0]

    def log_density(self, x: np.ndarray) -> np.ndarray:
        size, power = x.shape[1], (FREEDOM + x.shape[1]) / 2
        white = (x - self.centres[:, None]) @ np.linalg.inv(self.roots).mT
        logs = -power * np.log1p(np.sum(white**2, axis=2) / FREEDOM)
        constant = (
            gammaln(power) - gammaln(FREEDOM / 2) - size * np.log(FREEDOM * np.pi) / 2
        )
        logs += constant - np.linalg.slogdet(self.roots)[1][:, None]
        return logsumexp(logs, axis=0) - np.log(len(logs))
