"""What `AutoCVI` needs to step on batches: the plate's rows, or the caller's stream."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import Inputs, Q
from cvi.engine import schedule as schedules
from cvi.engine.batch_step import (
    Batch,
    Pacing,
    batch_step,
    local_starts,
    settle,
    stalls,
    start,
    take,
)
from cvi.engine.step import State
from cvi.graph.check.screen import screen
from cvi.graph.read.arguments import Arguments
from cvi.graph.read.batches import Plate, Resized, on_rows, read_batch
from cvi.graph.read.reader import read
from cvi.infer.minibatch import Choices, Minibatch, Route, plan_batch, plan_stream
from cvi.infer.optimizer import Natural
from cvi.infer.program import lookup
from cvi.plan.batches import Batched, local_blocks, pooled
from cvi.plan.choose import Plan

SCHEDULE = "schedule"
LEAST_MEMORY = (
    1 / 2
)  # The caller may stop within a pass, where noise has not cancelled.


@dataclass(frozen=True, eq=False)
class Feed:
    model: Callable[..., Any]
    choices: Choices
    first: Minibatch  # Of `SVI.init`.
    fingerprint: Hashable
    order: np.ndarray | None  # In which every pass takes the rows; None for a stream.
    whole: tuple[Plan, Inputs] | None = None  # Of all rows, unless they stream.

    @classmethod
    def of_stream(
        cls,
        model: Callable[..., Any],
        arguments: Arguments,
        choices: Choices,
        plate: Plate,
    ) -> "Feed":
        reading = read_batch(model, *arguments, plate)
        first = plan_stream(screen(reading), plate, choices)
        return cls(model, choices, first, reading.fingerprint, None)

    @classmethod
    def of_rows(
        cls,
        model: Callable[..., Any],
        arguments: Arguments,
        choices: Choices,
        route: Route,
        rng: np.random.Generator,
    ) -> "Feed | None":
        if not route.minibatch:
            return None
        plate = route.minibatch.batched.plate
        fingerprint = read_batch(model, *arguments, plate).fingerprint
        order, whole = rng.permutation(plate.size), pooled(route.program.plan)
        return cls(
            model, choices, route.minibatch, fingerprint, order, (whole, route.inputs)
        )

    def start(self, rng: np.random.Generator) -> State:
        batched, inputs = self.first
        _, size, batch = batched.plate
        rows = np.arange(batch) if self.order is None else self.order[:batch]
        data = on_rows(inputs.data, rows, np.full(batch, size / batch))
        q = start(batched, inputs._replace(data=data), rng, 0)
        controls: Any = {SCHEDULE: schedules.begin(q, stalls(batched)[0])}
        return State(q, controls)

    def read(self, arguments: Arguments) -> Minibatch:
        """Read the model again, on a batch that may be new, traced or shorter."""
        batched, inputs = self.first
        plate = batched.plate
        try:
            reading = read_batch(self.model, *arguments, plate)
        except Resized as error:
            if error.plate.size != plate.size:
                raise
            plate = error.plate
            reading = read_batch(self.model, *arguments, plate)
        if reading.fingerprint == self.fingerprint:
            return Minibatch(batched, inputs._replace(data=reading.data))
        return plan_batch(reading, plate, self.choices, bool(batched.plan.joint.field))

    def batch(self, batched: Batched, natural: Natural) -> Batch:
        order = None if self.order is None else jnp.asarray(self.order)
        return take(batched.plate, order, natural.state.controls[SCHEDULE].count)

    def change(
        self, minibatch: Minibatch, batch: Batch, natural: Natural, q: Q
    ) -> tuple[Natural, Array]:
        """The parameter less its value after one step, and the batch's ELBO."""
        plate = (self.first if self.order is None else minibatch).batched.plate
        return change(
            minibatch.batched, plate.steps, minibatch.inputs, batch, natural, q
        )

    def posterior(
        self, q: Q, args: tuple = (), kwargs: Any = None
    ) -> tuple[Plan, Inputs, Q]:
        """All of q, with the locals of the given data, or else of the first."""
        batched, inputs = self.first
        given = bool(args or kwargs) and bool(batched.locals)
        if self.whole:
            (plan, inputs), rows = self.whole, batched.plate.size
            if given:
                reading = read(self.model, args, kwargs)
                plan = pooled(
                    lookup(reading, *self.choices, bool(plan.joint.field)).plan
                )
                inputs = inputs._replace(data=reading.data)
        else:
            batched, inputs = self.read((args, kwargs)) if given else self.first
            plan, rows = batched.plan, batched.plate.batch
        return plan, inputs, self.complete(plan, inputs, q, rows)

    def complete(self, plan: Plan, inputs: Inputs, q: Q, rows: int) -> Q:
        """Add the local blocks of a plan, fitted to its inputs."""
        blocks = local_blocks(plan, self.first.batched.plate)
        if not blocks:
            return q
        inputs = local_starts(blocks, inputs, np.random.default_rng(0))
        return {**q, **settled(blocks, inputs, q, rows)}


settled = jax.jit(settle, static_argnums=(0, 3))


def local_entropy(batched: Batched, q: Q) -> Array | float:
    return sum(b.form.family.entropy(q[b.name]).sum() for b in batched.locals)


@partial(jax.jit, static_argnums=(0, 1))
def change(
    batched: Batched, steps: int, inputs: Inputs, batch: Batch, natural: Natural, q: Q
) -> tuple[Natural, Array]:
    key = jax.random.key(natural.clock.round().astype(int))
    schedule: Any = natural.state.controls[SCHEDULE]
    pacing = Pacing(steps, LEAST_MEMORY, natural.step_size)
    q, schedule, elbo = batch_step(batched, inputs, batch, q, schedule, key, pacing)
    controls: Any = {SCHEDULE: schedule}
    state = State(q, controls)
    after = Natural(state, natural.clock + 1, natural.witness, natural.step_size)
    return jax.tree.map(jnp.subtract, natural, after), elbo
