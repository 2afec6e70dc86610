"""The draws and the step of `AutoCVI`: as part of the caller's program."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.core
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Draw, Inputs, Q
from cvi.devices.batching import batch_size, batched
from cvi.devices.raveled import Raveled
from cvi.engine.control import State
from cvi.engine.step import Engine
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
