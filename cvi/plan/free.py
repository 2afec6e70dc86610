"""Restate some latents on their unconstrained scale, where a field can hold them."""

from dataclasses import replace

import jax.core
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from cvi.blocks.hierarchy import LOCATION_SCALE, ROUGH_MOMENTS
from cvi.graph.analyse.rewrite import extra_factor, rebuilt_factors
from cvi.graph.expression import Node, ancestry, derive
from cvi.graph.model import Factor, Latent, Model, constrain, per_model
from cvi.graph.ramp import ramp
from cvi.graph.supports import same_support, unwrapped


def is_linear(latent: Latent) -> bool:
    """Whether a latent lives in a linear space."""
    kind = type(unwrapped(latent.support))
    return kind in (type(constraints.real), constraints.zero_sum)


def stands_free(model: Model, latent: Latent) -> bool:
    """Whether a latent neither bounds another, nor has bounds that move."""
    bounding = any(latent.name in x.bounds for x in model.latents.values())
    return not (bounding or latent.bounds or latent.free)


def is_fenced(model: Model, name: str) -> bool:
    """Whether a latent's prior is flat on an interval."""
    flat = model.factors[name].kind in (dist.Uniform, dist.ImproperUniform)
    return flat and isinstance(
        unwrapped(model.latents[name].support), constraints.interval
    )


def on_ramp(support: Constraint, z: Array) -> tuple[Array, Array]:
    logit, log_slope = ramp(z)
    value, log_jacobian = constrain(support, logit)
    return value, log_jacobian + log_slope


@per_model
def on_free_scale(model: Model, names: tuple[str, ...]) -> Model:
    """The same density in the named latents' unconstrained values."""
    latents, changes, jacobians = dict(model.latents), {}, {}
    for name in names:
        old = latents[name]
        shape, support = old.free_shape, unwrapped(old.support)
        free = Node(jax.core.ShapedArray(shape, old.node.aval.dtype), old.node.unknowns)
        latents[name] = Latent(name, free, constraints.real, shape, None)
        place = on_ramp if is_fenced(model, name) else constrain
        changes[old.node], jacobians[name] = derive(place, support, free)
        if same_support(support, constraints.positive):
            changes |= dict.fromkeys(logarithms(model, old.node), free)
    factors = rebuilt_factors(model, changes) if names else dict(model.factors)
    for name in names:
        for prior in free_priors(
            factors.pop(name), latents[name].node, jacobians[name]
        ):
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
