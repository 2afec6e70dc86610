"""Keep fitted family blocks as parts of a posterior."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.family import FamilyBlock
from cvi.correct.correction import MAX_STORED
from cvi.devices.arrays import Tree
from cvi.devices.sharded import fetch
from cvi.graph.analyse.rewrite import split
from cvi.graph.model import Data, Model, Values
from cvi.graph.supports import bounds_of, unwrapped
from cvi.plan.factorised import Factorised
from cvi.posterior.marginals import Bounded, Members
from cvi.posterior.part import Part
from cvi.posterior.particles import Particles

NUM_PARTICLES = 4000  # As many draws as four default chains of NUTS give.
# The supports that NumPyro maps into as `Bounded` does; others have their own maps.
PLAIN = {
    *map(type, (constraints.real, constraints.positive, constraints.nonnegative)),
    *map(type, (constraints.unit_interval, constraints.circular)),
    *(constraints.greater_than, constraints.greater_than_eq),
    *(constraints.less_than, constraints.less_than_eq),
    *(constraints.interval, constraints.open_interval),
}


def parts_of(
    model: Model, plan: Factorised, inputs: Inputs, q: Q, rng: np.random.Generator
) -> list[Part]:
    """The fitted blocks, as parts of a posterior."""
    members = {
        b: Members(np.asarray(q[b.name]), b.latent, b.form.family, b.form.axis)
        for b in plan.blocks
        if b.sites
    }
    tied = tied_blocks(model, plan)
    parts: list[Part] = [
        bounded(model, block, part, inputs, q) if block.free else part
        for block, part in members.items()
        if block not in tied
    ]
    if tied:
        parts.append(particles(model, {b: members[b] for b in tied}, inputs, q, rng))
    return parts


def any_members(
    model: Model, plan: Factorised, inputs: Inputs, q: Q
) -> tuple[Members | Bounded, ...]:
    """One of each block's family, onto which draws are projected for a marginal."""
    parts, tied = [], tied_blocks(model, plan)
    for block in filter(lambda block: block not in tied, plan.blocks):
        family, axis = block.form.family, block.form.axis
        part = Members(np.asarray(family.initial()), block.latent, family, axis)
        parts.append(bounded(model, block, part, inputs, q) if block.free else part)
    return tuple(parts)


def tied_blocks(model: Model, plan: Factorised) -> list[FamilyBlock]:
    """The blocks whose sites cannot be constrained without the model."""
    names: set[str] = set()
    for latent in (model.latents[site] for block in plan.blocks for site in block.free):
        parents = latent.bounds.intersection(model.latents)
        if parents or type(unwrapped(latent.support)) not in PLAIN:
            names |= {latent.name, *parents}
    return [b for b in plan.blocks if names.intersection(b.sites)]


def bounded(
    model: Model, block: FamilyBlock, free: Members, inputs: Inputs, q: Q
) -> Bounded:
    ends = {s: bounds_of(model.latents[s].support) or (None, None) for s in block.free}
    nodes = [{s: x[i] for s, x in ends.items() if x[i] is not None} for i in (0, 1)]
    find = jax.jit(lambda data, params: evaluate_bounds(model, nodes, data, params))
    lower, upper = fetch(find(inputs.data, q.get(PARAMS, {})))
    return Bounded(free, lower, upper, tuple(block.free.items()))


def evaluate_bounds(model: Model, nodes: Tree, data: Data, params: Values) -> Tree:
    def value(x: Any) -> Array:
        return jnp.asarray(
            x if np.isscalar(x) else model.evaluate(x, data, params), float
        )

    return jax.tree.map(value, nodes)


def particles(
    model: Model,
    members: dict[FamilyBlock, Members],
    inputs: Inputs,
    q: Q,
    rng: np.random.Generator,
) -> Particles:
    size = sum(math.prod(block.form.shape) for block in members)
    count = int(np.clip(MAX_STORED // size, 200, NUM_PARTICLES))
    free, values = {}, {}
    for block, part in members.items():
        x = part.sample(rng, count)
        free |= split(x[block.latent], block.free) if block.free else {}
        values |= {} if block.free else x

    def constrain(data: Data, params: Values, free: dict, values: dict) -> dict:
        found = model.constrain(free, data, {**params, **values})[0]
        return {name: found[name] for name in (*values, *free)}

    mapped = jax.jit(jax.vmap(constrain, (None, None, 0, 0)))
    found = mapped(inputs.data, dict(q.get(PARAMS, {})), free, values)
    return Particles(np.full(count, 1 / count), fetch(found))
