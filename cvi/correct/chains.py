"""Hamiltonian chains that move in step, on the host, around one compiled walk."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from cvi.correct.metric import Metric
from cvi.correct.record import Record
from cvi.correct.space import Points, Space, Watch, join_draws
from cvi.correct.trajectory import Landing
from cvi.correct.walk import Passage, Stance, Throws, Walk, mean_steps
from cvi.devices.threads import on_threads

CHAINS = 8  # Vehtari et al. (2021) ask for at least four.
SOUND = 10.0  # A trajectory with a smaller error was on course when it met a NaN.
QUARTER_TURN = np.pi / 2  # In this time, a standard normal forgets where it was.
MANY, LONG_STEP = 300, 0.3
CALL = 3e4  # The work that a step costs, whatever it computes.
# One call makes as many transitions as have this much work in a step, up to so many.
WALK_WORK, MAX_WALK = 5e7, 40
DEAR = 3e4  # The work of a gradient from which two threads share the chains.
# The numbers and transitions behind a metric.
MAX_RECENT, FEWEST_RECENT = 2_000_000, 24


def with_walk(space: Space, follow: Callable[[Walk], Passage]) -> Space:
    """A space for chains, in which one program also evaluates points."""
    if space.threaded and space.work > DEAR:
        follow = partial(in_halves, follow)
    room = int(np.clip(WALK_WORK / (CALL + CHAINS * space.work), 1, MAX_WALK))
    metric, zeros = (
        Metric.standard(space.size, space.heavy),
        np.zeros((CHAINS, space.size)),
    )
    rest = Stance(zeros, np.zeros(CHAINS), zeros, np.ones(CHAINS))

    def evaluate(noise: np.ndarray) -> Points:
        throws = Throws.none(room, CHAINS, space.size)
        throws.momentum.reshape(-1, space.size)[: len(noise)] = noise
        count = np.array(-(-len(noise) // CHAINS))
        end = follow(Walk(rest, throws, count, metric, 0.0, 1.0, False)).end
        return in_turn(Points(*end[:4])).take(slice(len(noise)))

    return replace(space, batch=room * CHAINS, evaluate=evaluate, follow=follow)


def in_halves(follow: Callable[[Walk], Passage], walk: Walk) -> Passage:
    """Walk half of the chains on each of two threads."""
    a, b = on_threads(follow, walk.halves())
    rows = (x._replace(steps=None) for x in (a, b))
    both = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *rows)
    return both._replace(steps=(a.steps + b.steps) / 2)


def in_turn(points: Points) -> Points:
    """From transitions by chains to one axis."""
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), points)


@dataclass
class Chains:
    """Their points have the gradient as `extra`."""

    space: Space
    points: Points
    rng: np.random.Generator
    watch: Watch
    metric: Metric
    step: np.ndarray  # Of each chain.
    time: float = QUARTER_TURN  # Of a trajectory, on average.
    stretch: float = 1.0  # Of that time, where chains have been seen to mix slowly.
    longest: float = QUARTER_TURN  # Step.
    spread: np.ndarray | float = 1.0  # Of the draws in the metric, less its noise.
    spent: float = 0.0
    divergences: int = 0
    strayed: bool = False  # Whether a draw lay in another labelling.
    # The noise on each side of a step into NaN.
    crossings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    @property
    def steps(self) -> float:
        """In a trajectory, on average."""
        return float(mean_steps(self.stretch * self.time, self.step))

    @property
    def call(self) -> float:
        """The work of one step of every chain."""
        return CALL + len(self.step) * self.space.work

    @property
    def jitter(self) -> float:
        """Many latents that allow a long step are near Gaussian, and need little."""
        steady = self.space.size > MANY and self.step.min() > LONG_STEP
        return 0.2 if steady and not self.divergences else 1.0

    def moves(
        self, gains: np.ndarray, together: bool = False
    ) -> Iterator[tuple[Points, np.ndarray]]:
        """Make a transition for each gain; give states and steps, some at a time."""
        assert self.space.follow
        room = self.space.batch // CHAINS
        for own in np.split(gains, range(room, len(gains), room)):
            noise, log_density, _, slopes = self.points
            start = Stance(noise, log_density, slopes, self.step)
            throws = Throws.none(room, *noise.shape).fill(self.rng, own)
            tuning = float(self.stretch * self.time), float(self.longest), together
            walk = Walk(
                start, throws, np.array(len(own)), self.metric, *tuning, self.jitter
            )
            made = jax.tree.map(itemgetter(slice(len(own))), self.space.follow(walk))
            self.note(made.end)
            states = visited(self.points, Points(*made.end[:4]), made.accepted)
            self.points, self.step = states.take(-1), made.step[-1].copy()
            self.spent += made.steps.sum() * self.call
            self.watch("chains", made.steps.sum() * self.call)
            yield states, made.step

    def note(self, end: Landing) -> None:
        """Sort trajectories that ended early. To leave the support is no divergence."""
        abrupt = end.diverged & (end.error < SOUND)
        crossed = abrupt & ~(end.log_density < np.inf)
        outside = abrupt & (end.log_density == -np.inf)
        self.divergences += int(np.sum(end.diverged & ~crossed & ~outside))
        if crossed.any():
            self.crossings.append((end.before[crossed], end.noise[crossed]))

    def run(self, length: int, record: Record) -> Points:
        """Move so many times, and give the last states: enough to fit a metric to."""
        most = max(MAX_RECENT // self.points.noise.size, FEWEST_RECENT)
        recent = deque(maxlen=-(-most * CHAINS // self.space.batch))
        for states, steps in self.moves(np.zeros(length)):
            states = self.folded(states)
            for index in range(len(steps)):
                record.add(states.take(index))
            recent.append(states._replace(values={}))
        return in_turn(join_draws(recent))

    def folded(self, states: Points) -> Points:
        if not self.space.fold:
            return states
        values, stayed = self.space.fold(in_turn(states).values)
        self.strayed |= not stayed.all()
        shaped = {
            name: x.reshape(states.values[name].shape) for name, x in values.items()
        }
        return states._replace(values=shaped)

    def adapt(self, length: int, together: bool = False) -> Points:
        """Move while finding the step: at first each chain's, so that none is stuck."""
        counts = self.divergences, list(self.crossings)
        self.step = np.minimum(self.step, self.longest)
        found = self.moves((1 + np.arange(length) / 2) ** -0.5, together)
        states, steps = join_draws([(x._replace(values={}), y) for x, y in found])
        logs = np.log(steps[length // 2 :]).mean(axis=None if together else 0)
        self.step = np.exp(logs) + np.zeros(len(self.step))
        self.divergences, self.crossings = counts
        return in_turn(states)

    def tune(self, points: Points) -> None:
        """Fit the metric to some draws, and the time to their widest direction."""
        self.metric = Metric.fit(points.noise, points.extra, self.space.heavy)
        spread = self.metric.whiten(points.noise).std(axis=0)
        self.time = QUARTER_TURN * max(spread.max(), 1.0)
        self.spread = np.maximum(spread * (1 - 2 / len(points.noise) ** 0.5), 1)


def visited(start: Points, ends: Points, accepted: np.ndarray) -> Points:
    """By transition and chain, the last end that was accepted."""
    if accepted.all():
        return ends
    times, chains = np.indices(accepted.shape)
    last = np.maximum.accumulate(np.where(accepted, times, -1), axis=0)

    def states(first: np.ndarray, later: np.ndarray) -> np.ndarray:
        found = later[last, chains]
        found[last < 0] = first[chains[last < 0]]
        return found

    return jax.tree.map(states, start, ends)
