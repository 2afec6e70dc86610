"""Climb in many independent parts side by side, many steps to a call.

Each part has a slot, with its own step size, trust region and stop.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Inputs
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER
from cvi.devices.arrays import Tree
from cvi.devices.batching import batched
from cvi.engine.climb import PATIENCE, Climb
from cvi.engine.control import State
from cvi.engine.search import APART, TIE, Search
from cvi.engine.step import Engine, Info

JOINED = 1.5  # Sds from a leader that a start is level with: half of `APART`.
MOST_STEPS = 200  # Side by side. A start that needs more goes on under the host's eye.


class Leader(NamedTuple):
    """A part's highest converged start; NaN and −∞ if it has none."""

    gaussian: Gaussian
    elbo: np.ndarray


class Slot(NamedTuple):
    inputs: Inputs  # With None for the data that all parts share.
    state: State
    leader: Leader
    bits: np.ndarray  # For each step, as `Engine.one_pass` takes them.
    most: np.ndarray  # Steps; none in a slot that only fills a call.


class Step(NamedTuple):
    """`Info`, as floats; all zero for a step that was not taken."""

    taken: Any
    elbo: Any
    rate: Any
    arrived: Any
    converged: Any
    joined: Any


def stride(
    engine: Engine, shared: Sequence, step_size: float, slot: Slot
) -> tuple[State, Array]:
    """Step until the host has something to decide, and give a row for each `Step`."""
    data = [
        y if x is None else x for x, y in zip(shared, slot.inputs.data, strict=True)
    ]
    inputs, leader = slot.inputs._replace(data=data), slot.leader

    def step(carry: tuple) -> tuple:
        state, rows, count, _ = carry
        state, info = engine.one_pass(inputs, state, slot.bits[count], step_size)
        elbo, gap = info.shares.sum(), state.q[OUTER].separation(leader.gaussian)
        joined = (gap < JOINED) & (elbo > leader.elbo - TIE)
        rows = rows.at[count].set(jnp.stack([1.0, elbo, *info[1:], joined]))
        going = jnp.isfinite(elbo) & ~info.converged & ~joined
        return state, rows, count + 1, going & (count + 1 < slot.most)

    first = slot.state, jnp.zeros((PATIENCE, len(Step._fields))), 0, slot.most > 0
    return lax.while_loop(lambda carry: carry[3], step, first)[:2]


def strides(
    engine: Engine, shared: Sequence, step_size: float, slots: Slot
) -> tuple[State, Array]:
    """In lockstep all slots wait for the slowest, which does not pay on a CPU."""
    together = 1 if jax.default_backend() == "cpu" else len(slots.most)
    return batched(partial(stride, engine, shared, step_size), slots, together)


def stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def take(tree: Tree, rows: Tree) -> Tree:
    return jax.tree.map(lambda x: x[rows], tree)


def put(tree: Tree, rows: np.ndarray | int, new: Tree) -> None:
    jax.tree.map(lambda x, y: x.__setitem__(rows, y), tree, new)


@dataclass(frozen=True)
class Abreast:
    """The compiled `strides`, and what all slots of one run share."""

    engine: Engine
    program: Callable[..., Any]
    width: int  # The slots of one call.
    shared: Sequence  # The data that every part has alike, with None for the others.
    step_size: float

    def own(self, inputs: Sequence[Inputs]) -> Inputs:
        """Of some parts, by slot."""
        columns = zip(self.shared, *(x.data for x in inputs), strict=True)
        data = [np.stack(x) if shared is None else None for shared, *x in columns]
        return Inputs(data, stack([x.layout for x in inputs]))

    def calls(self, slots: Slot) -> Iterator[tuple]:
        """The program's arguments, for any number of slots."""

        def filled(start: int, x: np.ndarray) -> np.ndarray:
            full = np.zeros((self.width, *x.shape[1:]), x.dtype)
            full[: len(x) - start] = x[start : start + self.width]
            return full

        for start in range(0, len(slots.most), self.width):
            yield (
                self.shared,
                self.step_size,
                jax.tree.map(partial(filled, start), slots),
            )

    def advance(self, slots: Slot) -> tuple[State, np.ndarray]:
        found = [self.program(*arguments) for arguments in self.calls(slots)]
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(slots.most)], *found)

    def begin(self, start: Gaussian) -> State:
        state = self.engine.begin({OUTER: start})
        count = len(start.mean)
        return jax.tree.map(lambda x: x.copy() if x.ndim else np.full(count, x), state)

    def climb(
        self,
        inputs: Inputs,
        start: Gaussian,
        leader: Leader,
        most: np.ndarray,
        rng: np.random.Generator,
    ) -> list[Climb]:
        """One start in each slot. Slots that have ended make room for the others."""
        state, going = self.begin(start), np.arange(len(most))
        rows = np.zeros((len(most), most.max() + PATIENCE, len(Step._fields)))
        for done in range(0, most.max(), PATIENCE):
            limit = np.minimum(most[going] - done, PATIENCE)
            own = take((inputs, state, leader), going)
            after, found = self.advance(Slot(*own, random_bits(rng, len(going)), limit))
            put(state, going, after)
            rows[going, done : done + PATIENCE] = found
            last = Step(*found[:, -1].T)
            open_ = (last.taken > last.converged + last.joined) & np.isfinite(last.elbo)
            if not len(going := going[open_ & (most[going] > done + PATIENCE)]):
                break
        return [as_climb(take(state, i), x[x[:, 0] > 0]) for i, x in enumerate(rows)]

    def search(
        self,
        inputs: Sequence[Inputs],
        starts: Sequence[Gaussian],
        max_steps: int,
        rng: np.random.Generator,
    ) -> list[tuple[Climb, ...]]:
        """By part, a climb from each start; those have a row for each part."""
        own, found, leader = self.own(inputs), [], no_leader(starts[0])
        most = np.full(len(inputs), min(MOST_STEPS, max_steps))
        for start in starts:
            found.append(self.climb(own, start, leader, most, rng))
            for row, climb in enumerate(found[-1]):
                if climb.converged and climb.elbo > leader.elbo[row]:
                    put(leader, row, Leader(climb.state.q[OUTER], climb.elbo))
                    most[row] = min(2 * len(climb.elbos) + PATIENCE, max_steps)
        return list(zip(*found, strict=True))


def no_leader(like: Gaussian) -> Leader:
    unknown = jax.tree.map(lambda x: np.full(x.shape, np.nan), like)
    return Leader(unknown, np.full(np.shape(like.log_det), -np.inf))


def random_bits(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**32, size=(count, PATIENCE, 1, 2), dtype=np.uint32)


def as_climb(state: State, rows: np.ndarray) -> Climb:
    steps = Step(*rows.T)
    finite = np.isfinite(steps.elbo)
    return Climb(
        state,
        list(steps.elbo[:, None]),
        steps.elbo.tolist(),
        steps.rate.tolist(),
        [time.monotonic()] * len(rows),  # The steps ran inside one program.
        converged=bool(steps.converged[-1] and finite[-1]),
        joined=bool(steps.joined[-1]),
        failed=not finite[0],
    )


@dataclass
class PartSearch(Search):
    """One part's search, which goes on in a slot of its own where that is needed."""

    abreast: Abreast = field(kw_only=True)
    ranked: tuple[int, Climb] | None = field(default=None, init=False)  # Of so many.

    @property
    def best(self) -> Climb:
        """It is asked for often, in each of thousands of parts."""
        if not self.ranked or self.ranked[0] != len(self.climbs):
            self.ranked = len(self.climbs), super().best
        return self.ranked[1]

    def apart(self, a: Climb, b: Climb) -> list[str]:
        """Its states are on the host already."""
        return [] if a.state.q[OUTER].separation(b.state.q[OUTER]) < APART else [OUTER]

    def adopt(self, climbs: Sequence[Climb]) -> None:
        """Take over starts, and finish those that were left open."""
        for climb in sorted(climbs, key=lambda x: not (x.converged or x.joined)):
            if not (climb.converged or climb.joined or climb.failed):
                self.climb(climb, self.best if self.climbs else None)
            if not climb.failed and np.isfinite(climb.elbo):
                self.climbs.append(climb)

    def slot(self, state: State, most: int) -> Slot:
        leader = no_leader(state.q[OUTER])
        if self.climbs and self.best.converged:
            leader = Leader(self.best.state.q[OUTER], np.asarray(self.best.elbo))
        bits, own = random_bits(self.rng, 1), self.abreast.own([self.inputs])
        return Slot(own, *stack([(state, leader)]), bits, np.array([most]))

    def advance(self, climb: Climb) -> Info:
        """Go on to the next judgement of progress."""
        done = len(climb.elbos)
        most = min(PATIENCE - done % PATIENCE, self.max_steps - done)
        climb.state, rows = take(self.abreast.advance(self.slot(climb.state, most)), 0)
        steps = (Step(*row) for row in rows if row[0])
        infos = [Info(x.elbo[None], x.rate, x.arrived, x.converged) for x in steps]
        for info in infos:
            climb.record(info)
        climb.converged = bool(infos[-1].converged and np.isfinite(climb.elbos[-1]))
        return infos[-1]
