"""Turn one site of a NumPyro trace into arrays by row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints

from cvi.graph.supports import same_support
from cvi.graph.terms import TERMS

Site = dict[str, Any]


def trailing(x: Any, ndim: int) -> Array:
    """Append axes of length one."""
    return jnp.reshape(x, jnp.shape(x) + (1,) * ndim)


def unwrap(fn: dist.Distribution) -> tuple[Any, Any]:
    """Strip `to_event`, `expand` and masks; the mask is None, False or by row."""
    if type(fn) not in (
        dist.Independent,
        dist.ExpandedDistribution,
        dist.MaskedDistribution,
    ):
        return fn, None
    wrapper: Any = fn
    base, inner = unwrap(wrapper.base_dist)
    outer = wrapper._mask if type(fn) is dist.MaskedDistribution else True
    if inner is False or outer is False:
        return base, False
    if outer is True:
        return base, inner
    outer = trailing(outer, fn.event_dim - base.event_dim)
    return base, outer if inner is None else outer & inner


def density(site: Site, value: Any) -> dict[str, Any]:
    """Compute the array fields of a site's `Factor`."""
    fn, value = site["fn"], widen(value)
    base, mask = unwrap(fn)
    if site["is_observed"]:
        for shape in (base.shape(), fn.shape()):
            check_alignment(site["name"], shape, value.shape)
    shape = jnp.broadcast_shapes(fn.shape(), value.shape)
    rows = shape[: len(shape) - base.event_dim]
    if mask is False or (
        type(base) is dist.ImproperUniform and not site["is_observed"]
    ):
        flat = {"log_prob": np.zeros(rows), "weight": None, "in_support": True}
        return {**flat, "value": value, "parameters": (), "terms": {}}

    weight = site["scale"]
    if weight is not None:
        weight = trailing(weight, fn.event_dim - base.event_dim)
    if mask is not None:
        feasible = base.support.feasible_like(value)
        value = jnp.where(trailing(mask, base.event_dim), value, feasible)
    log_prob, in_support = base.log_prob(value), True
    if site["is_observed"] and type(base) is not dist.Unit:
        in_support = base.support.check(value)
        log_prob = jnp.where(in_support, log_prob, -jnp.inf)
    if weight is not None:
        log_prob = weight * log_prob
    if mask is not None:
        log_prob = jnp.where(mask, log_prob, 0.0)
        weight = jnp.where(mask, 1.0 if weight is None else weight, 0.0)
    return {
        "log_prob": jnp.broadcast_to(
            log_prob, jnp.broadcast_shapes(rows, log_prob.shape)
        ),
        "weight": weight,
        "in_support": in_support,
        "value": value,
        "parameters": tuple(jax.tree.leaves(base)),
        "terms": declared(base)
        | (TERMS[type(base)](base, value) if type(base) in TERMS else {}),
    }


def widen(value: Any) -> Array:
    """Give a value the full width, since densities negate and subtract it."""
    value = jnp.asarray(value)
    return value.astype(float if jnp.issubdtype(value.dtype, jnp.floating) else int)


def declared(base: dist.Distribution) -> dict[str, Any]:
    """The array parameters that a distribution holds and constrains, by name."""
    return {
        name: x
        for name, x in vars(base).items()
        if name in base.arg_constraints
        and isinstance(x, jax.Array | np.ndarray | int | float)
    }


def kind(site: Site) -> type:
    """The class of a site's density; one that is masked out whole is flat."""
    base, mask = unwrap(site["fn"])
    return dist.ImproperUniform if mask is False else type(base)


def check_alignment(name: str, shape: tuple[int, ...], value: tuple[int, ...]) -> None:
    """Refuse a column against a row, which would broadcast to a square."""
    n = int(np.prod(value))
    pairs = [((n, 1), (n,)), ((n,), (n, 1)), ((n, n), (n, 1))]
    if n > 1 and (shape, value) in pairs:
        raise ValueError(
            f"Site {name!r} has a value of shape {value} but a distribution of shape "
            f"{shape}, which broadcast to {(n, n)} rows. Give both the same shape, "
            "for example with ravel()."
        )


def padding(site: Site) -> Site | None:
    """A proper density for the entries that `obs_mask` adds but never uses."""
    base, mask = unwrap(site["fn"])
    unused = site["name"].endswith("_unobserved") and not site["is_observed"]
    if not unused or mask is None or mask is False:
        return None
    fn = base
    if base.support is constraints.real:
        fn = dist.Normal()
    elif not base.support.is_discrete:
        transform = biject_to(base.support)
        shape = transform.inverse_shape(base.event_shape)
        normal = dist.Normal().expand(shape).to_event()
        fn = dist.TransformedDistribution(normal, transform)
    name = f"{site['name']} (unused entries)"
    return {**site, "name": name, "fn": fn.mask(~mask), "scale": None}


def free_shape(support: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A sphere has no unconstrained form, and keeps its shape."""
    if same_support(support, constraints.sphere):
        return shape
    return biject_to(support).inverse_shape(shape)


def num_states(site: Site) -> int | None:
    """The size of a discrete support that is 0, 1, ..., K − 1."""
    base, _ = unwrap(site["fn"])
    if base.support is constraints.boolean:
        return 2
    if isinstance(base.support, constraints.integer_interval):
        low, high = base.support.lower_bound, base.support.upper_bound
        if not any(isinstance(x, jax.Array) for x in (low, high)) and np.min(low) >= 0:
            return int(np.max(high)) + 1
    return None
