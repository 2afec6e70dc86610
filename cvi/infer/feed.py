"""The data that `AutoCVI` steps on: all rows, a plate's batches, or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.devices.arrays import is_traced
from cvi.devices.raveled import Raveled
from cvi.engine.control import State
from cvi.engine.passes import start
from cvi.engine.step import ORDER, Engine
from cvi.engine.sweep import settle, with_local_starts
from cvi.graph.check.screen import screen
from cvi.graph.model import Data, Values
from cvi.graph.read.arguments import Arguments, ModelFunction, is_float
from cvi.graph.read.batches import Resized, Subsampling, read_batch
from cvi.graph.read.reader import Reading, read
from cvi.infer.optimizer import Natural
from cvi.infer.program import program_for, recall
from cvi.infer.route import Minibatch, choose_route, plan_batch, plan_stream
from cvi.infer.stage import Latents, Stage
from cvi.infer.witness import OTHER_DATA, checksum, matches
from cvi.plan.batches import local_blocks, pooled
from cvi.plan.choose import Choices, Plan

LEAST_MEMORY = 1 / 2  # The caller may stop within a pass, before noise has cancelled.


class Fitted(NamedTuple):
    """All of q, with the data that its draws need."""

    stage: Stage
    state: Raveled
    given: Q  # The rest of q.
    valid: Array | None = None  # Whether those are the right data, if it is traced.

    def draw(self, key: Array) -> Latents:
        return self.spoilt(self.stage.draw(self.state, self.given, key)[0])

    def draw_many(self, key: Array, count: int) -> Latents:
        return self.spoilt(self.stage.draw_many(self.state, self.given, key, count))

    def spoilt(self, draws: Latents) -> Latents:
        """In a trace no error can be raised, so the wrong data give NaN."""
        if (valid := self.valid) is None:
            return draws
        return jax.tree.map(
            lambda x: jnp.where(valid, x, jnp.nan) if is_float(x) else x, draws
        )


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
        self, natural: Natural, params: Values, arguments: Arguments | None = None
    ) -> Fitted: ...

    def witness(self, data: Data) -> Array:
        """A checksum of the data that q is bound to."""
        return checksum([])

    @contextmanager
    def fitting(self) -> Generator[ModelFunction]:
        """The model, in a scope where `CVI.run` finds what has been compiled."""
        yield self.model


def make_feed(
    model: ModelFunction,
    arguments: Arguments,
    found: Subsampling,
    choices: Choices,
    rng: np.random.Generator,
) -> Feed:
    """Later steps may bring other data, so the plan measures none."""
    choices = choices._replace(measures=False)
    feed = feed_for(model, arguments, found, choices, rng)
    if is_fenced(feed.plan):
        return feed_for(model, arguments, found, choices._replace(bundles=False), rng)
    return feed


def is_fenced(plan: Plan) -> bool:
    """Only a correction would restore a fence."""
    return bool(plan.joint.field and plan.joint.field.fenced)


def feed_for(
    model: ModelFunction,
    arguments: Arguments,
    subsampling: Subsampling,
    choices: Choices,
    rng: np.random.Generator,
) -> Feed:
    plates, whole = subsampling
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

    def stage(self, plan: Plan, data: Data) -> Stage:
        return Stage.on_all_rows(plan, self.inputs._replace(data=data))

    def read(self, arguments: Arguments) -> Stage:
        reading = read(self.model, *arguments)
        return self.stage(self.plan_for(reading), reading.data)

    def plan_for(self, reading: Reading) -> Plan:
        plan = self.plan
        if reading.fingerprint != self.fingerprint:
            plan = program_for(recall(reading).build(), plan.choices).plan
        for name, factor in self.plan.model.factors.items():
            now = plan.model.factors.get(name)
            if not now or now.log_prob.shape != factor.log_prob.shape:
                raise ValueError(
                    f"Site {name!r} had {factor.log_prob.shape} rows in SVI.init, and "
                    "others now. AutoCVI needs data of one shape: call SVI.init again."
                )
        return plan

    def posterior(
        self, natural: Natural, params: Values, arguments: Arguments | None = None
    ) -> Fitted:
        """A field is computed from the data, which must be those of the last step."""
        stage = self.stage(self.plan, self.inputs.data)
        q, witness = (natural.raveled, {PARAMS: params}), natural.witness
        if not self.plan.joint.field:
            return Fitted(stage, *q)
        if is_traced(witness):
            return Fitted(stage, *q, matches(witness, stage.inputs.data))
        with jax.core.eval_context():
            if matches(witness, stage.inputs.data):
                return Fitted(stage, *q)
            found = self.read(arguments) if arguments else None
            if found and matches(witness, found.inputs.data):
                return Fitted(found, *q)
        raise ValueError(OTHER_DATA.format("sample_posterior"))

    @cached_property
    def first_witness(self) -> np.ndarray:
        return checksum(self.inputs.data)

    def witness(self, data: Data) -> Array:
        """A traced size may change the captured arrays, which follow the given ones."""
        first, now = self.first_witness, checksum(data)
        if now.shape == first.shape:
            return now
        given = max((i + 1 for i, x in enumerate(data) if is_traced(x)), default=0)
        now = checksum(data[:given])[: len(first)]
        return jnp.concatenate([now, first[len(now) :]])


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
        self, natural: Natural, params: Values, arguments: Arguments | None = None
    ) -> Fitted:
        """With the locals of the given data, or else of the first."""
        plan, inputs, plate = self.plan, self.inputs, self.first.batched.plate
        rows = plate.batch if self.order is None else plate.size
        state, given = natural.raveled, {PARAMS: params}
        if not self.first.batched.locals:
            return Fitted(Stage.on_all_rows(plan, inputs), state, given)
        if arguments and self.order is None:
            stage = self.read(arguments)
            plan, inputs, rows = (
                stage.plan,
                stage.inputs,
                (stage.engine.plate or plate).batch,
            )
        elif arguments:
            reading = recall(read(self.model, *arguments))
            model, inputs = reading.build(), inputs._replace(data=reading.data)
            plan = pooled(model, program_for(model, plan.choices).plan)
        blocks = local_blocks(plan, plate)
        started = with_local_starts(blocks, inputs, np.random.default_rng(0))
        given |= settled(blocks, started, {**natural.state.q, **given}, rows)
        return Fitted(Stage.on_all_rows(plan, inputs), state, given)


settled = jax.jit(settle, static_argnums=(0, 3))
