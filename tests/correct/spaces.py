"""Noise spaces written by hand, with no model and no fitted q behind them."""

from functools import partial

import jax
import numpy as np

from cvi.correct.chains import with_walk
from cvi.correct.correction import Corrector
from cvi.correct.space import Points, Space
from cvi.correct.walk import transitions


def space_of(size, log_density, work=10):
    def evaluate(noise):
        with np.errstate(all="ignore"):
            return Points(noise, np.asarray(log_density(noise)), {"x": noise})

    return Space(size, size, work, 256, evaluate)


def log_gamma(u):
    """Skewed, with a wall on one side; it integrates to one."""
    return (u - u.__array_namespace__().exp(u)).sum(axis=1)


def corrector(seed=0, wanted=None):
    return Corrector(("x",), wanted, np.random.default_rng(seed), lambda *_: None)


def weighed(space, seed=0):
    method = corrector(seed)
    return method.weigh(space, method.first_draws(space))


def moved(size, log_density, method=None):
    """The density must be traceable."""
    method, space = method or corrector(), space_of(size, jax.jit(log_density))
    one = jax.value_and_grad(
        lambda u: (log_density(u[None])[0], {"x": u}), has_aux=True
    )
    program = jax.jit(partial(transitions, jax.vmap(one), 0))
    sample = method.first_draws(space)
    report = method.report(space, sample)
    space = with_walk(space, lambda walk: jax.device_get(program(walk)))
    draws, report = method.move(space, sample, report)
    return draws["x"], report
