"""Test q along single axes of a space that is too large to weigh whole."""

import numpy as np
from scipy.special import softmax

from cvi.correct.space import Space, log_normal

# A point costs a pass over a large model, so the rule is short: exact to degree 11.
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(6)


def sd_errors(space: Space, axes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """|log| of the true sd along each axis, with the rest held at one draw of q.

    That draw also moves the mean, by chance, so the slope that it gives is removed.
    """
    points = np.tile(noise, (len(axes), len(NODES), 1))
    points[np.arange(len(axes)), :, axes] = NODES
    points = points.reshape(-1, space.size)
    excess = (space.evaluate(points).log_density - log_normal(points)).reshape(
        len(axes), -1
    )
    with np.errstate(all="ignore"):
        excess -= np.outer(excess @ (WEIGHTS * NODES) / WEIGHTS.sum(), NODES)
        tilted = softmax(excess + np.log(WEIGHTS), axis=1)
        variance = tilted @ NODES**2 - (tilted @ NODES) ** 2
        return np.nan_to_num(np.abs(np.log(variance)) / 2, nan=1.0, posinf=1.0)
