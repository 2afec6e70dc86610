"""Restate some latents on their unconstrained scale, where a field can hold them."""

from dataclasses import replace

import jax.core
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from cvi.blocks.hierarchy import LOCATION_SCALE, ROUGH_MOMENTS
from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.rewrite import extra_factor, rebuilt_factors
from cvi.graph.analyse.summands import split_factor
from cvi.graph.expression import Node, ancestry, derive
from cvi.graph.model import Factor, Latent, Model, constrain, per_model
from cvi.graph.supports import same_support, unwrapped

FLAT = (dist.Uniform, dist.ImproperUniform)


def is_linear(latent: Latent) -> bool:
    """Whether a latent lives in a linear space."""
    kind = type(unwrapped(latent.support))
    return kind in (type(constraints.real), constraints.zero_sum)


def stands_free(model: Model, latent: Latent) -> bool:
    """Whether a latent neither bounds another, nor has bounds that move."""
    bounding = any(latent.name in x.bounds for x in model.latents.values())
    return not (bounding or latent.bounds or latent.free)


def is_gaussian(factor: Factor, names: frozenset[str]) -> bool:
    """Whether a factor's log density is quadratic in the named latents."""
    if "residual" not in factor.terms:
        return False
    fixed = [factor.terms["precision"], *filter(None, [factor.weight])]
    free = all(node.unknowns.isdisjoint(names) for node in fixed)
    return free and is_affine(factor.terms["residual"], names)


def is_fenced(model: Model, name: str) -> bool:
    """Whether a latent would be Gaussian but for the two bounds of its flat prior.

    A hand-written prior must tie its entries together, so that few bounds bind at once.
    """
    prior, own = model.factors[name], frozenset([name])
    interval = isinstance(unwrapped(model.latents[name].support), constraints.interval)
    if not interval or prior.kind not in FLAT or prior.weight:
        return False
    others = [f for f in model.factors_of([name]) if f is not prior]
    gaussian = all(is_gaussian(x, own) for f in others for x in split_factor(f, own))
    return gaussian and any(f.kind is dist.Unit for f in others)


def unfenced(support: constraints.interval, z: Array) -> Array:
    """The ramp without its shoulders."""
    width = jnp.subtract(support.upper_bound, support.lower_bound)
    return width * (z + 0.5) + support.lower_bound


@per_model
def on_free_scale(model: Model, names: tuple[str, ...]) -> Model:
    """The same density in the named latents' unconstrained values.

    A fence is left out, with its flat prior, for the correction to restore.
    """
    latents, changes, jacobians = dict(model.latents), {}, {}
    for name in names:
        old = latents[name]
        shape, support = old.free_shape, unwrapped(old.support)
        free = Node(jax.core.ShapedArray(shape, old.node.aval.dtype), old.node.unknowns)
        latents[name] = Latent(name, free, constraints.real, shape, None)
        if is_fenced(model, name):
            changes[old.node] = derive(unfenced, support, free)
            continue
        changes[old.node], jacobians[name] = derive(constrain, support, free)
        if same_support(support, constraints.positive):
            changes |= dict.fromkeys(logarithms(model, old.node), free)
    factors = rebuilt_factors(model, changes)
    priors = {name: factors.pop(name) for name in names}
    for name, log_jacobian in jacobians.items():
        for prior in free_priors(priors[name], latents[name].node, log_jacobian):
            factors[name + "'" * (name in factors)] = prior
    return replace(model, latents=latents, factors=factors, deterministic={})


def logarithms(model: Model, node: Node) -> list[Node]:
    """Where the factors take the log of a node."""
    wanted = jax.tree.leaves([factor.nodes for factor in model.factors.values()])
    logs = (e for e in ancestry(wanted) if e.name == "log")
    return [e.outputs[0] for e in logs if node in e.inputs]


def free_priors(prior: Factor, free: Node, log_jacobian: Node) -> list[Factor]:
    """A prior with its Jacobian: Gaussian if it was log-normal.

    Where other latents set its spread, a Gaussian of its rough moments is split off, so
    that q follows them.
    """
    counted = prior.log_prob if prior.log_prob.unknowns & free.unknowns else None
    if not counted:
        return [extra_factor(prior.name, log_jacobian)]
    if counted.shape != log_jacobian.shape:
        whole = derive(lambda a, b: a.sum() + b.sum(), counted, log_jacobian)
        return [extra_factor(prior.name, whole)]
    rows = derive(jnp.add, counted, log_jacobian)
    if prior.kind is dist.LogNormal and prior.weight is None:
        return [replace(prior, log_prob=rows)]
    rough = ROUGH_MOMENTS.get(prior.kind, LOCATION_SCALE)
    if rough is LOCATION_SCALE or counted.unknowns == free.unknowns:
        return [replace(prior, log_prob=rows, terms={})]
    loc, variance = derive(rough[1], *(prior.terms[key] for key in rough[0]))
    residual, precision = derive(lambda x, a, v: (x - a, 1 / v), free, loc, variance)
    near = derive(lambda r, w: -w * r**2 / 2, residual, precision)
    terms = {"residual": residual, "precision": precision}
    return [
        replace(prior, log_prob=near, weight=None, terms=terms),
        replace(prior, log_prob=derive(jnp.subtract, rows, near), terms={}),
    ]
