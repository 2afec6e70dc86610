"""Ask whether a density that is NaN somewhere hides any of the posterior there.

Weights and moves count such a point as impossible. That is harmless far out in a tail,
or where the density has fallen away before it turns NaN, and wrong anywhere else.
"""

import numpy as np

from cvi.correct.error import Undefined
from cvi.correct.space import Points, Space
from cvi.correct.weights import Sample

NEGLIGIBLE = 1e-3  # Less mass than this moves no end of a 95% interval by 0.02 sd.
HALVINGS = 10  # They find an edge to a thousandth of the way.
MOST_POINTS = 64  # Whose edges are found, in one batch for each halving.
BULK = 3.5  # A coordinate beyond this is one of the proposal's whiskers.
REACH = 30.0  # In sds of q. From further out, the edge is found by nearer draws.


def behind_weights(space: Space, sample: Sample) -> Undefined | None:
    """Give each NaN draw the density at its edge, falling by a nat for each sd."""
    points, weights = sample.points, sample.posterior
    distance = np.abs(points.noise).max(axis=1, initial=0)
    (rows,) = np.nonzero(~(points.log_density < np.inf) & (distance < REACH))
    if not (len(rows) and np.isfinite(weights.log_mean)):
        return None
    chosen = rows[np.argsort(distance[rows])[: min(MOST_POINTS, space.batch)]]
    if distance[chosen[-1]] < BULK:  # The nearest would not stand for the rest.
        chosen = rows[distance[rows] < BULK][: len(chosen)]
    count = max(np.sum(distance[rows] < BULK), len(chosen))
    outer = points.noise[chosen]
    inner = np.where(np.abs(outer) < BULK, outer, 0)
    lost = ~(space.evaluate(inner).log_density < np.inf)
    inner[lost] = points.noise[np.argmax(weights.logs + sample.log_proposal)]
    last = edge(space, inner, outer)
    # Only the whiskers have changed, or else the weight at the edge is what counts.
    fall = np.where(
        lost,
        np.sum(outer**2 - last.noise**2, axis=1).clip(0) / 2,
        np.linalg.norm(outer - last.noise, axis=1),
    )
    logs = last.log_density - fall - sample.log_proposal[chosen] - weights.log_mean
    mass = np.exp(logs.clip(max=50)).mean() * count / len(sample)
    return finding(mass / (1 + mass), points.take(chosen[np.argmax(logs)]))


def behind_moves(
    space: Space, inner: np.ndarray, outer: np.ndarray, trajectories: int
) -> Undefined | None:
    """Count the trajectories that met a NaN, by how much density was left there."""
    rows = slice(min(MOST_POINTS, space.batch))
    before, after = space.evaluate(inner[rows]), space.evaluate(outer[rows])
    last = edge(space, before.noise, after.noise)
    left = np.exp((last.log_density - before.log_density).clip(max=0))
    return finding(left.mean() * len(inner) / trajectories, after.take(np.argmax(left)))


def finding(share: float, point: Points) -> Undefined | None:
    return Undefined(float(share), point.values) if share >= NEGLIGIBLE else None


def edge(space: Space, inner: np.ndarray, outer: np.ndarray) -> Points:
    """The last point with a density, on the way from each inner point to its outer."""
    for _ in range(HALVINGS):
        middle = (inner + outer) / 2
        defined = (space.evaluate(middle).log_density < np.inf)[:, None]
        inner, outer = (
            np.where(defined, middle, inner),
            np.where(defined, outer, middle),
        )
    return space.evaluate(inner)
