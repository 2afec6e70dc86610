"""Find the optima of a costly θ one gradient at a time, where a step takes 2 · size."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import optimize

from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER
from cvi.devices.threads import on_threads
from cvi.engine.search import APART, CLEARLY_WORSE, TIE, Search
from cvi.infer.program import Program
from cvi.infer.relay import MOST_SEEDS

Slope = Callable[[np.ndarray], tuple[float, np.ndarray]]  # Of −log p.
# A start need only come within an sd or so, which is a gain of about a nat.
SETTINGS = {"maxiter": 200, "maxcor": 30, "ftol": 0.0, "gtol": 0.0}
SMALL_GAIN, STALLS = 0.01, 4  # In nats, on so many steps in a row.
STARTS, MORE_STARTS = 6, 18  # As many as the cheapest models get.
DIFFERENCE = 1e-5  # In θ, for the curvature.


class Peak(NamedTuple):
    height: float
    place: np.ndarray


def approach(program: Program, search: Search, leads: Sequence[Gaussian]) -> bool:
    """Climb from the highest peaks; say whether two starts stand behind the best."""
    q = search.start(0)
    slope = downhill(partial(program.maps.slope, search.inputs, q))
    starts = itertools.chain(leads, (search.start(i)[OUTER] for i in itertools.count()))
    means = (x.mean for x in starts)
    peaks = on_threads(partial(descend, slope), itertools.islice(means, STARTS))
    heights = np.array([x.height for x in peaks])
    behind = ~(heights > heights.max() - CLEARLY_WORSE)
    if behind.any() and behind[: len(leads)].all():  # The best may have been luck.
        peaks += on_threads(
            partial(descend, slope), itertools.islice(means, MORE_STARTS)
        )
    peaks.sort(key=lambda x: -x.height)
    peaks = [x for x in peaks if x.height > peaks[0].height - 3 * CLEARLY_WORSE]
    for _ in range(MOST_SEEDS):
        if not peaks:
            break
        start = laplace(slope, peaks[0].place)
        ties = sum(abs(x.height - peaks[0].height) < TIE for x in peaks)
        search.attempt({**q, OUTER: start}).seconded = ties > 1
        peaks = [
            x for x in peaks if start._replace(mean=x.place).separation(start) > APART
        ]
    return bool(search.climbs) and search.is_seconded()


def downhill(density: Callable[[np.ndarray], tuple[Array, Array]]) -> Slope:
    """From a compiled log density with its gradient."""

    def slope(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = jax.device_get(density(theta))
        sound = np.isfinite(value + gradient.sum())
        return (-value, -gradient) if sound else (np.inf, np.zeros_like(theta))

    return slope


def descend(slope: Slope, start: np.ndarray) -> Peak:
    values = []

    def watch(intermediate_result: optimize.OptimizeResult) -> None:
        values.append(intermediate_result.fun)
        if len(values) > STALLS and values[-1 - STALLS] - values[-1] < SMALL_GAIN:
            raise StopIteration

    options = {"method": "L-BFGS-B", "callback": watch, "options": SETTINGS}
    found = optimize.minimize(slope, start, jac=True, **options)
    return Peak(-found.fun, found.x)


def laplace(slope: Slope, place: np.ndarray) -> Gaussian:
    """With no sd above one, since a flat direction may soon curve."""
    centre, steps = slope(place)[1], DIFFERENCE * np.eye(len(place))
    curvature = np.array([slope(place + x)[1] - centre for x in steps]) / DIFFERENCE
    precisions, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    sds = np.maximum(np.abs(precisions), 1) ** -0.5
    return Gaussian(place, axes * sds, np.log(sds).sum())
