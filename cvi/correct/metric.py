"""The Gaussian that a chain takes the posterior for, learnt from draws and gradients.

It minimises the Fisher divergence, as nutpie's does, so it is exact from a few
draws wherever the posterior is Gaussian, and adds no noise where q is already right.
"""

from typing import Any, NamedTuple

import numpy as np

from cvi.correct.shear import Shear
from cvi.devices.either import xp

# Correlations are learnt among so many coordinates or, of more or after a shear, the
# leading few: a dense metric costs their square at every step, and their cube to fit.
MAX_CORRELATED, LEADING = 500, 100
PRIOR_DRAWS = 5  # How many draws q's own standard normal counts for.


class Metric(NamedTuple):
    """v = centre + scale · R z, where the symmetric R acts on the leading entries.

    The noise u is v, or its shear. The methods take rows, on the host or in a trace.
    """

    centre: np.ndarray
    scale: np.ndarray
    root: np.ndarray
    inverse: np.ndarray  # Of R.
    shear: Shear | None = None

    @classmethod
    def standard(cls, size: int, outer: int = 0) -> "Metric":
        identity = np.eye(dense_size(size, outer))
        return cls(
            np.zeros(size), np.ones(size), identity, identity, Shear.none(size, outer)
        )

    @classmethod
    def fit(cls, noise: np.ndarray, slopes: np.ndarray, outer: int = 0) -> "Metric":
        """Solve Σ Cov(slopes) Σ = Cov(noise): first by coordinate, then as a matrix."""
        count, dense, shear = len(noise), dense_size(noise.shape[1], outer), None
        if Shear.none(noise.shape[1], outer):
            shear = Shear.fit(noise, slopes, outer)
            noise, slopes = shear.undo(noise), shear.pull(noise, slopes)
        # One draw against a wall would otherwise set a coordinate's scale.
        slopes = slopes.clip(*np.quantile(slopes, [0.01, 0.99], axis=0))
        u, g = noise - noise.mean(axis=0), slopes - slopes.mean(axis=0)
        squares = [np.sum(x**2, axis=0) + PRIOR_DRAWS for x in (u, g)]
        scale = (squares[0] / squares[1]) ** 0.25
        a, b = (
            (x.T @ x + (PRIOR_DRAWS + dense / 2) * np.eye(dense)) / count
            for x in ((u / scale)[:, :dense], (g * scale)[:, :dense])
        )
        half, inverse = power(b, 0.5), power(b, -0.5)
        root = power(inverse @ power(half @ a @ half, 0.5) @ inverse, 0.5)
        metric = cls(noise.mean(axis=0), scale, root, np.linalg.inv(root))
        pull = metric.pull(noise, slopes.mean(axis=0)[None])
        return metric._replace(centre=metric.place(pull)[0], shear=shear)

    def place(self, z: Any) -> Any:
        v = self.centre[None] + self.scale[None] * leading(z, self.root)
        return self.shear.apply(v) if self.shear else v

    def whiten(self, noise: Any) -> Any:
        v = self.shear.undo(noise) if self.shear else noise
        return leading((v - self.centre[None]) / self.scale[None], self.inverse)

    def pull(self, noise: Any, slopes: Any) -> Any:
        """A gradient in u, as one in z."""
        slopes = self.shear.pull(noise, slopes) if self.shear else slopes
        return leading(slopes * self.scale[None], self.root)

    def bend(self, noise: Any) -> Any:
        """What the log Jacobian has beyond `log_det`."""
        return self.shear.log_jacobian(noise) if self.shear else 0.0

    @property
    def log_det(self) -> float:
        return float(np.log(self.scale).sum() + np.linalg.slogdet(self.root)[1])


def dense_size(size: int, outer: int) -> int:
    whole = size <= MAX_CORRELATED and not Shear.none(size, outer)
    return size if whole else min(size, LEADING)


def leading(x: Any, matrix: Any) -> Any:
    if len(matrix) == x.shape[1]:
        return x @ matrix
    parts = [x[:, : len(matrix)] @ matrix, x[:, len(matrix) :]]
    return xp.concat(parts, axis=1)


def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Of a positive definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-14 * values[-1]) ** exponent @ vectors.T
