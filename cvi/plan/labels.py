"""Decide whether a field can be conditional on some discrete latents."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.joint import Joint
from cvi.blocks.labels import VISITS
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import jit
from cvi.graph.expression import ancestry
from cvi.graph.model import Data, Latent, Model, Values, per_model
from cvi.graph.packing import Packing
from cvi.graph.primitives import INDEXED_MOVEMENT

# Of all labels jointly: so many always, and more while the draws that visit each a few
# times take a few seconds.
FEW_STATES, MOST_STATES, VISITS_WORK = 256, 4096, 1e10
# A message to labels solves the field in each state of each. So many are always
# affordable, and more while their work stays below that of a few steps.
FEW_SOLVES, SOLVES_WORK = 8, 1e7


def can_condition(joint: Joint, labels: Sequence[Latent]) -> bool:
    """They must be few, and not the labels of a mixture of the field's latents."""
    counts = [(max(x.num_states or math.inf, 2), x.node.size) for x in labels]
    most = np.clip(VISITS_WORK / VISITS / joint.cost.work, FEW_STATES, MOST_STATES)
    few = sum(size * math.log2(k) for k, size in counts) <= math.log2(most)
    solves = sum(size * k for k, size in counts)
    affordable = solves <= max(FEW_SOLVES, SOLVES_WORK / joint.cost.work)
    return few and affordable and not index_the_field(joint, [x.name for x in labels])


def index_the_field(joint: Joint, labels: Sequence[str]) -> bool:
    """If so, the precision's pattern would change with their states."""
    field = joint.field.packing.names if joint.field else ()
    for equation in ancestry(x.log_prob for x in joint.model.factors_of(labels)):
        if equation.name in INDEXED_MOVEMENT and equation.name != "select_n":
            indices = equation.inputs[INDEXED_MOVEMENT[equation.name]]
            picks = any(x.unknowns.intersection(labels) for x in indices)
            if picks and any(x.unknowns.intersection(field) for x in equation.inputs):
                return True
    return False


@per_model
def state_check(model: Model, joint: Joint) -> Callable[[Data], Array]:
    """A program that says whether L(θ) has a gradient in every state of the labels.

    Draws cannot pass a state that the data rule out, as a zero rate does a count.
    """
    labels = Packing.of(model, list(joint.labels))
    rest = Packing.of(model, [name for name in joint.sites if name not in joint.labels])
    forms = [block.form for block in joint.labels.values()]
    ranges = [range(x.num_points) for x in forms for _ in range(math.prod(x.shape))]
    states = np.array(list(itertools.product(*ranges)))
    own = [x for x in model.factors_of(joint.sites) if x not in joint.factors]

    def density(free: Array, data: Data, given: Values) -> Array:
        values, _ = model.constrain(rest.unpack(free), data, given)
        return jnp.asarray(model.log_density([*own, *joint.drawn], data, values))

    def check(data: Data) -> Array:
        initial = {name: param.initial for name, param in model.params.items()}
        params, point = model.evaluate(initial, data, {}), np.full(rest.size, 0.1)

        def is_finite(state: Array) -> Array:
            given = {**params, **labels.unpack(state)}
            value, slope = jax.value_and_grad(density)(jnp.asarray(point), data, given)
            return jnp.isfinite(value + slope.sum())

        return batched(
            is_finite, jnp.asarray(states), batch_size(joint.cost.width)
        ).all()

    return jit(check, 0)
