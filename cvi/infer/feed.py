"""The data that `AutoCVI` steps on: all rows, a plate's batches, or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import Inputs, Q
from cvi.engine.control import State
from cvi.engine.passes import start
from cvi.engine.step import ORDER, Engine
from cvi.engine.sweep import settle, with_local_starts
from cvi.graph.check.screen import screen
from cvi.graph.model import Data
from cvi.graph.read.arguments import Arguments, ModelFunction, is_float, is_key
from cvi.graph.read.batches import Resized, read_batch, read_subsampling
from cvi.graph.read.reader import read
from cvi.infer.program import program_for, recall
from cvi.infer.route import Minibatch, choose_route, plan_batch, plan_stream
from cvi.plan.batches import local_blocks, pooled
from cvi.plan.choose import Choices, Plan

LEAST_MEMORY = 1 / 2  # The caller may stop within a pass, before noise has cancelled.


class Stage(NamedTuple):
    """What one step works on."""

    plan: Plan
    engine: Engine
    inputs: Inputs


@dataclass(frozen=True, eq=False)
class Feed(ABC):
    model: ModelFunction
    plan: Plan  # Of `SVI.init`, like the next two.
    inputs: Inputs
    fingerprint: Hashable

    @abstractmethod
    def start(self, rng: np.random.Generator) -> State: ...

    @abstractmethod
    def read(self, arguments: Arguments) -> Stage:
        """Read the model again, on data that may be new or traced."""

    @abstractmethod
    def posterior(
        self, q: Q, witness: Array, arguments: Arguments | None = None
    ) -> tuple[Plan, Inputs, Q]:
        """All of q, with the data that its draws need."""

    def witness(self, data: Data) -> Array:
        """A checksum of the data that q is bound to."""
        return checksum([])


def make_feed(
    model: ModelFunction,
    arguments: Arguments,
    choices: Choices,
    rng: np.random.Generator,
) -> Feed:
    """Later steps may bring other data, and no correction will restore a fence."""
    feed = feed_for(model, arguments, choices._replace(measures=False), rng)
    if (field := feed.plan.joint.field) and field.fenced:
        return make_feed(model, arguments, choices._replace(bundles=False), rng)
    return feed


def feed_for(
    model: ModelFunction,
    arguments: Arguments,
    choices: Choices,
    rng: np.random.Generator,
) -> Feed:
    plates, whole = read_subsampling(model, *arguments)
    if whole:
        route = choose_route(model, arguments, screen(recall(whole)), plates, choices)
        plan, inputs, first = route.program.plan, route.inputs, route.minibatch
        if not first:
            return AllRows(model, plan, inputs, whole.fingerprint)
    reading = read_batch(model, *arguments, plates[0])
    if not whole:
        first = plan_stream(screen(recall(reading)), plates[0], choices)
        return Batches(
            model, first.batched.plan, first.inputs, reading.fingerprint, first
        )
    order = rng.permutation(plates[0].size)
    return Batches(
        model, pooled(plan.model, plan), inputs, reading.fingerprint, first, order
    )


class AllRows(Feed):
    def start(self, rng: np.random.Generator) -> State:
        q = {block.name: block.start(self.inputs, rng, 0) for block in self.plan.blocks}
        return Engine.on_all_rows(self.plan.blocks).begin(q)

    def read(self, arguments: Arguments) -> Stage:
        plan, reading = self.plan, read(self.model, *arguments)
        if reading.fingerprint != self.fingerprint:
            plan = program_for(recall(reading).build(), plan.choices).plan
        for name, factor in self.plan.model.factors.items():
            now = plan.model.factors.get(name)
            if not now or now.log_prob.shape != factor.log_prob.shape:
                raise ValueError(
                    f"Site {name!r} had {factor.log_prob.shape} rows in SVI.init, and "
                    "others now. AutoCVI needs data of one shape: call SVI.init again."
                )
        inputs = self.inputs._replace(data=reading.data)
        return Stage(plan, Engine.on_all_rows(plan.blocks), inputs)

    def posterior(
        self, q: Q, witness: Array, arguments: Arguments | None = None
    ) -> tuple[Plan, Inputs, Q]:
        """A field is computed from the data, which must be those of the last step."""
        plan, inputs = self.plan, self.inputs
        if not plan.joint.field:
            return plan, inputs, q
        if isinstance(witness, jax.core.Tracer):
            # No error can be raised, so a mismatch spoils the draws.
            spoil = jnp.where(matches(witness, inputs.data), 1, jnp.nan)
            data = [x * spoil if is_float(x) else x for x in inputs.data]
            return plan, inputs._replace(data=data), q
        with jax.core.eval_context():
            if matches(witness, inputs.data):
                return plan, inputs, q
            found = self.read(arguments) if arguments else None
            if found and matches(witness, found.inputs.data):
                return found.plan, found.inputs, q
        raise ValueError(
            "These parameters were last updated on other data than SVI.init saw. Pass "
            "those data to sample_posterior, or call SVI.init with them."
        )

    def witness(self, data: Data) -> Array:
        return checksum(data)


@dataclass(frozen=True, eq=False)
class Batches(Feed):
    """`plan` and `inputs` are those of all rows or, in a stream, of the first batch."""

    first: Minibatch
    order: np.ndarray | None = None  # Of the rows in every pass; None for a stream.

    def engine(self, minibatch: Minibatch) -> Engine:
        """A stream keeps the pace of its first batch, though a later one be shorter."""
        paced = self.first if self.order is None else minibatch
        return Engine.on_batches(
            minibatch.batched, paced.batched.plate.steps, LEAST_MEMORY
        )

    def start(self, rng: np.random.Generator) -> State:
        batched, inputs = self.first
        count = batched.plate.batch
        rows = np.arange(count) if self.order is None else self.order[:count]
        return self.engine(self.first).begin(start(batched, inputs, rows, rng, 0))

    def read(self, arguments: Arguments) -> Stage:
        batched, inputs = self.first
        plate = batched.plate
        try:
            reading = read_batch(self.model, *arguments, plate)
        except Resized as error:
            if error.plate.size != plate.size:
                raise
            plate = error.plate
            reading = read_batch(self.model, *arguments, plate)
        found = Minibatch(batched, inputs._replace(data=reading.data))
        if reading.fingerprint != self.fingerprint:
            found = plan_batch(recall(reading), plate, batched.plan.choices)
        inputs = found.inputs._replace(layout={**inputs.layout, ORDER: self.order})
        inputs = with_local_starts(
            found.batched.locals, inputs, np.random.default_rng(0)
        )
        return Stage(found.batched.plan, self.engine(found), inputs)

    def posterior(
        self, q: Q, witness: Array, arguments: Arguments | None = None
    ) -> tuple[Plan, Inputs, Q]:
        """With the locals of the given data, or else of the first."""
        plan, inputs, plate = self.plan, self.inputs, self.first.batched.plate
        rows = plate.batch if self.order is None else plate.size
        if not self.first.batched.locals:
            return plan, inputs, q
        if arguments and self.order is None:
            plan, engine, inputs = self.read(arguments)
            rows = (engine.plate or plate).batch
        elif arguments:
            reading = recall(read(self.model, *arguments))
            model, inputs = reading.build(), inputs._replace(data=reading.data)
            plan = pooled(model, program_for(model, plan.choices).plan)
        blocks = local_blocks(plan, plate)
        started = with_local_starts(blocks, inputs, np.random.default_rng(0))
        return plan, inputs, {**q, **settled(blocks, started, q, rows)}


settled = jax.jit(settle, static_argnums=(0, 3))


@jax.jit
def checksum(data: Data) -> Array:
    """Each array's mean size, and a mean that depends on its order."""
    sums = []
    for x in data:
        x = jax.random.key_data(x) if is_key(x) else x
        # An integer scalar is data under `jit` alone.
        if x.size and (x.ndim or is_float(x)):
            x = jnp.nan_to_num(x.real.astype(float).ravel(), posinf=0, neginf=0)
            sums.append((jnp.abs(x).mean(), (x * jnp.cos(jnp.arange(x.size))).mean()))
    return jnp.array(sums).reshape(-1, 2)


def matches(witness: Array, data: Data) -> Array:
    now = checksum(data)
    return jnp.all(jnp.abs(now - witness) <= 1e-5 * now[:, :1] + 1e-12)
