"""Many transitions of some chains in one call, for a model whose gradient is cheap."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.correct.metric import Metric
from cvi.correct.trajectory import Density, Landing, Launch, trajectory
from cvi.devices.either import xp

ACCEPTANCE = 0.8  # The target of the step's adaptation, as in Stan.
MAX_STEPS = 128  # Of a trajectory, so that a step which collapses has a bounded cost.


class Stance(NamedTuple):
    """By chain."""

    noise: Any
    log_density: Any
    slopes: Any
    step: Any


class Throws(NamedTuple):
    """The random numbers of each transition, and how far it adapts the step."""

    uniform: Any  # Two for the trajectories' length, and four for each chain.
    momentum: Any
    gain: Any

    @classmethod
    def none(cls, room: int, chains: int, size: int) -> "Throws":
        shapes = (room, 2 + 4 * chains), (room, chains, size), room
        return cls(*map(np.zeros, shapes))

    def fill(self, rng: np.random.Generator, gains: np.ndarray) -> "Throws":
        """One transition after another, so that the room makes no difference."""
        chains, self.gain[: len(gains)] = self.momentum.shape[1], gains
        for uniform, momentum in zip(
            self.uniform[: len(gains)], self.momentum, strict=False
        ):
            rng.random(out=uniform[:-chains])
            rng.standard_normal(out=momentum)
            rng.random(out=uniform[-chains:])
        return self


class Walk(NamedTuple):
    start: Stance
    throws: Throws
    count: Any  # Of the throws that are used.
    metric: Metric
    time: Any  # Of a trajectory, on average. If zero, it evaluates at each momentum.
    longest: Any  # Step.
    together: Any  # Whether all chains adapt their steps alike.
    jitter: Any = 1.0  # How much steps and times vary, from zero to one.

    def halves(self) -> list["Walk"]:
        """Of the first chains and of the last, on the host."""
        (uniform, momentum, gain), found = self.throws, []
        shared, own = uniform[:, :2], uniform[:, 2:].reshape(len(gain), 4, -1)
        for chains in np.split(np.arange(own.shape[2]), 2):
            uniform = np.hstack([shared, own[..., chains].reshape(len(gain), -1)])
            start = Stance(*(x[chains] for x in self.start))
            throws = Throws(uniform, momentum[:, chains], gain)
            found.append(self._replace(start=start, throws=throws))
        return found


class Passage(NamedTuple):
    """By transition."""

    end: Landing
    accepted: Any
    steps: Any
    step: Any  # For the next.


def mean_steps(time: Any, step: Any) -> Any:
    """In a trajectory."""
    middle = xp.sort(step)[(len(step) - 1) // 2 : len(step) // 2 + 1]
    return xp.clip(time / middle.mean(), 1, MAX_STEPS)  # `median` compiles slowly.


def transition(
    density: Density, heavy: int, walk: Walk, here: Stance, throw: Throws
) -> tuple[Stance, Passage]:
    (length, rounding), moving = throw.uniform[:2], walk.time > 0
    kind, short, usual, level = throw.uniform[2:].reshape(4, -1)
    length = 1 + walk.jitter * (length - 0.5)
    steps = jnp.floor(mean_steps(walk.time, here.step) * length + rounding)
    steps = jnp.maximum(steps, 1).astype(int)
    # Steps of many sizes reach into necks that the usual one would jump over.
    step = here.step * jnp.where(
        kind < 0.15 * walk.jitter, 0.1 + 0.7 * short, 0.8 + 0.4 * usual
    )
    noise = jnp.where(moving, here.noise, throw.momentum)
    launch = *here[1:3], throw.momentum, step * moving, steps, walk.metric
    end = trajectory(density, heavy, Launch(noise, *launch))
    chance = jnp.exp(-end.error.clip(0)) * ~end.diverged
    accepted = moving & (level < chance)
    excess = jnp.where(walk.together, chance.mean(), chance) - ACCEPTANCE
    step = jnp.minimum(here.step * jnp.exp(throw.gain * excess), walk.longest)
    there = Stance(
        jnp.where(accepted[:, None], end.noise, here.noise),
        jnp.where(accepted, end.log_density, here.log_density),
        jnp.where(accepted[:, None], end.slopes, here.slopes),
        jnp.where(throw.gain > 0, step, here.step),
    )
    return there, Passage(end, accepted, steps, there.step)


def transitions(density: Density, heavy: int, walk: Walk) -> Passage:
    """Rows beyond the count are zero."""

    @jax.jit
    def one(index: Array, here: Stance) -> tuple[Stance, Passage]:
        throw = jax.tree.map(lambda x: x[index], walk.throws)
        return transition(density, heavy, walk, here, throw)

    def add(index: Array, carry: tuple[Stance, Passage]) -> tuple[Stance, Passage]:
        there, passage = one(index, carry[0])
        return there, jax.tree.map(lambda x, y: x.at[index].set(y), carry[1], passage)

    room, first = len(walk.throws.gain), jnp.zeros_like(walk.count)
    shapes = jax.eval_shape(one, first, walk.start)[1]
    blank = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), shapes)
    return lax.fori_loop(first, walk.count, add, (walk.start, blank))[1]
