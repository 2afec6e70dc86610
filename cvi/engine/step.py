"""One step: take a batch, fit its local blocks, and sweep the global ones.

All rows are the case of one batch, with no local blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Block, Inputs, Q
from cvi.blocks.family import FamilyBlock
from cvi.devices.either import keys_of, on_host, xp
from cvi.engine.control import Controller, State, stop_signals
from cvi.engine.sweep import settle, sweep
from cvi.graph.read.batches import Plate, on_rows
from cvi.messages.counts import ROWS
from cvi.plan.batches import Batched

ORDER = "order"  # The entry of the layout that lists the rows of a pass, in order.


class Info(NamedTuple):
    shares: Array  # Of the ELBO, by block; by batches, then that of the local blocks.
    rate: Array  # The smallest step size of any block.
    arrived: Array  # Whether every block is near its optimum, if not yet precise.
    converged: Array


# From the inputs, the state, two random words for each block, and the largest rate.
Pass = Callable[[Inputs, State, np.ndarray, float], tuple[State, Info]]


class Batch(NamedTuple):
    """By default, all rows."""

    rows: Array | np.ndarray | None = None
    weights: Array | np.ndarray | float = 1.0  # Their sum is the plate's size.
    share: Array | float = 1.0  # Of the plate's rows.

    def weighted(self, inputs: Inputs) -> Inputs:
        if self.rows is None:
            return inputs
        data = on_rows(inputs.data, self.rows, self.weights)
        return Inputs(data, {**inputs.layout, ROWS: self.rows})

    def plain(self, inputs: Inputs) -> Inputs:
        return self._replace(weights=xp.ones_like(self.weights)).weighted(inputs)


def take_batch(plate: Plate, order: Array | None, count: Array) -> Batch:
    """The batch of a step: the next rows in `order`, or all of those in a stream."""
    _, size, batch = plate
    places = jnp.arange(batch)
    if order is None:
        return Batch(places, jnp.full(batch, size / batch), jnp.array(batch / size))
    places += count.astype(int) % plate.steps * batch
    real = places < size
    rows = jnp.asarray(order)[places % size]
    return Batch(rows, real * (size / real.sum()), real.sum() / size)


@dataclass(frozen=True)
class Engine:
    blocks: tuple[Block, ...]  # The global ones, in the order of a sweep.
    controller: Controller
    plate: Plate | None = None
    locals: tuple[FamilyBlock, ...] = ()

    @classmethod
    def on_all_rows(cls, blocks: Sequence[Block]) -> Self:
        return cls(tuple(blocks), Controller.on_all_rows(blocks))

    @classmethod
    def on_batches(cls, batched: Batched, steps: int, least: float) -> Self:
        """The average remembers at least `least` passes, of so many steps."""
        controller = Controller.on_batches(batched, steps, least)
        return cls(batched.globals, controller, batched.plate, batched.locals)

    @property
    def hosted(self) -> bool:
        """Whether it can step on the host."""
        return not self.plate and all(block.hosted for block in self.blocks)

    @property
    def scale(self) -> float:
        """The rows that one row of a batch stands for."""
        return self.plate.size / self.plate.batch if self.plate else 1.0

    def begin(self, q: Q) -> State:
        return self.controller.begin({x.name: q[x.name] for x in self.blocks})

    def batch(self, inputs: Inputs, state: State) -> Batch:
        if not self.plate:
            return Batch()
        (control,) = state.controls.values()
        return take_batch(self.plate, inputs.layout.get(ORDER), control.count)

    def fit_locals(self, inputs: Inputs, state: State) -> Q:
        rows = self.plate.batch if self.plate else 0
        inputs = self.batch(inputs, state).plain(inputs)
        return settle(self.locals, inputs, state.q, rows)

    def step(
        self, inputs: Inputs, state: State, given: Q, keys: Array, step_size: float
    ) -> tuple[State, Info]:
        """Sweep once, `given` the rest of q: fitted locals, and SVI's own params."""
        batch, q = self.batch(inputs, state), {**state.q, **given}
        local = [x.share(batch.plain(inputs), q, None) for x in self.locals]
        limits = self.controller.limits(state, batch.share, step_size)
        q, moves = sweep(self.blocks, batch.weighted(inputs), q, keys, limits)
        q = {name: q[name] for name in state.q}
        state = self.controller.advance(state, q, moves, batch.share)
        shares = [x.share() for x in moves.values()] + [self.scale * x for x in local]
        rate = xp.array([x.rate for x in moves.values()]).min()
        return state, Info(xp.array(shares), rate, *stop_signals(state))

    def one_pass(
        self, inputs: Inputs, state: State, bits: Array, step_size: float
    ) -> tuple[State, Info]:
        """Take a step on each batch. The shares of the ELBO are their average."""

        def step(state: State, keys: Array) -> tuple[State, Info]:
            share = self.batch(inputs, state).share
            given = self.fit_locals(inputs, state)
            state, info = self.step(inputs, state, given, keys, step_size)
            if not on_host():  # A weakly typed result would compile the pass again.
                state = jax.tree.map(lambda x: x.astype(x.dtype), state)
            return state, info._replace(shares=share * info.shares)

        keys = keys_of(bits)
        if not (plate := self.plate):
            return step(state, keys)
        keys = jax.vmap(lambda key: jax.random.split(key, plate.steps), 0, 1)(keys)
        state, infos = lax.scan(step, state, keys)
        last = jax.tree.map(lambda x: x[-1], infos)
        return state, last._replace(shares=infos.shares.sum(axis=0))
