"""The draws and the step of `AutoCVI`: in the caller's program, or beside it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.core
import numpy as np
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import PARAMS, Draw, Inputs, Q
from cvi.devices.arrays import Tree
from cvi.devices.aside import aside, call_aside, compile_aside
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import jit_for_few_calls
from cvi.devices.raveled import Raveled
from cvi.engine.control import State
from cvi.engine.step import Engine, Pass
from cvi.graph.model import Data, Model, per_model
from cvi.plan.choose import Plan

Latents = dict[str, Array]


@dataclass(frozen=True)
class Stage:
    """What one step works on. Its programs become part of the caller's."""

    plan: Plan
    engine: Engine
    inputs: Inputs

    @staticmethod
    def on_all_rows(plan: Plan, inputs: Inputs) -> "Stage":
        return Stage(plan, Engine.on_all_rows(plan.blocks), inputs)

    def draw(self, state: Raveled, given: Q, key: Array) -> tuple[Latents, Array]:
        """Constrained values, and their log density; `given` is the rest of q."""
        return draw_latents(self.plan, self.inputs, {**state.tree().q, **given}, key)

    def draw_many(self, state: Raveled, given: Q, key: Array, count: int) -> Latents:
        """With the deterministic sites."""
        q = {**state.tree().q, **given}
        return draw_many(self.plan, count, self.inputs, q, key)

    def step(
        self, state: Raveled, given: Q, clock: Array, step_size: float
    ) -> tuple[Raveled, Array]:
        """The next state, and the step's ELBO."""
        return take_step(self.engine, step_size, self.inputs, state, given, clock)


def unravel(state: Raveled) -> State:
    """SVI adds differences, which may leave a count a little off."""
    found = state.tree()
    controls = {
        name: x._replace(count=x.count.round(), stalls=x.stalls.round())
        for name, x in found.controls.items()
    }
    return found._replace(controls=controls)


@partial(jax.jit, static_argnums=(0, 1))
def take_step(
    engine: Engine, size: float, inputs: Inputs, state: Raveled, given: Q, clock: Array
) -> tuple[Raveled, Array]:
    key = jax.random.key(clock.round().astype(int))
    keys = jax.random.split(key, len(engine.blocks))
    after, info = engine.step(inputs, unravel(state), given, keys, size)
    return Raveled.of(after), info.shares.sum()


@partial(jax.jit, static_argnums=0)
def draw_latents(plan: Plan, inputs: Inputs, q: Q, key: Array) -> tuple[Latents, Any]:
    total, keys = Draw(), jax.random.split(key, len(plan.blocks))
    for block, subkey in zip(plan.draw_order, keys, strict=True):
        total = total.join(block.sample(inputs, q, subkey, total))
    known = {**q[PARAMS], **total.values}
    values, log_jacobian = plan.model.constrain(total.free, inputs.data, known)
    return {n: values[n] for n in plan.model.latents}, total.log_q - log_jacobian


@partial(jax.jit, static_argnums=(0, 1))
def draw_many(plan: Plan, count: int, inputs: Inputs, q: Q, key: Array) -> Latents:
    model = plan.model

    def one(key: Array) -> Latents:
        values, _ = draw_latents(plan, inputs, q, key)
        derived, known = dict(model.deterministic), {**q[PARAMS], **values}
        seed = (
            {model.seed: jax.random.bits(key, dtype=np.uint32)} if model.random else {}
        )
        return values | model.evaluate(derived, inputs.data, known, seed)

    keys = jax.random.split(key, count)
    return batched(one, keys, batch_size(plan.joint.cost.width))


@dataclass(frozen=True)
class StageAside(Stage):
    """Its step is the very program of `CVI.run`, which the caller's only calls."""

    one_pass: Pass

    def prepare(self, state: Raveled) -> None:
        """Compile the draw and the step side by side, while SVI sets itself up."""
        self.drawing(state, None)
        self.stepping(state)

    def draw(self, state: Raveled, given: Q, key: Array) -> tuple[Latents, Array]:
        return self.draws(state, key, None)

    def draw_many(self, state: Raveled, given: Q, key: Array, count: int) -> Latents:
        return self.draws(state, key, count)

    def draws(self, state: Raveled, key: Array, count: int | None) -> Tree:
        program, like = self.drawing(state, count)

        def draw(data: Data, state: Raveled, words: np.ndarray) -> Tree:
            bits = np.random.default_rng(words).integers(2**32, size=2, dtype=np.uint32)
            return program.result()(self.holding(data), widened(state).tree().q, bits)

        return call_aside(draw, like, self.inputs.data, state, jax.random.key_data(key))

    def step(
        self, state: Raveled, given: Q, clock: Array, step_size: float
    ) -> tuple[Raveled, Array]:
        program, _ = self.stepping(state)

        def step(data: Data, state: Raveled, clock: np.ndarray) -> Tree:
            before, rng = (
                unravel(widened(state)),
                np.random.default_rng(round(float(clock))),
            )
            bits = rng.integers(2**32, size=(len(before.q), 2), dtype=np.uint32)
            after, info = program.result()(self.holding(data), before, bits, step_size)
            return Raveled.of(after), np.asarray(info.shares).sum()

        return call_aside(step, (state, clock), self.inputs.data, state, clock)

    def holding(self, data: Data) -> Inputs:
        """With these data, in the types that the model was read with."""
        types = (node.aval.dtype for node in self.plan.model.data)
        return self.inputs._replace(data=list(map(np.asarray, data, types)))

    def drawing(self, state: Raveled, count: int | None) -> tuple[Future, Tree]:
        function = drawer(self.plan.model, self.plan, count)
        return self.compiled(function, state.blank().q, np.zeros(2, np.uint32))

    def stepping(self, state: Raveled) -> tuple[Future, Tree]:
        bits = np.zeros((len(self.engine.blocks), 2), np.uint32)
        return self.compiled(self.one_pass, state.blank(), bits, 1.0)

    def compiled(self, function: Callable, *args: Tree) -> tuple[Future, Tree]:
        model = self.plan.model
        with aside():
            inputs = self.inputs._replace(data=[node.aval for node in model.data])
            shapes, tree = jax.tree.flatten(jax.tree.map(shape_of, (inputs, *args)))
        return compiled_for(model, function, tree, *shapes)


@per_model
def compiled_for(
    _: Model, function: Any, tree: Any, *shapes: jax.ShapeDtypeStruct
) -> tuple[Future, Tree]:
    return compile_aside(function, *tree.unflatten(shapes))


@per_model
def drawer(_: Model, plan: Plan, count: int | None) -> Wrapped:
    """For one draw with its density, or else for so many."""

    def draws(inputs: Inputs, q: Q, bits: Array) -> Tree:
        q, key = {**q, PARAMS: {}}, jax.random.wrap_key_data(bits, impl="threefry2x32")
        if count is None:
            return draw_latents(plan, inputs, q, key)
        return draw_many(plan, count, inputs, q, key)

    return jit_for_few_calls(draws, plan.work * (count or 1) ** 0.5)


def widened(state: Raveled) -> Raveled:
    return replace(state, vector=state.vector.astype(float))


def shape_of(x: Any) -> jax.ShapeDtypeStruct:
    x = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
