"""Climb by passes over shuffled batches, and finish with one step on all rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.family import FamilyBlock
from cvi.blocks.pooled import PooledBlock
from cvi.devices.compile import jit
from cvi.engine import schedule as schedules
from cvi.engine.batch_step import (
    Pacing,
    batch_step,
    local_starts,
    move,
    settle,
    stalls,
    start,
    take,
)
from cvi.engine.run import Climb, Search
from cvi.engine.schedule import Schedule
from cvi.engine.step import init
from cvi.graph.read.batches import on_rows
from cvi.plan.batches import Batched, local_blocks
from cvi.plan.choose import Plan

LEAST_MEMORY = 1 / 16  # A run stops only between passes, where noise has cancelled.
DISAGREEMENT = 10.0  # Tolerances by which all rows may differ from their batches.


@dataclass(frozen=True, eq=False)
class Passes:
    """The compiled programs of a fit by batches."""

    batched: Batched
    whole: Plan

    @cached_property
    def tolerance(self) -> float:
        """In KL; about a twentieth of an sd in each coordinate."""
        joint, size = self.whole.joint, 0
        for block in self.batched.globals:
            if isinstance(block, FamilyBlock):
                size += np.prod(block.form.eta_shape).item()
        size += joint.outer.size + (joint.field.packing.size if joint.field else 0)
        return 0.005 + 0.002 * size

    @cached_property
    def one_pass(self) -> Callable[..., tuple[Q, Schedule, Array]]:
        batched, plate = self.batched, self.batched.plate

        def one_pass(
            inputs: Inputs, state: tuple, order: Array, seed: Any, step_size: Any
        ) -> tuple[Q, Schedule, Array]:
            pacing = Pacing(plate.steps, LEAST_MEMORY, step_size)

            def body(state: tuple, key: Array) -> tuple[tuple, Array]:
                q, schedule = state
                batch = take(plate, order, schedule.count)
                q = q | settle(batched.locals, batch.plain(inputs), q, plate.batch)
                q, schedule, elbo = batch_step(
                    batched, inputs, batch, q, schedule, key, pacing
                )
                return (q, schedule), elbo * batch.share

            keys = jax.random.split(jax.random.key(seed), plate.steps)
            (q, schedule), elbos = lax.scan(body, state, keys)
            return q, schedule, elbos.sum()

        return jit(one_pass, self.whole.work)

    @cached_property
    def finish(self) -> Callable[..., tuple[Q, Array, Array]]:
        """Fit every row's locals; then each deterministic global takes a full step.

        Returns q, the shares of the ELBO, and how far those globals had to go.
        """
        plan, plate = self.whole, self.batched.plate
        local = local_blocks(plan, plate)

        def finish(inputs: Inputs, q: Q) -> tuple[Q, Array, Array]:
            q = {**q, **settle(local, inputs, q, plate.size)}
            # Starts are compared by their shares, so all take the same draws.
            key, one, distance = jax.random.key(0), jnp.ones(()), jnp.zeros(())
            if plan.joint.field:
                pool = PooledBlock(plan.joint.field)
                distance += pool.estimate(inputs, q, None).distance
                q[FIELD] = pool.by_row(inputs, q)
            for block in plan.factorised.blocks if plan.factorised else ():
                if block not in local and not block.stochastic:
                    found = move(block, inputs, q, key, one, 1e30 * one, 0 * one)
                    q[block.name], distance = found.eta, distance + found.here.distance
            shares = [
                block.share(inputs, q, block.draw(key, jnp.array(True)))
                for block in plan.blocks
            ]
            return q, jnp.stack(shares), distance

        return jit(finish, plan.work)


@dataclass(kw_only=True)
class BatchSearch(Search):
    """A search whose steps are passes; `blocks` and `inputs` are those of all rows."""

    passes: Passes
    batch_inputs: Inputs

    def start(self, attempt: int) -> Q:
        batched, inputs = self.passes.batched, self.batch_inputs
        _, size, batch = batched.plate
        rows = self.rng.choice(size, batch, replace=False)
        data = on_rows(inputs.data, rows, np.full(batch, size / batch))
        return start(batched, inputs._replace(data=data), self.rng, attempt)

    def begin(self, q: Q) -> Climb:
        blocks = self.passes.batched.globals
        return Climb(init((), {block.name: q[block.name] for block in blocks}))

    def climb(self, climb: Climb) -> None:
        """An interrupt, even in the last step, leaves time for that step."""
        try:
            self.average(climb)
            self.finish(climb)
        except KeyboardInterrupt:
            if climb.elbos and not climb.shares:
                self.finish(climb)
            raise

    def average(self, climb: Climb) -> None:
        """Pass over the rows until the error has twice been below the tolerance."""
        passes, batched = self.passes, self.passes.batched
        inputs = local_starts(batched.locals, self.batch_inputs, self.rng)
        q, precise = climb.state.q, 0
        schedule = schedules.begin(q, stalls(batched)[0])
        while len(climb.elbos) < self.max_steps and not climb.converged:
            order = self.rng.permutation(batched.plate.size)
            seed = self.rng.integers(2**31)
            q, schedule, elbo = jax.device_get(
                passes.one_pass(inputs, (q, schedule), order, seed, self.step_size)
            )
            climb.state = init((), q)
            climb.record(elbo, 1 / (1 + schedule.memory * batched.plate.steps))
            self.report(len(self.climbs), climb)
            if climb.failed:
                return
            averaging = schedule.stalls >= stalls(batched)[1] and np.isfinite(elbo)
            close = averaging and schedule.error < passes.tolerance
            precise = precise + 1 if close else 0
            climb.converged = precise >= (1 if batched.exact else 2)

    def finish(self, climb: Climb) -> None:
        if climb.failed:
            return
        passes = self.passes
        local = local_blocks(passes.whole, passes.batched.plate)
        inputs = local_starts(local, self.inputs, self.rng)
        q, shares, distance = jax.device_get(passes.finish(inputs, climb.state.q))
        climb.state, climb.shares = init(self.blocks, q), [shares]
        climb.failed = not np.isfinite(shares).all()
        # The last step of an exact plan is right wherever it began.
        agrees = passes.batched.exact or distance < DISAGREEMENT * passes.tolerance
        if climb.converged and not agrees:
            climb.converged, climb.misled = False, True
