"""Turn one site of a NumPyro trace into arrays by row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint

from cvi.devices.arrays import Tree
from cvi.graph.limits import declared
from cvi.graph.read.terms import TERMS
from cvi.graph.supports import same_support, unwrapped

Site = dict[str, Any]  # NumPyro's message.
PADDING = " (unused entries)"  # Ends the name of a factor that `padding` makes.


def trailing(x: ArrayLike, ndim: int) -> Array:
    """Append axes of length one."""
    return jnp.reshape(x, jnp.shape(x) + (1,) * ndim)


def unwrap(
    fn: dist.Distribution,
) -> tuple[Any, Any]:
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
    fn, value = site["fn"], full_width(value)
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
        in_support = allows(site, base, value)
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


def full_width(value: ArrayLike) -> Array:
    """Give a value the full width, since densities negate and subtract it."""
    value = jnp.asarray(value)
    return value.astype(
        {"c": complex, "f": float, "V": float}.get(value.dtype.kind, int)
    )


def has_own_check(kind: type) -> bool:
    """Whether a distribution says itself what it allows, as a censored one does."""
    own = getattr(kind, "_validate_sample", None)
    return own not in (None, dist.Distribution._validate_sample)


def allows(site: Site, base: dist.Distribution, value: Array) -> Any:
    """Whether each row's value lies in the support; true if none is declared."""
    if has_own_check(type(base)):
        return base._validate_sample(value)
    if base.support is None or constraints.is_dependent(base.support):
        return True
    inside = aligned(site, base.support).check(value)
    return jnp.all(inside, range(base.support.event_dim - base.event_dim, 0))


def aligned(site: Site, support: Constraint) -> Constraint:
    """Line up with a site's value the bounds that scans have stacked."""
    leaves, tree = jax.tree.flatten(support)
    if len(leaves) != len(site.get("bounds", ())):
        return support
    shape = jnp.shape(site["value"])
    steps = shape[: len(site["scans"])]
    rank = len(shape) - isinstance(unwrapped(support), constraints.multinomial)

    def place(x: Any, own: tuple[int, ...]) -> Any:
        new = steps + (1,) * (rank - len(steps) - len(own)) + own
        return jnp.reshape(x, new) if jnp.ndim(x) and jnp.size(x) == np.prod(new) else x

    return tree.unflatten(map(place, leaves, site.get("bounds", ())))


def support_of(site: Site) -> Constraint:
    """A latent's support, lined up with the value that the trace holds."""
    if (support := site["fn"].support) is None:
        raise ValueError(
            f"The distribution of the latent {site['name']!r} declares no support, or "
            "loses it in a scan or cond. Give it one, among its pytree_data_fields."
        )
    return aligned(site, support)


def is_discrete(site: Site) -> bool:
    return bool(getattr(site["fn"].support, "is_discrete", False))


def substituted_support(site: Site) -> Constraint:
    """A latent's support, lined up with the value that is substituted for it."""
    return as_executed(site, support_of(site))


def as_executed(site: Site, tree: Tree) -> Tree:
    """Put what a reversed scan has stacked in the order that it is substituted in."""
    axes = [axis for axis, reverse in enumerate(site["scans"]) if reverse]
    return jax.tree.map(
        lambda x: jnp.flip(x, axes) if axes and jnp.ndim(x) else x, tree
    )


def kind(site: Site) -> type[dist.Distribution]:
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


def is_written(name: str) -> bool:
    """Whether a factor is one of the model's own."""
    return not name.endswith(PADDING)


def padding(site: Site) -> Site | None:
    """A proper density for the entries that `obs_mask` adds but never uses."""
    base, mask = unwrap(site["fn"])
    unused = site["name"].endswith("_unobserved") and not site["is_observed"]
    if not unused or mask is None or mask is False:
        return None
    fn = base
    if base.support is constraints.real:
        fn = dist.Normal()
    elif not (base.support.is_discrete or base.support is constraints.sphere):
        transform = biject_to(base.support)
        shape = transform.inverse_shape(base.event_shape)
        normal = dist.Normal().expand(shape).to_event()
        fn = dist.TransformedDistribution(normal, transform)
    name = site["name"] + PADDING
    return {**site, "name": name, "fn": fn.mask(~mask), "scale": None}


def form(site: Site) -> tuple[tuple[int, ...] | None, int | None]:
    """A latent's unconstrained shape if it is continuous, and otherwise its states."""
    support, shape = support_of(site), site["value"].shape
    if support.is_discrete:
        return None, num_states(site)
    if same_support(support, constraints.sphere):  # It has no unconstrained form.
        return shape, None
    if same_support(support, constraints.complex):
        raise ValueError(
            f"The latent {site['name']!r} is complex. Sample its real and imaginary "
            "parts as real latents."
        )
    return biject_to(support).inverse_shape(shape), None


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
