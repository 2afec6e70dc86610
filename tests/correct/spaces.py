"""Noise spaces written in NumPy, with no model and no fitted q behind them."""

import numpy as np

from cvi.correct.correction import Corrector
from cvi.correct.space import Points, Space


def space_of(size, log_density, slopes=None, work=10):
    def evaluate(noise):
        with np.errstate(all="ignore"):
            extra = slopes(noise) if slopes else None
            return Points(noise, log_density(noise), {"x": noise}, extra)

    return Space(size, size, work, 8 if slopes else 256, evaluate)


def log_gamma(size):
    """Skewed, with a wall on one side; it integrates to one."""
    return space_of(size, lambda u: np.sum(u - np.exp(u), 1), lambda u: 1 - np.exp(u))


def corrector(seed=0, wanted=None):
    return Corrector(("x",), wanted, np.random.default_rng(seed), lambda *_: None)


def weighed(space, seed=0):
    method = corrector(seed)
    return method.weigh(space, method.first_draws(space))


def moved(space, seed=0, wanted=None):
    method = corrector(seed, wanted)
    sample = method.first_draws(space)
    return method.move(space, sample, method.report(space, sample))
