"""Carry a fitted latent over to a model in which its size has changed."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular

from cvi.graph.read.sites import Site, unwrap


def resize(site: Site, fitted: Array, scanned: bool) -> Array:
    """Keep the leading entries, and draw any others from the site's prior.

    Inside a scan the site is one step, and `fitted` has a first axis for all of them.
    """
    fn, sample_shape = site["fn"], site["kwargs"]["sample_shape"]
    shape = (*fitted.shape[: int(scanned)], *fn.shape(sample_shape))
    if shape == fitted.shape:
        return fitted
    base, _ = unwrap(fn)
    events = fitted.shape[fitted.ndim - base.event_dim :]
    extend = EXTENSIONS.get(type(base)) if events != base.event_shape else overwrite
    refusal = (
        f"Site {site['name']!r} was fitted with shape {fitted.shape} and now has shape "
        f"{shape}. "
    )
    if len(shape) != fitted.ndim or not extend:
        raise ValueError(
            f"{refusal}Its {type(base).__name__} prior does not say how the two "
            "relate. Keep its size, or refit."
        )
    common = tuple(map(min, shape, fitted.shape))
    kept = fitted[tuple(map(slice, common))]
    if common == shape:
        return kept
    if isinstance(base, dist.ImproperUniform):
        raise ValueError(
            f"{refusal}Its prior is improper, so new entries have no draws."
        )
    fresh = fn.sample(site["kwargs"]["rng_key"], sample_shape)
    return extend(base, jnp.broadcast_to(fresh, shape), kept)


def overwrite(base: dist.Distribution, fresh: Array, kept: Array) -> Array:
    return fresh.at[tuple(map(slice, kept.shape))].set(kept.astype(fresh.dtype))


def continue_walk(base: dist.GaussianRandomWalk, fresh: Array, kept: Array) -> Array:
    steps = [jnp.diff(x, axis=-1, prepend=0.0) for x in (fresh, kept)]
    return jnp.cumsum(overwrite(base, *steps), axis=-1)


def condition_gaussian(
    base: dist.MultivariateNormal, fresh: Array, kept: Array
) -> Array:
    """With a triangular root, the leading entries depend on the leading noise alone."""
    root = jnp.broadcast_to(base.scale_tril, (*fresh.shape, fresh.shape[-1]))
    offset = (overwrite(base, fresh, kept) - fresh)[..., : kept.shape[-1], None]
    columns = root[..., : kept.shape[-1]]
    noise = solve_triangular(columns[..., : kept.shape[-1], :], offset, lower=True)
    return overwrite(base, fresh + (columns @ noise)[..., 0], kept)


EXTENSIONS = {
    dist.GaussianRandomWalk: continue_walk,
    dist.MultivariateNormal: condition_gaussian,
}
