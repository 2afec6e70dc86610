"""Hamiltonian chains that move in step, on the host, around one compiled gradient.

The integrator follows a standard normal exactly, by a rotation, and is kicked by the
rest of the density (Shahbaba et al., 2014). The better q is, the longer its steps. That
would strand a chain in a heavy tail, so coordinates that may have one take leapfrogs.
"""

from dataclasses import dataclass, field

import jax
import numpy as np

from cvi.correct.metric import Metric
from cvi.correct.space import Points, Space, Watch, join_draws

DIVERGENT = 1000.0  # An error in the energy, as in Stan.
SOUND = 10.0  # A trajectory with a smaller error was on course when it met a NaN.
QUARTER_TURN = np.pi / 2  # In this time, a standard normal forgets where it was.
ACCEPTANCE = 0.8  # The target of the step's adaptation, as in Stan.
MAX_STEPS = 128  # Of a trajectory, so that a step which collapses has a bounded cost.
CALL = 2e5  # The work that a call costs, whatever it computes.


@dataclass
class Chains:
    """`space.evaluate` must give the gradient as its points' `extra`."""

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
    crossings: list[tuple[Points, Points]] = field(default_factory=list)  # Into NaN.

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
        with np.errstate(all="ignore"):
            end, error = self.integrate(step[:, None], steps)
        chance = np.exp(-error.clip(0))
        self.points = choose(rng.uniform(size=count) < chance, end, self.points)
        self.spent += steps * self.call
        self.watch("moves", steps * self.call)
        return chance

    def integrate(self, step: np.ndarray, steps: int) -> tuple[Points, np.ndarray]:
        """Give the end of a trajectory, and its error in the energy."""
        metric, points = self.metric, self.points
        turns = np.arange(self.space.size) >= self.space.heavy
        cos, sin = np.where(turns, np.cos(step), 1), np.where(turns, np.sin(step), step)
        back = turns * sin
        z = metric.whiten(points.noise)
        momentum = self.rng.standard_normal(z.shape)
        start = np.sum(momentum**2, axis=1) / 2 - points.log_density
        kick = (metric.pull(points.extra) + turns * z) * step / 2
        error, alive = np.zeros(len(z)), np.ones(len(z), bool)
        for _ in range(steps):
            momentum += kick
            z, momentum = cos * z + sin * momentum, cos * momentum - back * z
            before, points = points, self.space.evaluate(metric.place(z))
            kick = (metric.pull(points.extra) + turns * z) * step / 2
            momentum += kick
            energy = np.einsum("ij,ij->i", momentum, momentum) / 2 - points.log_density
            if (ended := alive & ~(np.abs(energy - start) < DIVERGENT)).any():
                self.note(ended, error < SOUND, before, points)
                alive &= ~ended
                if not alive.any():
                    break
            if not alive.all():  # The rest wait at the centre, where nothing is slow.
                z[~alive] = momentum[~alive] = kick[~alive] = 0
            error = energy - start
        return points, np.where(alive, error, np.inf)

    def note(
        self, ended: np.ndarray, sound: np.ndarray, before: Points, after: Points
    ) -> None:
        """Sort trajectories that ended early. To leave the support is no divergence."""
        crossed = ended & sound & ~(after.log_density < np.inf)
        outside = ended & sound & (after.log_density == -np.inf)
        self.divergences += int(np.sum(ended & ~crossed & ~outside))
        if crossed.any():
            self.crossings.append((before.take(crossed), after.take(crossed)))

    def run(self, length: int, stride: int) -> Points:
        """Move at least `length` times, and keep every `stride`-th state."""
        visited = []
        for _ in range(0, length, stride):
            for _ in range(stride):
                self.move()
            visited.append(self.points)
        return join_draws(visited)

    def adapt(self, length: int, together: bool = False) -> Points:
        """Move while finding the step: at first each chain's, so that none is stuck."""
        visited, logs, counts = [], [], (self.divergences, list(self.crossings))
        self.step = np.minimum(self.step, self.longest)
        for index in range(length):
            chance = self.move()
            excess = (chance.mean() if together else chance) - ACCEPTANCE
            change = np.exp(excess / np.sqrt(1 + index / 2))
            self.step = np.minimum(self.step * change, self.longest)
            visited.append(self.points)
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
    def where(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(which.reshape(-1, *[1] * (x.ndim - 1)), x, y)

    return jax.tree.map(where, a, b)
