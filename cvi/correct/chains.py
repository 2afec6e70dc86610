"""Hamiltonian chains that move in step, on the host, around one compiled trajectory."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from cvi.correct.metric import Metric
from cvi.correct.record import Record
from cvi.correct.space import Points, Space, Watch, join_draws
from cvi.correct.trajectory import Landing, Launch

CHAINS = 8  # Vehtari et al. (2021) ask for at least four.
SOUND = 10.0  # A trajectory with a smaller error was on course when it met a NaN.
QUARTER_TURN = np.pi / 2  # In this time, a standard normal forgets where it was.
ACCEPTANCE = 0.8  # The target of the step's adaptation, as in Stan.
MAX_STEPS = 128  # Of a trajectory, so that a step which collapses has a bounded cost.
CALL = 3e4  # The work that a step costs, whatever it computes.
MAX_RECENT, FEWEST_RECENT = (
    2_000_000,
    24,
)  # The numbers and transitions behind a metric.


def with_trajectory(space: Space, follow: Callable[[Launch], Landing]) -> Space:
    """A space for chains, in which one program also evaluates points."""
    metric = Metric.standard(space.size)

    def evaluate(noise: np.ndarray) -> Points:
        end = follow(Launch.at_rest(np.resize(noise, (CHAINS, space.size)), metric))
        return Points(*end[:4]).take(slice(len(noise)))

    return replace(space, batch=CHAINS, evaluate=evaluate, follow=follow)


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
    # The noise on each side of a step into NaN.
    crossings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    @property
    def steps(self) -> float:
        """In a trajectory, on average."""
        return float(
            np.clip(self.stretch * self.time / np.median(self.step), 1, MAX_STEPS)
        )

    @property
    def call(self) -> float:
        """The work of one step of every chain."""
        return CALL + len(self.step) * self.space.work

    def move(self) -> np.ndarray:
        """Make one transition of every chain, and give its chances of acceptance."""
        rng, count = self.rng, len(self.step)
        steps = int(self.steps * rng.uniform(0.5, 1.5) + rng.uniform()) or 1
        # Steps of many sizes reach into necks that the usual one would jump over.
        step = self.step * np.where(
            rng.uniform(size=count) < 0.15,
            rng.uniform(0.1, 0.8, count),
            rng.uniform(0.8, 1.2, count),
        )
        assert self.space.follow
        noise, log_density, _, slopes = self.points
        momentum = rng.standard_normal(noise.shape)
        end = self.space.follow(
            Launch(
                noise, log_density, slopes, momentum, step, np.array(steps), self.metric
            )
        )
        self.note(end)
        chance = np.exp(-end.error.clip(0)) * ~end.diverged
        self.points = choose(
            rng.uniform(size=count) < chance, Points(*end[:4]), self.points
        )
        self.spent += steps * self.call
        self.watch("moves", steps * self.call)
        return chance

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
        recent = deque(maxlen=max(MAX_RECENT // self.points.noise.size, FEWEST_RECENT))
        for _ in range(length):
            self.move()
            record.add(self.points)
            recent.append(self.points._replace(values={}))
        return join_draws(recent)

    def adapt(self, length: int, together: bool = False) -> Points:
        """Move while finding the step: at first each chain's, so that none is stuck."""
        visited, logs, counts = [], [], (self.divergences, list(self.crossings))
        self.step = np.minimum(self.step, self.longest)
        for index in range(length):
            chance = self.move()
            excess = (chance.mean() if together else chance) - ACCEPTANCE
            change = np.exp(excess / np.sqrt(1 + index / 2))
            self.step = np.minimum(self.step * change, self.longest)
            visited.append(self.points._replace(values={}))
            logs.append(np.log(self.step))
        self.step = np.exp(np.mean(logs[length // 2 :], axis=0))
        self.divergences, self.crossings = counts
        return join_draws(visited)

    def tune(self, points: Points) -> None:
        """Fit the metric to some draws, and the time to their widest direction."""
        self.metric = Metric.fit(points.noise, points.extra)
        spread = self.metric.whiten(points.noise).std(axis=0)
        self.time = QUARTER_TURN * max(spread.max(), 1.0)
        self.spread = np.maximum(spread * (1 - 2 / len(points.noise) ** 0.5), 1)


def choose(which: np.ndarray, a: Points, b: Points) -> Points:
    if which.all():
        return a

    def where(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(which.reshape(-1, *[1] * (x.ndim - 1)), x, y)

    return jax.tree.map(where, a, b)
