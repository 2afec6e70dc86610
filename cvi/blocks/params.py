"""A model's `param` sites, which climb the same ELBO as q.

They have no Fisher metric, so each coordinate keeps a step length that grows while its
gradient holds its sign and shrinks when it flips (Rprop; Riedmiller and Braun, 1993).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import Transform

from cvi.blocks.block import PARAMS, Block, Estimate, Inputs, Messages, Q
from cvi.devices.arrays import Tree
from cvi.graph.model import Data, Model, Param, Values

FIRST_STEP, GROWTH = 0.1, 1.2  # Riedmiller and Braun's.
SHRINKAGE = 0.6  # Near their half; with `GROWTH`, it shortens a step that alternates.
JITTER = 0.01  # An initial value of zero is often a saddle point, with no gradient.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Params(Mapping):
    """Reads as the constrained values by name."""

    constrained: Values
    free: Values
    steps: Values

    def __getitem__(self, name: str) -> Tree:
        return self.constrained[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.constrained)

    def __len__(self) -> int:
        return len(self.constrained)


@dataclass(frozen=True, eq=False)
class ParamBlock(Block):
    model: Model
    others: Sequence[Block]
    name = PARAMS
    guarded = False
    tolerance = 1e-5

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Params:
        values, free = jax.device_get(self.initial(inputs.data))
        free = jax.tree.map(lambda x: x + rng.normal(0, JITTER, x.shape), free)
        return Params(values, free, first_steps(free))

    def at(self, data: Data, given: Values) -> Params:
        """Where another optimizer has left them."""
        values = {name: given[name] for name in self.model.params}
        free = self.unconstrain(data, values)
        return Params(values, free, first_steps(free))

    @cached_property
    def initial(self) -> Callable[[Data], tuple[dict, dict]]:
        @jax.jit
        def initial(data: Data) -> tuple[dict, dict]:
            nodes = {name: param.initial for name, param in self.model.params.items()}
            values = jax.tree.map(
                lambda x: x * 1.0, self.model.evaluate(nodes, data, {})
            )
            return values, self.unconstrain(data, values)

        return initial

    def transform(self, param: Param, data: Data) -> Transform:
        return biject_to(self.model.evaluate(param.constraint, data, {}))

    def constrain(self, data: Data, free: Values) -> dict[str, Any]:
        params = self.model.params
        return {name: self.transform(params[name], data)(free[name]) for name in params}

    def unconstrain(self, data: Data, values: Values) -> dict[str, Any]:
        params = self.model.params.items()
        return {name: self.transform(x, data).inv(values[name]) for name, x in params}

    def noise(self, key: Array, averaging: Array) -> list:
        return [block.noise(key, jnp.array(True)) for block in self.others]

    def estimate(self, inputs: Inputs, q: Q, noise: list) -> Estimate:
        def elbo(free: Values) -> Any:
            trial = {**q, PARAMS: self.constrain(inputs.data, free)}
            pairs = zip(self.others, noise, strict=True)
            return sum(block.share(inputs, trial, draws) for block, draws in pairs)

        value, gradient = jax.value_and_grad(elbo)(q[PARAMS].free)
        steps = jax.tree.map(adapt, q[PARAMS].steps, gradient)
        gains = jax.tree.map(lambda step, g: jnp.sum(step * g), steps, gradient)
        target = jax.tree.map(jnp.add, q[PARAMS].free, steps)
        messages = Messages(target, (steps, inputs.data))
        return Estimate(value, jnp.zeros(()), messages, sum(jax.tree.leaves(gains)))

    def share(self, inputs: Inputs, q: Q, noise: list) -> Array:
        return jnp.zeros(())

    def natural(self, held: Params) -> Values:
        return held.free

    def hold(self, held: Params, frame: tuple[Values, Data], eta: Values) -> Params:
        steps, data = frame
        return Params(self.constrain(data, eta), eta, steps)


def first_steps(free: Values) -> Values:
    return jax.tree.map(lambda x: np.full(np.shape(x), FIRST_STEP), free)


def adapt(step: Array, gradient: Array) -> Array:
    """The next signed step; a coordinate without a gradient keeps a negligible one."""
    size = jnp.abs(step) * jnp.where(step * gradient > 0, GROWTH, SHRINKAGE)
    return jnp.where(gradient < 0, -size, size) * (jnp.abs(gradient) > 0) + 1e-12
