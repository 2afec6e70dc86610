"""The course of one start."""

import time
from dataclasses import dataclass, field

import jax
import numpy as np

from cvi.devices.sharded import largest_entry
from cvi.engine.control import State
from cvi.engine.momentum import Momentum
from cvi.engine.step import Info

PATIENCE = 20  # Steps over which a start's progress is judged.
BOUNDLESS = 1e40  # Beyond float32, and so beyond any value that a model means.
MAX_FAILURES = 5  # Steps without a finite gradient, before a start is given up.


@dataclass
class Climb:
    state: State
    shares: list[np.ndarray] = field(default_factory=list)
    elbos: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # At the end of each step.
    converged: bool = False
    joined: bool = False  # Whether it was stopped on reaching a converged start.
    seconded: bool = False  # Whether it began where two starts of another plan ended.
    resumed: bool = False  # Whether it began where an earlier fit ended.
    failed: bool = False
    misled: bool = False  # Whether its batches settled where all rows do not.
    momentum: Momentum = field(default_factory=Momentum)
    bits: np.ndarray | None = None  # The random words of the last step.
    # The blocks in which its state last differed from another: rows make that costly.
    compared: tuple[State, State, list[str]] | None = None

    def record(self, info: Info) -> None:
        """Note a step, and give up after too many without a finite ELBO."""
        self.shares.append(np.asarray(info.shares))
        self.elbos.append(float(info.shares.sum()))
        self.rates.append(float(info.rate))
        self.times.append(time.monotonic())
        bad = np.sum(~np.isfinite(self.elbos[-4 * MAX_FAILURES :]))
        self.failed = bool(bad >= min(MAX_FAILURES, len(self.elbos)))

    def course(self, began: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each step's ELBO and rate, and its seconds since the run began."""
        return np.array(self.elbos), np.array(self.rates), np.array(self.times) - began

    @property
    def settled_shares(self) -> np.ndarray:
        """The last shares of the ELBO or, if noisy, their recent mean."""
        recent = np.array(self.shares[-self.averaged - MAX_FAILURES :])
        finite = recent[np.isfinite(recent).all(axis=-1)][-self.averaged :]
        return finite.mean(axis=0) if len(finite) else np.array(-np.inf)

    @property
    def averaged(self) -> int:
        """The number of last steps that differ by noise alone."""
        counts = (int(np.asarray(x.count)) for x in self.state.controls.values())
        return max(counts, default=0) // 2 + 1

    def is_approaching(self) -> bool:
        """Whether the last step moved every block, and none has begun to average."""
        counts = (np.asarray(x.count) for x in self.state.controls.values())
        return self.rates[-1] > 0 and not any(counts)

    def is_lost(self) -> bool:
        """Whether the last steps have all failed, or have run off towards infinity."""
        if len(self.rates) % PATIENCE:
            return False
        sizes = map(largest_entry, jax.tree.leaves(self.state.q))
        return not any(self.rates[-PATIENCE:]) or max(sizes, default=0) > BOUNDLESS

    @property
    def noise(self) -> float:
        return float(np.std(self.elbos[-self.averaged :]))

    @property
    def elbo(self) -> float:
        return float(self.settled_shares.sum()) if self.shares else -np.inf
