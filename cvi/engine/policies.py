"""How fast some blocks step, and when they have converged, by the kind of their noise.

With noise, steps first approach the optimum and then average, which removes it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Block, Q
from cvi.devices.either import either, select, xp
from cvi.engine.update import Limits

PROGRESS = 0.7  # A distance must fall to this share of its best, or the step stalled.
STALLS = 3  # In a row, before averaging over draws begins.
DRIFT = 2.5  # A window drifts if it moves η this many times as far as noise would.
ALIGNED = 1.3  # Two passes drift if their sum has this many times their separate KLs.
SPAN = 16  # The average over batches remembers at least one pass in so many.
START_WEIGHT = 0.25  # In passes, of a start that is near the optimum, but biased.
SLACK = 10.0  # Of the trust region over batches, where a cut step would be a bias.


class Control(NamedTuple):
    """What a policy remembers. Counts are floats, so that SVI can carry them."""

    count: Array  # Steps averaged or, over batches, steps taken.
    stalls: Array  # Steps of the approach that made no progress.
    best: Array  # The distance at the last one that did.
    settled: Array  # The blocks have converged once this reaches one.
    average: Any = None  # The policy's own.


class Signal(NamedTuple):
    """What one step of a policy's blocks showed."""

    distance: Array  # As in `Move`, like the next two, but for all those blocks.
    remaining: Array
    limited: Array
    share: Array | float  # Of the rows that it saw.


def zero() -> Array:
    """On the host, where it compiles nothing."""
    return cast(Array, np.zeros((), jax.dtypes.canonicalize_dtype(float)))


def approach(control: Control, signal: Signal) -> tuple[Array, Control]:
    """Count a stall if a step, though not held back, is no shorter than the best."""
    shorter = (signal.distance < PROGRESS * control.best) | (control.best == 0)
    progress = signal.limited | shorter
    best = select(progress, signal.distance, control.best)
    return progress, control._replace(stalls=control.stalls + ~progress, best=best)


@dataclass(frozen=True)
class Policy(ABC):
    blocks: tuple[Block, ...]  # They share a step size, and converge together.
    tolerance: float  # In KL.

    def begin(self, q: Q) -> Control:
        return Control(zero(), zero(), zero(), zero())

    def limits(self, control: Control, most: Limits, share: Array | float) -> Limits:
        """Narrow a block's limits, for a step on this share of the rows."""
        return most

    @abstractmethod
    def advance(self, control: Control, q: Q, signal: Signal) -> Control:
        """Account for one step, which ended at q."""

    def own(self, q: Q) -> Q:
        return {block.name: q[block.name] for block in self.blocks}

    def kl(self, q: Q, other: Q) -> Array:
        parts = (block.kl(q[block.name], other[block.name]) for block in self.blocks)
        return xp.asarray(sum(parts), float)


class Noiseless(Policy):
    """Full steps, until the Fisher norm of one is small."""

    def advance(self, control: Control, q: Q, signal: Signal) -> Control:
        return control._replace(settled=zero() + (signal.remaining < self.tolerance))


class Window(NamedTuple):
    anchor: Q  # Where it began.
    power: Array  # Σ ρ² · distance: how far noise alone would have moved η since.


@dataclass(frozen=True)
class OverDraws(Policy):
    """Full steps until they stall, then an average over windows that double."""

    window: int = 4  # The count at which the first of them ends.

    def begin(self, q: Q) -> Control:
        return super().begin(q)._replace(average=Window(self.own(q), zero()))

    def limits(self, control: Control, most: Limits, share: Array | float) -> Limits:
        rate = xp.minimum(2 / (2 + control.count), most.rate)
        return Limits(rate, most.radius, control.count > 0)

    def advance(self, control: Control, q: Q, signal: Signal) -> Control:
        ways = (partial(x, control, q, signal) for x in (self.arrive, self.average))
        return either(control.count == 0, *ways)

    def arrive(self, control: Control, q: Q, signal: Signal) -> Control:
        progress, after = approach(control, signal)
        stalls = after.stalls * ~progress
        arrived = (stalls >= STALLS) | (signal.distance < self.tolerance)
        return after._replace(
            count=zero() + arrived,
            stalls=stalls,
            average=control.average._replace(anchor=self.own(q)),
        )

    def average(self, control: Control, q: Q, signal: Signal) -> Control:
        (anchor, power), count = control.average, control.count + 1
        power = power + (2 / (2 + control.count)) ** 2 * signal.distance
        going = control._replace(count=count, average=Window(anchor, power))
        whole = count.astype(xp.int32)
        ends = (whole >= self.window) & (whole & (whole - 1) == 0)
        return either(ends, lambda: self.close(going, q), lambda: going)

    def close(self, control: Control, q: Q) -> Control:
        """Judge a window by how far it moved η, and start over if that is drift."""
        (anchor, power), count = control.average, control.count
        moved, none = self.kl(q, anchor), xp.zeros_like(count)
        drifting = (moved > DRIFT * power) & (moved > 2 * self.tolerance)
        patience = min(block.patience for block in self.blocks)
        allowed = self.tolerance * xp.maximum(count / patience, 1) ** 2
        precise = (power < allowed) & (moved < 2 * allowed)
        kept = count * ~drifting
        return Control(kept, none, none, none + precise, Window(self.own(q), none))


class Memory(NamedTuple):
    weight: Array  # Of the average so far, in passes.
    anchors: tuple[Q, Q]  # q one and two passes ago.
    moved: Array  # The KL of the last pass; zero if it was part of the approach.


@dataclass(frozen=True)
class OverBatches(Policy):
    """Steps that shrink as they stall, then an average over whole passes.

    Within a pass every row has the same weight, so a pass without replacement adds its
    messages up exactly. Between passes, the average forgets its past while q drifts.
    """

    steps: int  # In one pass.
    stalls: tuple[int, int]  # At which the approach begins and ends.
    least: float  # The passes that the average always remembers.
    exact: bool  # Whether messages do not depend on q, so that one pass is enough.

    def begin(self, q: Q) -> Control:
        memory = Memory(zero(), (self.own(q), self.own(q)), zero())
        return Control(
            zero(), zero() + self.stalls[0], zero(), zero() + self.exact, memory
        )

    def arrived(self, control: Control) -> Control:
        """Skip the approach, and count the start as part of the average."""
        memory = control.average._replace(weight=zero() + START_WEIGHT)
        return control._replace(stalls=zero() + self.stalls[1], average=memory)

    def limits(self, control: Control, most: Limits, share: Array | float) -> Limits:
        weight = share / (control.average.weight + share)
        if self.exact:  # Its sum needs every weight as it is.
            return Limits(weight, averaging=True)
        averaging = control.stalls >= self.stalls[1]
        rate = jnp.where(averaging, weight, lax.rsqrt(1 + control.stalls))
        radius = most.radius * jnp.where(averaging, SLACK, 1.0)
        return Limits(jnp.minimum(rate, most.rate), radius, averaging)

    def advance(self, control: Control, q: Q, signal: Signal) -> Control:
        averaging, memory = control.stalls >= self.stalls[1], control.average
        after = select(averaging, control, approach(control, signal)[1])
        fresh = signal.share * jnp.sqrt(1 + after.stalls)
        weight = jnp.where(averaging, memory.weight + signal.share, fresh)
        after = after._replace(average=memory._replace(weight=weight))
        after = select(jnp.isfinite(signal.distance), after, control)
        after = after._replace(count=control.count + 1)
        if self.exact:
            return after
        ends = after.count % self.steps == 0
        return lax.cond(ends, lambda: self.close(after, q), lambda: after)

    def close(self, control: Control, q: Q) -> Control:
        """End a pass. Two in a row with a small error are convergence.

        The pass moved q by 1 / weight of a full step. If it went on in the direction of
        the last, that full step is the error; if not, it is noise, which averages out.
        """
        weight, anchors, before = control.average
        both = jax.tree.map(lambda *x: jnp.stack(x), *anchors)
        moved, in_two = jnp.abs(lax.map(lambda anchor: self.kl(q, anchor), both))
        drifting = (before == 0) | (in_two > ALIGNED * (moved + before))
        floor = jnp.maximum(self.least, control.count / self.steps / SPAN)
        memory = Memory(
            jnp.where(drifting, jnp.maximum((weight - 1) / 2, floor), weight),
            (self.own(q), anchors[0]),
            jnp.where(weight > 1, moved, 0.0),
        )
        error = moved * jnp.where(drifting, weight**2, weight)
        precise = (control.stalls >= self.stalls[1]) & (error < self.tolerance)
        settled = jnp.where(precise, control.settled + 0.5, 0.0)
        return control._replace(settled=settled, average=memory)
