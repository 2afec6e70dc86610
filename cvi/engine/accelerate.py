"""Pace the family blocks, which creep along ridges because q cuts their dependences.

Each sweep starts from η + β (η − η_previous), with Nesterov's β, and β restarts when the
ELBO falls (O'Donoghue and Candès, 2015). Without noise that sweep is then taken again
from η, so the ELBO never falls. With noise, a creep is too slow for any one block to
see, so they all take full steps until the ELBO has levelled off, and then all average.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cvi.engine.step import Info, State
from cvi.families import Family
from cvi.messages.block import Block, Q
from cvi.messages.family_block import FamilyBlock

PLAIN_STEPS = 8  # Most fits that will be quick are over by then.
FIRST_CHECK, CHECK_GROWTH, LEVEL_CHECKS = 18, 1.3, 2
NOISY_LAG = 3  # Under noise, the ELBO is compared with that so many steps before.


@dataclass
class Pace:
    """One start's momentum, and its place in the schedule."""

    elbos: list[float] = field(default_factory=list)  # The family blocks' shares.
    rates: list[float] = field(default_factory=list)
    previous: Q | None = None
    run: int = 0  # Steps since the last restart.
    next_check: float = FIRST_CHECK
    level: int = 0  # Checks in a row that found no rise.
    count: int = 0  # Of averaged steps; zero until averaging begins.

    def advance(
        self,
        blocks: Sequence[Block],
        step: Callable[[State], tuple[State, Info]],
        state: State,
    ) -> tuple[State, Info]:
        """Take one step; `step` returns its info on the host."""
        mine = np.array([isinstance(block, FamilyBlock) for block in blocks])
        paced = [block for block in blocks if isinstance(block, FamilyBlock)]
        noisy = [block.name for block in paced if block.stochastic]
        if not paced:
            return step(state)
        if noisy:
            state = self.schedule(noisy, state)
        ahead = self.extrapolate(paced, state)
        after, info = step(ahead)
        elbo = float(info.shares[mine].sum())
        if self.elbos and not elbo >= min(self.elbos[-NOISY_LAG if noisy else -1 :]):
            self.run = 0
            if ahead is not state and not (noisy and np.isfinite(elbo)):
                after, info = step(state)
                elbo = float(info.shares[mine].sum())
        self.previous, self.run = state.q, self.run + 1
        self.elbos.append(elbo)
        self.rates.append(float(info.rate))
        if noisy and not self.count:
            info = info._replace(arrived=np.False_, converged=np.False_)
        return after, info

    def extrapolate(self, blocks: Sequence[FamilyBlock], state: State) -> State:
        if (
            self.count
            or self.run < 2
            or len(self.elbos) < PLAIN_STEPS
            or not self.previous
        ):
            return state
        names, families = zip(*((b.name, b.form.family) for b in blocks), strict=True)
        now, before = ([q[name] for name in names] for q in (state.q, self.previous))
        etas = overshoot(families, now, before, (self.run - 1) / (self.run + 2))
        return state._replace(q={**state.q, **dict(zip(names, etas, strict=True))})

    def schedule(self, names: Sequence[str], state: State) -> State:
        """Set every noisy block's count of averaged steps."""
        if self.count:
            self.count += 1
        elif len(self.elbos) >= self.next_check:
            self.next_check *= CHECK_GROWTH
            _, middle, last = np.array_split(self.elbos, 3)
            self.level = (
                0 if np.median(last) > np.median(middle) + 0.1 else self.level + 1
            )
            if self.level >= LEVEL_CHECKS:
                # A window of averaging opens at a power of two, at the rate now in use.
                rate = max(float(np.mean(self.rates[-len(last) :])), 1e-2)
                self.count = 2 ** max(2, int(np.ceil(np.log2(2 / rate))))
        controls = dict(state.controls)
        for name in names:
            count = np.asarray(self.count, controls[name].count.dtype)
            controls[name] = controls[name]._replace(count=count)
        return state._replace(controls=controls)


@partial(jax.jit, static_argnums=0)
def overshoot(families: tuple[Family, ...], now: Any, before: Any, beta: float) -> list:
    """Carry on from `before` past `now`, for each member that stays well in its domain."""
    return [
        jnp.where(
            family.contains(x + 2 * beta * (x - y))[..., None], x + beta * (x - y), x
        )
        for family, x, y in zip(families, now, before, strict=True)
    ]
