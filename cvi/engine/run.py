"""Climb from several starts through one compiled step, and keep the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from cvi.engine.step import Info, State, init, step
from cvi.messages.block import Block, Inputs, Q

CLEARLY_WORSE = 10.0  # Nats behind the best start.
APART = 3.0  # Sds between two optima that are not the same one.
MAX_FAILURES = 5  # Steps without a finite gradient, before a start is given up.
MAX_ATTEMPTS = 24  # Starting points to try for one that has a finite gradient.

Step = Callable[[Inputs, State, np.ndarray, float], tuple[State, Info]]


@dataclass
class Climb:
    """The course of one start."""

    state: State
    shares: list[np.ndarray] = field(default_factory=list)
    elbos: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    converged: bool = False
    failed: bool = False
    interrupted: bool = False

    @property
    def settled_shares(self) -> np.ndarray:
        """The last shares of the ELBO or, if noisy, their mean over the averaged steps."""
        count = max(int(control.count) for control in self.state.controls.values())
        finite = [shares for shares in self.shares if np.isfinite(shares).all()]
        return (
            np.mean(finite[-(count // 2 + 1) :], axis=0)
            if finite
            else np.array(-np.inf)
        )

    @property
    def elbo(self) -> float:
        return float(self.settled_shares.sum())


def compile_step(blocks: Sequence[Block]) -> Step:
    def keyed(inputs: Inputs, state: State, bits: Any, step_size: Any) -> Any:
        keys = jax.random.wrap_key_data(bits, impl="threefry2x32")
        return step(blocks, inputs, state, keys, step_size)

    return jax.jit(keyed)


@dataclass
class Search:
    """One run's starts, and the settings that they share."""

    blocks: Sequence[Block]
    step: Step
    inputs: Inputs
    rng: np.random.Generator
    max_steps: int
    step_size: float
    one_step: bool  # Whether the first step is known to be the last.
    report: Callable[[int, Climb], None]
    climbs: list[Climb] = field(default_factory=list)
    failures: list[Climb] = field(default_factory=list)

    @property
    def best(self) -> Climb:
        """The highest start; among ones that tie, one that ran to its end."""
        top = max(self.climbs, key=lambda climb: climb.elbo)
        finished = (c for c in self.climbs if c.converged and self.agree(c, top))
        return max(finished, key=lambda climb: climb.elbo, default=top)

    def separation(self, a: Climb, b: Climb) -> float:
        p, q = jax.device_get((a.state.q, b.state.q))
        return max(x.separation(p[x.name], q[x.name]) for x in self.blocks)

    def agree(self, a: Climb, b: Climb) -> bool:
        noise = sum(np.std(c.elbos[-3:]) for c in (a, b) if len(c.elbos) > 2)
        margin = 0.5 + 2 * noise * any(block.stochastic for block in self.blocks)
        return abs(a.elbo - b.elbo) < margin and self.separation(a, b) < APART

    def rivals(self) -> list[Climb]:
        """Starts that ended elsewhere, with an ELBO that may matter."""
        best = self.best
        return [
            climb
            for climb in self.climbs
            if climb.converged
            and climb.elbo > best.elbo - CLEARLY_WORSE / 2
            and self.separation(climb, best) >= APART
        ]

    def run(self, starts: int, most: int, first: Q | None = None) -> None:
        """Run `starts` starts, and up to `most` until two find the best optimum."""
        for attempt in range(most + MAX_ATTEMPTS):
            q = {b.name: b.start(self.inputs, self.rng, attempt) for b in self.blocks}
            climb = self.climb(first if first is not None and not attempt else q)
            (self.failures if climb.failed else self.climbs).append(climb)
            count = len(self.climbs)
            if (
                climb.interrupted
                or count >= most
                or (count >= starts and self.confirmed())
            ):
                return
            if self.one_step:
                return

    def confirmed(self) -> bool:
        best = self.best
        return not best.converged or sum(self.agree(c, best) for c in self.climbs) > 1

    def climb(self, q: Q) -> Climb:
        climb = Climb(init(self.blocks, q))
        leader = self.best if self.climbs else None
        try:
            while len(climb.elbos) < self.max_steps:
                info = self.advance(climb)
                self.report(len(self.climbs), climb)
                if climb.converged or climb.failed:
                    break
                if leader and info.arrived and self.is_redundant(climb, leader):
                    break
        except KeyboardInterrupt:
            if not climb.elbos and not leader:
                raise
            climb.interrupted = True
        return climb

    def advance(self, climb: Climb) -> Info:
        bits = self.rng.integers(2**32, size=(len(self.blocks), 2), dtype=np.uint32)
        state, info = self.step(self.inputs, climb.state, bits, self.step_size)
        info = jax.device_get(info)
        climb.state = state
        climb.shares.append(info.shares)
        climb.elbos.append(float(info.shares.sum()))
        climb.rates.append(float(info.rate))
        bad = np.sum(~np.isfinite(climb.elbos[-4 * MAX_FAILURES :]))
        climb.failed = bad >= min(MAX_FAILURES, len(climb.elbos))
        settled = bool(info.converged) or self.one_step
        climb.converged = settled and bool(np.isfinite(climb.elbos[-1]))
        return info

    def is_redundant(self, climb: Climb, leader: Climb) -> bool:
        """Whether a start has joined the leader, or has come to rest far below it."""
        behind = climb.elbo < leader.elbo - CLEARLY_WORSE - 3 * np.std(climb.elbos[-4:])
        return behind or (leader.converged and self.agree(climb, leader))
