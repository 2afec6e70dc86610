"""The Gaussian that a chain takes the posterior for, learnt from draws and gradients.

It minimises the Fisher divergence, as nutpie's does, so it is exact from a few
draws wherever the posterior is Gaussian, and adds no noise where q is already right.
"""

from typing import Any, NamedTuple

import numpy as np

# Correlations are learnt among so many coordinates or, of more, the leading few: a
# dense metric costs their square at every step, and their cube to fit.
MAX_CORRELATED, LEADING = 500, 100
PRIOR_DRAWS = 5  # How many draws q's own standard normal counts for.


class Metric(NamedTuple):
    """u = centre + scale · R z, where the symmetric R acts on the leading entries.

    Its methods take rows of NumPy's arrays or of JAX's.
    """

    centre: np.ndarray
    scale: np.ndarray
    root: np.ndarray
    inverse: np.ndarray  # Of R.

    @classmethod
    def standard(cls, size: int) -> "Metric":
        identity = np.eye(dense_size(size))
        return cls(np.zeros(size), np.ones(size), identity, identity)

    @classmethod
    def fit(cls, noise: np.ndarray, slopes: np.ndarray) -> "Metric":
        """Solve Σ Cov(slopes) Σ = Cov(noise): first by coordinate, then as a matrix."""
        count, dense = len(noise), dense_size(noise.shape[1])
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
        pull = metric.pull(slopes.mean(axis=0)[None])
        return metric._replace(centre=metric.place(pull)[0])

    def place(self, z: Any) -> Any:
        return self.centre[None] + self.scale[None] * leading(z, self.root)

    def whiten(self, noise: Any) -> Any:
        return leading((noise - self.centre[None]) / self.scale[None], self.inverse)

    def pull(self, slopes: Any) -> Any:
        """A gradient in u, as one in z."""
        return leading(slopes * self.scale[None], self.root)

    @property
    def log_det(self) -> float:
        return float(np.log(self.scale).sum() + np.linalg.slogdet(self.root)[1])


def dense_size(size: int) -> int:
    return size if size <= MAX_CORRELATED else LEADING


def leading(x: Any, matrix: Any) -> Any:
    if len(matrix) == x.shape[1]:
        return x @ matrix
    parts = [x[:, : len(matrix)] @ matrix, x[:, len(matrix) :]]
    return x.__array_namespace__().concat(parts, axis=1)


def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Of a positive definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-14 * values[-1]) ** exponent @ vectors.T
