"""Climb from several starts through one compiled step, and keep the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cvi.blocks.block import Block, Inputs, Q
from cvi.blocks.relabel import aligned, mixture_labels
from cvi.blocks.topics import start_topics
from cvi.devices.sharded import fetch
from cvi.engine.climb import PATIENCE, Climb
from cvi.engine.control import State
from cvi.engine.host import HostPass
from cvi.engine.step import Engine, Info, Pass

CLEARLY_WORSE = 10.0  # Nats behind the best start: a 22,000th of its mass.
TIE = 0.5  # Nats between two starts that are equally high, but for their noise.
APART = 3.0  # Sds between two optima that are not the same one.
ROUNDS = 3  # Of starts, which may go to confirming the best whatever they cost.
MOST_HELD = 30  # Steps, in which a trust region can grow to any size.
MAX_ATTEMPTS = 24  # Starting points to try for one that has a finite gradient.


@dataclass
class Search:
    """One run's starts, and the settings that they share."""

    blocks: Sequence[Block]
    engine: Engine
    one_pass: Pass
    inputs: Inputs
    rng: np.random.Generator
    max_steps: int
    step_size: float
    one_step: bool  # Whether the first step is known to be the last.
    report: Callable[[int, Climb], None] = lambda start, climb: None
    climbs: list[Climb] = field(default_factory=list)
    # Whether a start approaches on one set of draws. Each step then begins at the
    # points that the last one tried, which halves the work.
    keeps_draws: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.one_pass, HostPass):
            self.one_pass = self.one_pass.fresh()

    @property
    def best(self) -> Climb:
        """The highest start; among ones that tie, one that ran to its end."""
        top = max(self.climbs, key=lambda climb: climb.elbo)
        finished = (c for c in self.climbs if c.converged and self.agree(c, top))
        return max(finished, key=lambda climb: climb.elbo, default=top)

    def apart(self, a: Climb, b: Climb) -> list[str]:
        """Name the blocks in which two starts put their latents in different places.

        Starts that tie may number a mixture's components as they like.
        """
        if a.compared and a.compared[0] is a.state and a.compared[1] is b.state:
            return a.compared[2]
        blocks = [x for x in self.blocks if x.tells_starts_apart and a is not b]
        q, other = fetch([{x.name: c.state.q[x.name] for x in blocks} for c in (a, b)])
        other = aligned(blocks, q, other) if self.tie(a, b) else other
        gaps = {x.name: x.separation(q[x.name], other[x.name]) for x in blocks}
        names = [name for name, gap in gaps.items() if not gap < APART]
        a.compared = a.state, b.state, names
        return names

    def tie(self, a: Climb, b: Climb) -> bool:
        """Whether two starts are equally high, as they are if only labels differ."""
        return abs(a.elbo - b.elbo) < TIE + 2 * (a.noise + b.noise)

    def agree(self, a: Climb, b: Climb) -> bool:
        return a is b or (self.tie(a, b) and not self.apart(a, b))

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

    def run(self, starts: int, most: int, if_rough: int = 0) -> None:
        """Run `starts` starts, and up to `most` until two find the best optimum.

        After some rounds it goes on only while steps are left. If some start ends far
        lower, it runs at least `if_rough`.
        """
        for attempt in range(most + MAX_ATTEMPTS):
            self.attempt(self.start(attempt))
            count = len(self.climbs)
            fair = count - sum(map(self.is_stale, self.climbs))
            enough = fair >= starts and (fair >= if_rough or not self.is_rough())
            if count >= most or (enough and self.confirmed()):
                return
            if self.one_step or (count >= ROUNDS * starts and self.is_spent()):
                return

    def is_stale(self, climb: Climb) -> bool:
        """Whether it came from an earlier fit, and so far has been of no use."""
        return climb.resumed and not self.agree(climb, self.best)

    def is_rough(self) -> bool:
        """Whether a start ended far below another, so that two may agree by chance."""
        return bool(np.ptp([climb.elbo for climb in self.climbs]) > CLEARLY_WORSE)

    def is_spent(self) -> bool:
        """Whether all starts together have taken as many steps as one may."""
        return sum(len(climb.elbos) for climb in self.climbs) >= self.max_steps

    def start(self, attempt: int) -> Q:
        q = {b.name: b.start(self.inputs, self.rng, attempt) for b in self.blocks}
        return {**q, **start_topics(self.blocks, self.inputs, self.rng)}

    def begin(self, q: Q) -> State:
        return self.engine.begin(q)

    def is_seconded(self) -> bool:
        """Whether a start that another plan found twice has led to the best optimum."""
        return any(x.seconded and self.confirms(x, self.best) for x in self.climbs)

    def confirmed(self) -> bool:
        best = self.best
        others = (climb for climb in self.climbs if climb is not best)
        return not best.converged or any(
            self.confirms(c, best) or (c.converged and self.tie(c, best))
            for c in others
        )

    def attempt(self, q: Q) -> Climb:
        """Climb from q, and keep the start if it has an ELBO, even on an interrupt."""
        climb = Climb(self.begin(q))
        try:
            self.climb(climb, self.best if self.climbs else None)
        finally:
            if not climb.failed and np.isfinite(climb.elbo):
                self.climbs.append(climb)
        return climb

    def climb(self, climb: Climb, leader: Climb | None) -> None:
        labels = self.clustered(climb.state.q)
        while len(climb.elbos) < self.max_steps:
            info = self.advance(climb)
            # Scales that are still far too large would wash the clusters out.
            if labels and info.rate < self.step_size and len(climb.elbos) < MOST_HELD:
                climb.state = climb.state._replace(q={**climb.state.q, **labels})
            else:
                labels = {}
            self.report(len(self.climbs), climb)
            if climb.converged or climb.failed or climb.is_lost():
                break
            if leader and self.is_redundant(climb, leader, bool(info.arrived)):
                break

    def clustered(self, q: Q) -> Q:
        """The labels that start from clusters of the data."""
        blocks = mixture_labels(self.engine.blocks)
        return {x.name: q[x.name] for x in blocks if x.starter.measured}

    def pass_inputs(self) -> Inputs:
        return self.inputs

    def arguments(self, state: State) -> tuple[Inputs, State, np.ndarray, float]:
        """What `one_pass` takes."""
        bits = self.rng.integers(2**32, size=(len(state.q), 2), dtype=np.uint32)
        return self.pass_inputs(), state, bits, self.step_size

    def first_calls(self, q: Q) -> list[tuple[Callable, tuple]]:
        """Its programs, with arguments for which to compile them ahead."""
        if isinstance(self.one_pass, HostPass):
            return list(self.one_pass.calls(self.inputs, q).values())
        return [(self.one_pass, self.arguments(self.begin(q)))]

    def advance(self, climb: Climb) -> Info:
        inputs, _, bits, step_size = self.arguments(climb.state)
        if self.keeps_draws and climb.bits is not None and climb.is_approaching():
            bits = climb.bits
        climb.bits = bits

        def take(state: State) -> tuple[State, Info]:
            state, info = self.one_pass(inputs, state, bits, step_size)
            return state, Info(*map(np.asarray, info))

        climb.state, info = climb.momentum.advance(self.engine, take, climb.state)
        climb.record(info)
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
        return slow and len(climb.elbos) > 2 * self.pace(leader) + PATIENCE

    def pace(self, leader: Climb) -> float:
        """The steps that the leader took or, if it was resumed, would have taken."""
        fresh = (len(x.elbos) for x in self.climbs if not x.resumed)
        return len(leader.elbos) + (next(fresh, np.inf) if leader.resumed else 0)
