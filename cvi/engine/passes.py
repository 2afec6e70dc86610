"""Begin a fit by batches from one batch, and end it with one step on all rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.pooled import PooledBlock
from cvi.blocks.topics import start_topics
from cvi.devices.compile import FEW, jit
from cvi.engine.climb import Climb
from cvi.engine.control import State
from cvi.engine.policies import OverBatches
from cvi.engine.search import Search
from cvi.engine.step import ORDER, Batch, Engine, Pass
from cvi.engine.sweep import settle, sweep, with_local_starts
from cvi.plan.batches import Batched, local_blocks
from cvi.plan.choose import Plan

LEAST_MEMORY = 1 / 16  # A run stops only between passes, where noise has cancelled.
DISAGREEMENT = 10.0  # Tolerances by which all rows may differ from their batches.


def start(
    batched: Batched,
    inputs: Inputs,
    rows: np.ndarray,
    rng: np.random.Generator,
    attempt: int,
) -> Q:
    """Start the globals, from these rows if they have clusters or are conjugate."""
    weights = np.full(len(rows), batched.plate.size / len(rows))
    inputs = Batch(rows, weights).weighted(inputs)
    q = {b.name: b.start(inputs, rng, attempt) for b in batched.plan.blocks}
    clustered = any(b.form.discrete and b.starter.observations for b in batched.locals)
    # SVI adds differences, so a long first step would round a vague prior away.
    if clustered or batched.exact:
        q = learn(batched, inputs, q, rng.integers(2**31))
    return {block.name: q[block.name] for block in batched.globals}


@partial(jax.jit, static_argnums=0)
def learn(batched: Batched, inputs: Inputs, q: Q, seed: Array) -> Q:
    model, blocks = batched.plan.model, batched.globals
    initial = {name: param.initial for name, param in model.params.items()}
    q = {**q, PARAMS: model.evaluate(initial, inputs.data, {})}
    keys = jax.random.split(jax.random.key(seed), len(blocks))
    return sweep(blocks, inputs, q, keys)[0]


PASSES = 20  # In a fit, over all its starts.


@dataclass(frozen=True, eq=False)
class Passes:
    """The compiled programs of a fit by batches."""

    batched: Batched
    whole: Plan

    @cached_property
    def engine(self) -> Engine:
        return Engine.on_batches(self.batched, self.batched.plate.steps, LEAST_MEMORY)

    @cached_property
    def one_pass(self) -> Pass:
        return jit(self.engine.one_pass, PASSES)

    @cached_property
    def finish(self) -> Callable[[Inputs, Q], tuple[Q, Array, Array]]:
        """Fit every row's locals; then each deterministic global takes a full step.

        Returns q, the shares of the ELBO, and how far those globals had to go.
        """
        plan, plate = self.whole, self.batched.plate
        local = local_blocks(plan, plate)
        sure = [x for x in plan.family_blocks if x not in local and not x.stochastic]

        def finish(inputs: Inputs, q: Q) -> tuple[Q, Array, Array]:
            q, moves = sweep(
                sure, inputs, {**q, **settle(local, inputs, q, plate.size)}
            )
            distance = sum((x.distance for x in moves.values()), jnp.zeros(()))
            if plan.joint.field:
                pool = PooledBlock(plan.joint.field)
                distance += pool.estimate(inputs, q, None).distance
                q = {**q, FIELD: pool.by_row(inputs, q)}
            # Starts are compared by their shares, so all take the same draws.
            same = jax.random.key(0), jnp.array(True)
            shares = [x.share(inputs, q, x.noise(*same)) for x in plan.blocks]
            return q, jnp.stack(shares), distance

        return jit(finish, FEW)


@dataclass(kw_only=True)
class BatchSearch(Search):
    """A search whose steps are passes; `blocks` and `inputs` are those of all rows."""

    passes: Passes
    batch_inputs: Inputs
    informed: bool = False  # Whether the last start has read every row.

    def start(self, attempt: int) -> Q:
        batched = self.passes.batched
        rows = self.rng.choice(batched.plate.size, batched.plate.batch, replace=False)
        topics = start_topics(self.blocks, self.inputs, self.rng)
        self.informed = bool(topics)
        return {**start(batched, self.batch_inputs, rows, self.rng, attempt), **topics}

    def begin(self, q: Q) -> State:
        """The noisy steps of an approach would spoil a start that read every row."""
        state = super().begin(q)
        (policy,) = self.engine.controller.policies
        if not (self.informed and isinstance(policy, OverBatches)):
            return state
        controls = {name: policy.arrived(x) for name, x in state.controls.items()}
        return state._replace(controls=controls)

    def pass_inputs(self) -> Inputs:
        inputs, size = self.batch_inputs, self.passes.batched.plate.size
        layout = {**inputs.layout, ORDER: self.rng.permutation(size)}
        return inputs._replace(layout=layout)

    def first_calls(self, q: Q) -> list[tuple[Callable, tuple]]:
        local = self.engine.locals
        self.batch_inputs = with_local_starts(local, self.batch_inputs, self.rng)
        last = self.last_inputs(), {x.name: q[x.name] for x in self.engine.blocks}
        return [*super().first_calls(q), (self.passes.finish, last)]

    def last_inputs(self) -> Inputs:
        local = local_blocks(self.passes.whole, self.passes.batched.plate)
        return with_local_starts(local, self.inputs, self.rng)

    def climb(self, climb: Climb, leader: Climb | None) -> None:
        """The ELBO of batches is too noisy to drop a start by.

        An interrupt, even in the last step, leaves time for that step.
        """
        local = self.engine.locals
        self.batch_inputs = with_local_starts(local, self.batch_inputs, self.rng)
        try:
            super().climb(climb, None)
            self.finish(climb)
        except KeyboardInterrupt:
            if climb.elbos and climb.state.controls:
                self.finish(climb)
            raise

    def finish(self, climb: Climb) -> None:
        if climb.failed:
            return
        passes, batched = self.passes, self.passes.batched
        inputs, climb.shares = self.last_inputs(), []
        q, shares, distance = jax.device_get(passes.finish(inputs, climb.state.q))
        climb.state, climb.shares = State(q, {}, {}), [shares]
        climb.failed = not np.isfinite(shares).all()
        # The last step of an exact plan is right wherever it began.
        agrees = batched.exact or distance < DISAGREEMENT * batched.tolerance
        if climb.converged and not agrees:
            climb.converged, climb.misled = False, True
