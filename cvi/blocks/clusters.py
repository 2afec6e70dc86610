"""Label points by k-means, and mend a labelling that has two clusters under one label.

The labels only start a fit, so every cluster is taken for Gaussian. Splits and merges
are those of Ueda, Nakano, Ghahramani and Hinton (2000).
"""

import itertools
from typing import NamedTuple, Self

import numpy as np

MAX_POINTS, NUM_REFINEMENTS = 5000, 10  # For k-means: a few rounds on a subsample.
MAX_COLUMNS = 20  # The principal components in which clusters are split and merged.
SPLIT_ROUNDS = 3  # Enough to part two clusters that are clearly two.


def cluster(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Label points by k-means, from greedy k-means++ seeds."""
    points = points - points.mean(0)
    some = points[rng.permutation(len(points))[:MAX_POINTS]]
    centres = some[:1]
    nearest = squared_distances(some, centres)[:, 0]
    for _ in range(count - 1):
        odds = nearest + 1e-300
        candidates = some[rng.choice(len(some), 4 + count // 2, p=odds / odds.sum())]
        trials = np.minimum(nearest[:, None], squared_distances(some, candidates))
        best = trials.sum(0).argmin()
        centres, nearest = np.vstack([centres, candidates[best]]), trials[:, best]
    for _ in range(NUM_REFINEMENTS):
        members = squared_distances(some, centres).argmin(1)[:, None] == np.arange(
            count
        )
        sizes = members.sum(0)[:, None]
        centres = np.where(sizes, members.T @ some / np.maximum(sizes, 1), centres)
    return squared_distances(points, centres).argmin(1)


def ascending(points: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Renumber the clusters in the order of their centres' sums."""
    sums, sizes = (np.bincount(labels, x, count) for x in (points.sum(axis=1), None))
    return np.argsort(np.argsort(sums / np.maximum(sizes, 1)))[labels]


def squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = np.sum(points**2, 1)[:, None] + np.sum(centres**2, 1)
    return np.maximum(squares - 2 * points @ centres.T, 0)


class Shape(NamedTuple):
    """The Gaussian of some points, drawn a little towards a unit covariance."""

    size: int
    mean: np.ndarray
    scatter: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> Self:
        mean = points.sum(axis=0) / max(len(points), 1)
        return cls(len(points), mean, (points - mean).T @ (points - mean))

    def merged(self, other: "Shape") -> "Shape":
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / max(size, 1)
        between = self.size * share * np.outer(gap, gap)
        return Shape(
            size, self.mean + share * gap, self.scatter + other.scatter + between
        )

    @property
    def tril(self) -> np.ndarray:
        unit = len(self.mean) * np.eye(len(self.mean))
        return np.linalg.cholesky((self.scatter + unit) / (self.size + len(self.mean)))

    @property
    def peak(self) -> float:
        """The log of its weight times its density at the mean, less a constant."""
        return np.log(max(self.size, 1)) - np.log(np.diag(self.tril)).sum()

    @property
    def score(self) -> float:
        """The log likelihood of its points and their label, less a constant."""
        return self.size * self.peak

    def whiten(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) @ np.linalg.inv(self.tril).T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        white = self.whiten(points)
        return self.peak - np.einsum("ij,ij->i", white, white) / 2


def best_split(points: np.ndarray) -> tuple[float, np.ndarray]:
    """The gain in score from two clusters in place of one, and the points of one.

    It tries the longest axis, the flattest, and a cluster about the farthest point.
    """
    whole = Shape.of(points)
    if len(points) < 2:
        return -np.inf, np.zeros(len(points), bool)
    along = (points - whole.mean) @ np.linalg.eigh(whole.scatter)[1]
    squares, white = along**2 + 1e-12, whole.whiten(points)
    flattest = np.argmin(np.mean(squares**2, axis=0) / squares.mean(axis=0) ** 2)
    far = white[np.einsum("ij,ij->i", white, white).argmax()]
    sides = [along[:, axis] > 0 for axis in {flattest, along.shape[1] - 1}]
    found = []
    for side in (*sides, white @ far > far @ far / 2):
        for _ in range(SPLIT_ROUNDS):
            a, b = (Shape.of(points[x]).log_density(points) for x in (side, ~side))
            side = a > b
        score = Shape.of(points[side]).score + Shape.of(points[~side]).score
        found.append((score - whole.score, side))
    return max(found, key=lambda split: split[0])


def within_clusters(points: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The leading principal components, in units of the spread within clusters."""
    points = points - points.mean(axis=0)
    points = points / np.maximum(points.std(axis=0), 1e-150)
    some = points[:: 1 + len(points) // MAX_POINTS]
    if points.shape[1] > MAX_COLUMNS:
        points = points @ np.linalg.svd(some, full_matrices=False)[2][:MAX_COLUMNS].T
    within = sum(Shape.of(points[labels == k]).scatter for k in range(count))
    return points / np.sqrt(np.diag(within) / len(points) + 1e-12)


def regrouped(points: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Split clusters that are clearly two, each with a label that a merger frees."""
    points, labels = within_clusters(points, labels, count), labels.copy()
    columns = points.shape[1]
    clearly = (columns + 1) * (columns + 2) / 4 * np.log(len(points))  # As BIC asks.
    splits = [best_split(points[labels == k]) for k in range(count)]
    for _ in range(count):
        shapes = [Shape.of(points[labels == k]) for k in range(count)]
        k = max(range(count), key=lambda k: splits[k][0])
        if splits[k][0] < clearly:
            break
        mergers = [
            (a.score + b.score - a.merged(b).score, i, j)
            for (i, a), (j, b) in itertools.permutations(enumerate(shapes), 2)
            if i != k and a.size <= b.size and (j != k or a.size <= columns)
        ]
        loss, freed, joined = min(mergers, default=(np.inf, k, k))
        if splits[k][0] - loss < clearly:
            break
        moved = np.flatnonzero(labels == k)[splits[k][1]]
        labels[labels == freed], labels[moved] = joined, freed
        for changed in {k, freed, joined}:
            splits[changed] = best_split(points[labels == changed])
    return labels
