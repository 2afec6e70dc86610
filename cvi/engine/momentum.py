"""Momentum for the family blocks, which creep along ridges that q cuts across.

A stride starts from η + β (η − η_previous), with Nesterov's β, and β restarts when the
ELBO falls (O'Donoghue and Candès, 2015). Without noise a stride is one sweep, and one
that falls is taken again from η. With noise it is several, so that the noise which a
leap amplifies has died away by its end. A creep is then too slow for any one block to
see, so they all take full steps until the ELBO has levelled off, and then all average.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import Q
from cvi.blocks.family import FamilyBlock
from cvi.engine.control import State
from cvi.engine.step import Engine, Info
from cvi.families import Family

PLAIN_STEPS = 8  # Most fits that will be quick are over by then.
NOISY_STRIDE = 8  # Sweeps in which the noise that a leap amplifies dies away.
# The ELBO is checked for a rise at steps that grow by a fifth, so that the cost of
# waiting stays in proportion; it has levelled off if two checks in a row find none.
FIRST_CHECK, CHECK_GROWTH, LEVEL_CHECKS = 18, 1.2, 2
LEVEL_RISE, LEVEL_SLOPE = 0.1, 0.003  # What counts as level: nats, and nats per step.


@dataclass
class Momentum:
    """One start's momentum, and its place in the schedule."""

    elbos: list[float] = field(default_factory=list)  # The family blocks' shares.
    rates: list[float] = field(default_factory=list)
    previous: Q | None = None  # At the end of the stride before the last.
    run: int = 0  # Strides since the last restart.
    next_check: float = FIRST_CHECK
    level: int = 0  # Checks in a row that found no rise.
    count: int = 0  # Of averaged steps; zero until averaging begins.

    def advance(
        self,
        engine: Engine,
        step: Callable[[State], tuple[State, Info]],
        state: State,
    ) -> tuple[State, Info]:
        """Take one step; `step` returns its info on the host."""
        paced = [x for x in engine.blocks if isinstance(x, FamilyBlock) and x.creeps]
        mine = np.array([block in paced for block in engine.blocks])
        noisy = [block.name for block in paced if block.stochastic]
        if not paced or engine.plate:  # Batches are too noisy to tell a rise.
            return step(state)
        state = self.schedule(noisy, state) if noisy else state
        ahead = self.leap(paced, state, NOISY_STRIDE if noisy else 1)
        after, info = step(ahead)
        floor = -np.inf if noisy or not self.elbos else self.elbos[-1]
        if ahead is not state and not info.shares[mine].sum() > floor:
            (after, info), self.run = step(state), 0
        self.elbos.append(float(info.shares[mine].sum()))
        self.rates.append(float(info.rate))
        if noisy and not self.count:
            info = info._replace(arrived=np.False_, converged=np.False_)  # ty: ignore
        return after, info

    def leap(self, blocks: Sequence[FamilyBlock], state: State, stride: int) -> State:
        """The state to step from, which is ahead of this one as a stride begins."""
        if self.count or len(self.elbos) % stride or len(self.elbos) < PLAIN_STEPS:
            return state
        previous, self.previous = self.previous, state.q
        noise = (
            0
            if stride == 1
            else 2 * np.median(np.abs(np.diff(self.elbos[-5 * stride :])))
        )
        rose = (
            previous is not None and self.elbos[-1] >= self.elbos[-1 - stride] - noise
        )
        self.run = self.run + 1 if rose else 0
        if previous is None or self.run < 2:
            return state
        names, families = zip(*((b.name, b.form.family) for b in blocks), strict=True)
        now, before = ([q[name] for name in names] for q in (state.q, previous))
        etas = overshoot(families, now, before, self.run / (self.run + 3))
        return state._replace(q={**state.q, **dict(zip(names, etas, strict=True))})

    def schedule(self, names: Sequence[str], state: State) -> State:
        """Set every noisy block's count of averaged steps."""
        if self.count:
            self.count += 1
        elif len(self.elbos) >= self.next_check:
            self.next_check *= CHECK_GROWTH
            *_, middle, last = np.array_split(self.elbos, 4)
            slack = np.std(last) / 4 + LEVEL_RISE + LEVEL_SLOPE * len(last)
            rising = np.median(last) > np.median(middle) + slack
            self.level = 0 if rising else self.level + 1
            if self.level >= LEVEL_CHECKS:
                # A window of averaging opens at a power of two, at the rate now in use.
                rate = max(float(np.mean(self.rates[-len(last) :])), 1e-2)
                self.count = 2 ** max(2, int(np.ceil(np.log2(2 / rate))))
        controls = dict(state.controls)
        for name in names:
            count = cast(Array, np.asarray(self.count, controls[name].count.dtype))
            controls[name] = controls[name]._replace(count=count)
        return state._replace(controls=controls)


@partial(jax.jit, static_argnums=0)
def overshoot(
    families: tuple[Family, ...], now: list[Array], before: list[Array], beta: float
) -> list[Array]:
    """Carry on from `before` past `now`, where that stays well in the domain."""

    def onward(family: Family, x: Array, y: Array) -> Array:
        inside = family.contains(x + 2 * beta * (x - y))
        return jnp.where(inside[..., None], x + beta * (x - y), x)

    # On a mesh an η is a pytree of shards.
    triples = zip(families, now, before, strict=True)
    return [jax.tree.map(partial(onward, family), x, y) for family, x, y in triples]
