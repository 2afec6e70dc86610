"""The step on one batch: fit its local blocks, then move the global ones.

Locals start afresh in every batch (Hoffman, Blei, Wang and Paisley, 2013), so no state
grows with the rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import PARAMS, Block, Estimate, Inputs, Q
from cvi.blocks.family import FamilyBlock
from cvi.devices.batching import select
from cvi.engine.control import begin
from cvi.engine.schedule import Schedule, approach, close, rate
from cvi.engine.step import search
from cvi.graph.read.batches import Plate, on_rows
from cvi.plan.batches import Batched

LOCALS = "locals"  # The entry of the layout that holds the local blocks' starts.
# Coupled locals leave their symmetric start too slowly for a tolerance to notice.
FEWEST_SWEEPS, MOST_SWEEPS = 20, 100
ROW_TOLERANCE = 1e-3  # The KL per row of a sweep that leaves the locals settled.
# The stalls at which the approach begins and ends. Coupled family blocks creep, which
# the noise of a batch hides, and long first steps would commit them to a poor optimum.
APPROACH, CREEPING_APPROACH = (0, 8), (25, 125)
SLACK = 10.0  # Of the trust region while averaging, where a cut step would be a bias.


class Batch(NamedTuple):
    rows: Array
    weights: Array  # They sum to the size of the plate, and are zero on padding.
    share: Array  # Of the plate's rows.

    def weighted(self, inputs: Inputs) -> Inputs:
        return inputs._replace(data=on_rows(inputs.data, self.rows, self.weights))

    def plain(self, inputs: Inputs) -> Inputs:
        return self._replace(weights=jnp.ones_like(self.weights)).weighted(inputs)


def take(plate: Plate, order: Array | None, count: Array) -> Batch:
    """The batch of a step: the next rows in `order`, or all of those in a stream."""
    _, size, batch = plate
    places = jnp.arange(batch)
    if order is None:
        return Batch(places, jnp.full(batch, size / batch), jnp.array(batch / size))
    places += count.astype(int) % plate.steps * batch
    real = places < size
    return Batch(order[places % size], real * (size / real.sum()), real.sum() / size)


class Pacing(NamedTuple):
    steps: int  # In one pass.
    least_memory: float
    step_size: Any


class Move(NamedTuple):
    eta: Any
    here: Estimate
    radius: Array  # For the next step.
    limited: Array


def move(
    block: Block,
    inputs: Inputs,
    q: Q,
    key: Any,
    rate: Array,
    radius: Array,
    count: Array,
) -> Move:
    """Update one block; unless `count` is 0, it averages and does not backtrack."""
    noise, eta = block.draw(key, count > 0), q[block.name]

    @jax.jit
    def estimate(eta: Any) -> Estimate:
        return block.estimate(inputs, {**q, block.name: eta}, noise)

    if not block.guarded:
        here = estimate(eta)
        return Move(
            block.move(eta, here.direction, rate), here, radius, jnp.array(False)
        )
    control = begin(block, eta)._replace(radius=radius, count=count)
    found = search(block, estimate, eta, control, rate)
    return Move(found.eta, found.here, found.radius, found.limited(rate, radius))


def settle(blocks: Sequence[FamilyBlock], inputs: Inputs, q: Q, rows: int) -> Q:
    """Fit local blocks from their starts, given the globals in q."""
    # Labels follow the other blocks, and their distance would double a sweep's cost.
    watched = [block for block in blocks if not block.form.discrete] or blocks
    one = jnp.ones(())

    def sweep(carry: tuple) -> tuple:
        sweeps, _, etas, radii = carry
        etas, radii, distance = dict(etas), dict(radii), 0 * one
        for block in blocks:
            name = block.name
            found = move(block, inputs, {**q, **etas}, None, one, radii[name], 0 * one)
            etas[name], radii[name] = found.eta, found.radius
            if block in watched:
                distance += found.here.distance
        return sweeps + 1, distance, etas, radii

    def unsettled(carry: tuple) -> Array:
        moving = (carry[0] < MOST_SWEEPS) & (carry[1] > ROW_TOLERANCE * rows)
        return moving | (carry[0] < (FEWEST_SWEEPS if len(blocks) > 1 else 1))

    if not blocks:
        return {}
    first = (
        0,
        jnp.inf * one,
        inputs.layout[LOCALS],
        {b.name: rows * one for b in blocks},
    )
    if len(blocks) == 1 and not blocks[0].guarded:
        return sweep(first)[2]
    return lax.while_loop(unsettled, sweep, first)[2]


def stalls(batched: Batched) -> tuple[int, int]:
    plan = batched.plan
    if batched.exact:
        return 0, 0
    creeps = plan.factorised and len(plan.factorised.blocks) > 1
    return CREEPING_APPROACH if creeps else APPROACH


def batch_step(
    batched: Batched,
    inputs: Inputs,
    batch: Batch,
    q: Q,
    schedule: Schedule,
    key: Array,
    pacing: Pacing,
) -> tuple[Q, Schedule, Array]:
    """Update the globals in q, whose locals are settled; also estimate the ELBO."""
    plate, blocks, exact = batched.plate, batched.globals, batched.exact
    averaging = schedule.stalls >= stalls(batched)[1]
    rho = rate(schedule, averaging, batch.share)
    rho = rho if exact else jnp.minimum(rho, pacing.step_size)
    shares = (block.share(batch.plain(inputs), q, None) for block in batched.locals)
    elbo = plate.size / plate.batch * sum(shares, jnp.zeros(()))
    q, radii, distance, limited = dict(q), {}, jnp.zeros(()), jnp.array(False)
    for block, subkey in zip(blocks, jax.random.split(key, len(blocks)), strict=True):
        radius = schedule.radii[block.name] * jnp.where(averaging, SLACK, 1.0)
        radius = jnp.full_like(radius, 1e30) if exact else radius
        found = move(block, batch.weighted(inputs), q, subkey, rho, radius, averaging)
        q[block.name] = found.eta
        radii[block.name] = (
            found.radius if block.guarded and not exact else jnp.ones(())
        )
        elbo += found.here.share
        distance += found.here.distance
        limited |= found.limited
    q = {block.name: q[block.name] for block in blocks}
    after = select(
        averaging,
        schedule._replace(memory=schedule.memory + batch.share),
        approach(schedule, distance, limited, batch.share),
    )._replace(radii=radii)
    elbo += 0 * distance
    schedule = select(jnp.isfinite(elbo), after, schedule)._replace(
        count=schedule.count + 1
    )
    if not exact:
        schedule = lax.cond(
            schedule.count % pacing.steps == 0,
            lambda: close(blocks, schedule, q, pacing.steps, pacing.least_memory),
            lambda: schedule,
        )
    return q, schedule, elbo


def local_starts(
    blocks: Sequence[FamilyBlock], inputs: Inputs, rng: np.random.Generator
) -> Inputs:
    """Add the points that `settle` starts from, which favour no label."""
    starts = {
        b.name: np.zeros(b.form.eta_shape)
        if b.form.discrete
        else b.start(inputs, rng, 0)
        for b in blocks
    }
    return inputs._replace(layout={**inputs.layout, LOCALS: jax.device_put(starts)})


def start(
    batched: Batched, inputs: Inputs, rng: np.random.Generator, attempt: int
) -> Q:
    """Start the globals, from the batch if it has clusters or an exact posterior."""
    q = {b.name: b.start(inputs, rng, attempt) for b in batched.plan.blocks}
    clustered = any(b.form.discrete and b.starter.observations for b in batched.locals)
    # SVI adds differences, so a long first step would round a vague prior away.
    if clustered or batched.exact:
        q = learn(batched, inputs, q, rng.integers(2**31))
    return {block.name: q[block.name] for block in batched.globals}


@partial(jax.jit, static_argnums=0)
def learn(batched: Batched, inputs: Inputs, q: Q, seed: Any) -> Q:
    model, one = batched.plan.model, jnp.ones(())
    initial = {name: param.initial for name, param in model.params.items()}
    q = {**q, PARAMS: model.evaluate(initial, inputs.data, {})}
    for block in batched.globals:
        key = jax.random.key(seed)
        q[block.name] = move(block, inputs, q, key, one, 1e30 * one, 0 * one).eta
    return q
