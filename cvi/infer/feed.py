"""The data that `AutoCVI` steps on: all rows, a plate's batches, or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.devices.arrays import is_traced
from cvi.devices.aside import aside
from cvi.devices.raveled import Raveled
from cvi.engine.control import State
from cvi.engine.passes import start
from cvi.engine.step import ORDER, Engine
from cvi.engine.sweep import settle, with_local_starts
from cvi.graph.check.screen import screen
from cvi.graph.model import Data, Values
from cvi.graph.read.arguments import Arguments, ModelFunction, is_float, is_key
from cvi.graph.read.batches import Resized, Subsampling, read_batch, read_subsampling
from cvi.graph.read.closures import with_new_views
from cvi.graph.read.reader import Reading, read
from cvi.infer.optimizer import Natural
from cvi.infer.program import Program, prepare, program_for, recall
from cvi.infer.route import Minibatch, choose_route, plan_batch, plan_stream
from cvi.infer.stage import Latents, Stage, StageAside
from cvi.plan.batches import local_blocks, pooled
from cvi.plan.choose import Choices, Plan

LEAST_MEMORY = 1 / 2  # The caller may stop within a pass, before noise has cancelled.
PERIOD = 65521  # Of a checksum's weights: a prime, which float32 holds exactly.
OTHER_DATA = (
    "These parameters were last updated on other data than SVI.init saw. Pass those "
    "data to {}, or call SVI.init with them."
)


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
    choices: Choices,
    rng: np.random.Generator,
) -> Feed:
    found = plates, whole = read_subsampling(model, *arguments)
    if whole and not plates and can_step_aside(whole):
        return AllRowsAside.of(model, arguments, choices, whole)
    choices = choices._replace(measures=False)
    feed = feed_for(model, arguments, found, choices, rng)
    if is_fenced(feed.plan):
        return feed_for(model, arguments, found, choices._replace(bundles=False), rng)
    return feed


def can_step_aside(reading: Reading) -> bool:
    """On a CPU, unless SVI moves params, or a key gives numbers of its precision."""
    own = recall(reading).build().params or any(map(is_key, reading.data))
    return jax.default_backend() == "cpu" and not own


def lasting(
    plan_by: Callable[[Choices], tuple[Program, Inputs]], choices: Choices
) -> tuple[Program, Inputs]:
    """The plan of `CVI.run`, if it holds for other data and without a correction."""
    plan = (found := plan_by(choices._replace(folds=True)))[0].plan
    if not (plan.choices.widths or plan.folded or is_fenced(plan)):
        return found
    return plan_by(choices._replace(measures=False, bundles=not is_fenced(plan)))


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

    def witness(self, data: Data) -> Array:
        return checksum(data)


@dataclass(frozen=True, eq=False)
class AllRowsAside(AllRows):
    """Read and planned in float64, whatever the caller's precision.

    JAX keeps a captured NumPy array in the precision in which it first met it. So we
    read new views, and hold any array that cannot be renewed in the caller's precision.
    """

    held: Reading

    @classmethod
    def of(
        cls, model: ModelFunction, arguments: Arguments, choices: Choices, held: Reading
    ) -> Self:
        with aside():
            reading = screen(recall(read(with_new_views(model), *arguments)))
            program, inputs = lasting(partial(prepare, reading), choices)
        inputs = jax.device_get(inputs)
        return cls(model, program.plan, inputs, reading.fingerprint, held)

    @contextmanager
    def fitting(self) -> Generator[ModelFunction]:
        with aside():
            yield with_new_views(self.model)

    def start(self, rng: np.random.Generator) -> State:
        with aside():
            state = jax.device_get(super().start(rng))
        self.stage(self.plan, self.inputs.data).prepare(Raveled.of(state))
        return state

    def stage(self, plan: Plan, data: Data) -> StageAside:
        with aside():
            program = program_for(plan.model, plan.choices)
        inputs = self.inputs._replace(data=data)
        return StageAside(program.plan, program.engine, inputs, program.one_pass)

    def read(self, arguments: Arguments) -> Stage:
        """Traced arrays are read as wide ones, and passed on as they are."""
        narrow = {}

        def widen(x: Any) -> Any:
            if not isinstance(x, jax.core.Tracer) or is_key(x):
                return x
            wide = x.astype({"f": float, "i": int, "u": int}.get(x.dtype.kind, x.dtype))
            narrow[id(wide)] = x
            return wide

        with jax.enable_x64(True):
            wide = jax.tree.map(widen, arguments)
            reading = read(with_new_views(self.model), *wide)
        with aside():
            plan = self.plan_for(reading)
        return self.stage(plan, [narrow.get(id(x), x) for x in reading.data])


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


def checksum(data: Data) -> Any:
    """Each array's mean size, and a mean that depends on its order."""
    sums = []
    for x in data:
        x = jax.random.key_data(x) if is_key(x) else x
        # An integer scalar is data under `jit` alone.
        if x.size and (x.ndim or is_float(x)):
            xp = jnp if is_traced(x) else np
            x = xp.asarray(x).real.astype(float).ravel()
            x = xp.where(xp.isfinite(x), x, 0)
            sums += [xp.abs(x).mean(), (x * xp.cos(xp.arange(x.size) % PERIOD)).mean()]
    return (jnp if is_traced(sums) else np).array(sums).reshape(-1, 2)


def matches(witness: Array, data: Data) -> Array:
    return agree(witness, checksum(data))


def agree(witness: Array, now: Array) -> Array:
    gap: Any = (witness if is_traced(witness) else np.asarray(witness)) - now
    return (abs(gap) <= 1e-5 * now[:, :1] + 1e-12).all()
