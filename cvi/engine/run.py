"""Climb from several starts through one compiled step, and keep the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from cvi.blocks.block import Block, Inputs, Q
from cvi.devices.compile import jit
from cvi.devices.sharded import fetch, magnitude
from cvi.engine.accelerate import Pace
from cvi.engine.step import Info, State, init, step

CLEARLY_WORSE = 10.0  # Nats behind the best start.
APART = 3.0  # Sds between two optima that are not the same one.
PATIENCE = 20  # Steps over which a start's progress is judged.
BOUNDLESS = 1e40
MAX_FAILURES = 5  # Steps without a finite gradient, before a start is given up.
ROUNDS = 3  # Of starts, which may go to confirming the best whatever they cost.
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
    joined: bool = False  # Whether it was stopped on reaching a converged start.
    failed: bool = False
    misled: bool = False  # Whether its batches settled where all rows do not.
    pace: Pace = field(default_factory=Pace)

    def record(self, elbo: Any, rate: Any) -> None:
        """Note a step, and give up after too many without a finite ELBO."""
        self.elbos.append(float(elbo))
        self.rates.append(float(rate))
        bad = np.sum(~np.isfinite(self.elbos[-4 * MAX_FAILURES :]))
        self.failed = bool(bad >= min(MAX_FAILURES, len(self.elbos)))

    @property
    def settled_shares(self) -> np.ndarray:
        """The last shares of the ELBO or, if noisy, their recent mean."""
        recent = np.array(self.shares[-self.averaged - MAX_FAILURES :])
        finite = recent[np.isfinite(recent).all(axis=-1)][-self.averaged :]
        return finite.mean(axis=0) if len(finite) else np.array(-np.inf)

    @property
    def averaged(self) -> int:
        """The number of last steps that differ by noise alone."""
        counts = (
            int(np.asarray(control.count)) for control in self.state.controls.values()
        )
        return max(counts) // 2 + 1

    def is_lost(self) -> bool:
        """Whether the last steps have all failed, or have run off towards infinity."""
        if len(self.rates) % PATIENCE:
            return False
        sizes = map(magnitude, jax.tree.leaves(self.state.q))
        return not any(self.rates[-PATIENCE:]) or max(sizes, default=0) > BOUNDLESS

    @property
    def noise(self) -> float:
        return float(np.std(self.elbos[-self.averaged :]))

    @property
    def elbo(self) -> float:
        return float(self.settled_shares.sum()) if self.shares else -np.inf


def compile_step(blocks: Sequence[Block], work: float) -> Step:
    def keyed(inputs: Inputs, state: State, bits: Any, step_size: Any) -> Any:
        keys = jax.random.wrap_key_data(bits, impl="threefry2x32")
        state, info = step(blocks, inputs, state, keys, step_size)
        # A weakly typed result would compile the step again when it is passed back.
        return jax.tree.map(lambda x: x.astype(x.dtype), state), info

    return jit(keyed, work)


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
    report: Callable[[int, Climb], None] = lambda start, climb: None
    climbs: list[Climb] = field(default_factory=list)

    @property
    def best(self) -> Climb:
        """The highest start; among ones that tie, one that ran to its end."""
        top = max(self.climbs, key=lambda climb: climb.elbo)
        finished = (c for c in self.climbs if c.converged and self.agree(c, top))
        return max(finished, key=lambda climb: climb.elbo, default=top)

    def apart(self, a: Climb, b: Climb) -> list[str]:
        """Name the blocks in which two starts put their latents in different places."""
        return [
            x.name
            for x in self.blocks
            if x.tells_starts_apart
            and not x.separation(*fetch((a.state.q[x.name], b.state.q[x.name]))) < APART
        ]

    def tie(self, a: Climb, b: Climb) -> bool:
        """Whether two starts are equally high, as they are if only labels differ."""
        return abs(a.elbo - b.elbo) < 0.5 + 2 * (a.noise + b.noise)

    def agree(self, a: Climb, b: Climb) -> bool:
        return self.tie(a, b) and not self.apart(a, b)

    def confirms(self, climb: Climb, best: Climb) -> bool:
        """Whether a start that ran its course found the best one's latents."""
        return (self.has_ended(climb) or climb.joined) and not self.apart(climb, best)

    def has_ended(self, climb: Climb) -> bool:
        """Whether it converged or, where even the best start has not, came to rest."""
        return climb.converged or not (self.best.converged or self.is_rising(climb))

    def is_rising(self, climb: Climb) -> bool:
        """Whether it ran out of steps, and the last half of them gained on the rest."""
        if climb.converged or len(climb.elbos) < self.max_steps:
            return False
        if len(climb.elbos) < 2 * PATIENCE:
            return True
        earlier, later = np.array_split(climb.elbos[len(climb.elbos) // 2 :], 2)
        noise = np.nanstd(later) / len(later) ** 0.5
        return not np.nanmedian(later) - np.nanmedian(earlier) < 0.01 + 4 * noise

    def run(self, starts: int, most: int, adjust: Callable[[Q], Q]) -> None:
        """Run `starts` starts, and up to `most` until two find the best optimum.

        After some rounds it goes on only while steps are left. `adjust` may replace the
        first starting point.
        """
        for attempt in range(most + MAX_ATTEMPTS):
            q = self.start(attempt)
            self.attempt(q if attempt else adjust(q))
            count = len(self.climbs)
            if count >= most or (count >= starts and self.confirmed()):
                return
            if self.one_step or (count >= ROUNDS * starts and self.is_spent()):
                return

    def improve(self, most: int) -> bool:
        """Spend the steps that are left on starts; say if one ends clearly higher."""
        goal = self.best.elbo + CLEARLY_WORSE
        for attempt in range(len(self.climbs), most):
            if self.is_spent() or (self.best.elbo > goal and self.confirmed()):
                break
            self.attempt(self.start(attempt))
        return self.best.elbo > goal

    def is_spent(self) -> bool:
        """Whether all starts together have taken as many steps as one may."""
        return sum(len(climb.elbos) for climb in self.climbs) >= self.max_steps

    def start(self, attempt: int) -> Q:
        return {b.name: b.start(self.inputs, self.rng, attempt) for b in self.blocks}

    def confirmed(self) -> bool:
        best = self.best
        others = (climb for climb in self.climbs if climb is not best)
        return not best.converged or any(
            self.confirms(c, best) or (c.converged and self.tie(c, best))
            for c in others
        )

    def attempt(self, q: Q) -> Climb:
        """Climb from q, and keep the start if it has an ELBO, even on an interrupt."""
        climb = self.begin(q)
        try:
            self.climb(climb)
        finally:
            if not climb.failed and np.isfinite(climb.elbo):
                self.climbs.append(climb)
        return climb

    def begin(self, q: Q) -> Climb:
        return Climb(init(self.blocks, q))

    def climb(self, climb: Climb) -> None:
        leader = self.best if self.climbs else None
        while len(climb.elbos) < self.max_steps:
            info = self.advance(climb)
            self.report(len(self.climbs), climb)
            if climb.converged or climb.failed or climb.is_lost():
                break
            if leader and self.is_redundant(climb, leader, bool(info.arrived)):
                break

    def arguments(self, state: State) -> tuple:
        """What `step` takes."""
        bits = self.rng.integers(2**32, size=(len(self.blocks), 2), dtype=np.uint32)
        return self.inputs, state, bits, self.step_size

    def advance(self, climb: Climb) -> Info:
        inputs, _, *settings = self.arguments(climb.state)

        def take(state: State) -> tuple[State, Info]:
            state, info = self.step(inputs, state, *settings)
            return state, jax.device_get(info)

        climb.state, info = climb.pace.advance(self.blocks, take, climb.state)
        climb.record(info.shares.sum(), info.rate)
        climb.shares.append(np.asarray(info.shares))
        settled = bool(info.converged) or self.one_step
        climb.converged = settled and bool(np.isfinite(climb.elbos[-1]))
        return info

    def is_redundant(self, climb: Climb, leader: Climb, arrived: bool) -> bool:
        """Whether a start has joined the leader, or will stay far below it."""
        lag = leader.elbo - climb.elbo
        if lag < CLEARLY_WORSE:
            climb.joined = leader.converged and self.agree(climb, leader)
            return climb.joined
        recent = climb.elbos[-PATIENCE:]
        if arrived:
            return lag > CLEARLY_WORSE + 3 * float(np.std(recent[-4:]))
        slow = (recent[-1] - recent[0]) * 10 < lag
        return slow and len(climb.elbos) > 2 * len(leader.elbos) + PATIENCE
