"""Restate a model in unconstrained latents, with each Jacobian as one more factor."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.core
import numpyro.distributions as dist
from numpyro.distributions import constraints

from cvi.graph.expression import Node, Nodes, add_equation, ancestry, derive
from cvi.graph.model import Factor, Latent, Model, constrain
from cvi.graph.packing import Packing, Vector

Merges = Mapping[str, tuple[str, ...]]  # New latents, and the sites that each holds.


def rebuild(tree: Nodes, changes: dict[Node, Node]) -> Nodes:
    """Rebuild a pytree of nodes on changed inputs; `changes` gains what is new.

    What is computed from the data alone stays as it is.
    """
    for e in ancestry(jax.tree.leaves(tree), changes):
        if e.outputs[0].unknowns and any(node in changes for node in e.inputs):
            inputs = [changes.get(node, node) for node in e.inputs]
            changes.update(zip(e.outputs, add_equation(e.source, inputs), strict=True))
    return jax.tree.map(lambda node: changes.get(node, node), tree)


def rebuilt_factors(model: Model, changes: dict[Node, Node]) -> dict[str, Factor]:
    """A model's factors, with some nodes in place of others."""
    return {
        name: replace(factor, **rebuild(factor.nodes, changes))
        for name, factor in model.factors.items()
    }


def extra_factor(name: str, log_prob: Node) -> Factor:
    """A term of the log joint that belongs to no sample site."""
    always = Node(jax.core.ShapedArray((), bool), constant=True)
    return Factor(
        name=name,
        kind=dist.Unit,
        observed=False,
        plates=(),
        event_dim=0,
        event_shape=(),
        log_prob=log_prob,
        weight=None,
        value=log_prob,
        parameters=(),
        terms={},
        in_support=always,
    )


def split(free: Vector, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Vector]:
    """Split a group's value: a site alone keeps its shape, several share a vector."""
    if len(shapes) == 1:
        return dict.fromkeys(shapes, free)
    return Packing(tuple(shapes.items())).unpack(free)


def free_shapes(model: Model, sites: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    return dict(Packing.of(model, sites).shapes)


def unconstrain(model: Model, groups: Merges) -> Model:
    """Replace each group of sites by one real latent."""
    latents, free = dict(model.latents), {}
    for name, sites in groups.items():
        shapes = free_shapes(model, sites)
        size = Packing.of(model, sites).size
        shape = shapes[sites[0]] if len(sites) == 1 else (size,)
        dtype = model.latents[sites[0]].node.aval.dtype
        node = Node(jax.core.ShapedArray(shape, dtype), frozenset([name]))
        free |= derive(lambda x, shapes=shapes: split(x, shapes), node)
        latents = {key: x for key, x in latents.items() if key not in sites}
        latents[name] = Latent(name, node, constraints.real, shape, None)

    changes = {
        x.free: free[n] for n, x in model.latents.items() if x.free and n in free
    }
    jacobians = {}
    for site, latent in model.latents.items():
        if site in free:
            support = rebuild(latent.unrolled or latent.support, changes)
            changes[latent.node], log_jacobian = derive(constrain, support, free[site])
            if log_jacobian.unknowns:
                name = f"{site} (Jacobian)"
                jacobians[name] = extra_factor(name, log_jacobian)
    factors = rebuilt_factors(model, changes) | jacobians
    return replace(model, latents=latents, factors=factors, deterministic={})
