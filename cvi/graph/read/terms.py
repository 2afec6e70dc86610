"""The expressions that rules need from each exact type of distribution.

A Gaussian density is −½ Σ precision · residual², plus terms free of its value and mean.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs
from scipy import sparse

from cvi.graph.read.components import given_matrix, mixture_parts

Terms = dict[str, Any]


def of_normal(d: Any, value: Array) -> Terms:
    return {"residual": value - d.loc, "precision": d.scale**-2.0}


def of_log_normal(d: Any, value: Array) -> Terms:
    return {"residual": jnp.log(value) - d.loc, "precision": d.scale**-2.0}


def of_zero_sum_normal(d: Any, value: Array) -> Terms:
    return {"residual": value, "precision": jnp.asarray(d.scale) ** -2.0}


def of_random_walk(d: Any, value: Array) -> Terms:
    steps = jnp.diff(value, prepend=jnp.zeros_like(value[..., :1]))
    return {"residual": steps, "precision": jnp.asarray(d.scale)[..., None] ** -2.0}


def whitening(d: Any) -> Array:
    identity = jnp.broadcast_to(jnp.eye(d.scale_tril.shape[-1]), d.scale_tril.shape)
    return solve_triangular(d.scale_tril, identity, lower=True)


def of_multivariate_normal(d: Any, value: Array) -> Terms:
    residual = jnp.einsum("...ij,...j->...i", whitening(d), value - d.loc)
    return {"residual": residual, "precision": 1.0}


def of_state_space(d: Any, value: Array) -> Terms:
    steps = d.transforms[-1].inv(value)
    residual = jnp.einsum("...ij,...tj->...ti", whitening(d), steps)
    return {"residual": residual, "precision": 1.0}


def of_conditional_autoregression(d: Any, value: Array) -> Terms:
    """By site and by edge: x · A x = Σᵢⱼ Aᵢⱼ xᵢ² − Σᵢ<ⱼ Aᵢⱼ (xᵢ − xⱼ)², if A = Aᵀ."""
    x, size = value - d.loc, d.event_shape[0]
    if has_traced_graph(d) or math.prod(d.adj_matrix.shape) > size**2:
        root = jnp.linalg.cholesky(d.precision_matrix)
        return {"residual": jnp.einsum("...ji,...j->...i", root, x), "precision": 1.0}
    given = d.adj_matrix if d.is_sparse else np.reshape(d.adj_matrix, (size, size))
    given = sparse.csr_array(given, dtype=float)
    symmetric = (given + given.T) / 2
    edges = sparse.triu(symmetric, 1, "coo")
    fixed = np.r_[given.sum(axis=1), np.zeros(edges.nnz)]
    slopes = np.r_[-symmetric.sum(axis=1), edges.data]
    tau, rho = (
        jnp.asarray(a)[..., None] for a in (d.conditional_precision, d.correlation)
    )
    residual = jnp.concatenate([x, x[..., edges.row] - x[..., edges.col]], axis=-1)
    return {"residual": residual, "precision": tau * (fixed + rho * slopes)}


def has_traced_graph(d: Any) -> bool:
    return type(d) is dist.CAR and isinstance(d.adj_matrix, jax.core.Tracer)


def of_mixture(d: Any, value: Array) -> Terms:
    """Its parts, and the centres of scalar components, along the last axis."""
    same = type(d) is dist.MixtureSameFamily
    found = mixture_parts(d) if same else {}
    parts = [d.component_distribution] if same else d.component_distributions
    locs = [x.loc for x in parts if "loc" in x.arg_constraints]
    if d.event_shape or not locs:
        return found
    peaks = (
        jnp.atleast_1d(locs[0]) if same else jnp.stack(jnp.broadcast_arrays(*locs), -1)
    )
    return {"peaks": peaks, **found}


def of_zero_inflated(d: Any, value: Array) -> Terms:
    return mixture_parts(d)


def of_chi_square(d: Any, value: Array) -> Terms:
    return {"concentration": d.concentration, "rate": d.rate}


def of_wishart(d: Any, value: Array) -> Terms:
    base = d.base_dist
    return {"concentration": base.concentration, "scale_tril": base.scale_tril}


def with_matrix(d: Any, value: Array) -> Terms:
    """Add the matrix that the model passed."""
    name = given_matrix(d)
    return of_multivariate_normal(d, value) | {f"given_{name}": getattr(d, name)}


# By exact type, since a subclass may have another density.
TERMS: dict[type, Callable[[Any, Array], Terms]] = {
    dist.Normal: of_normal,
    dist.LogNormal: of_log_normal,
    dist.ZeroSumNormal: of_zero_sum_normal,
    dist.GaussianRandomWalk: of_random_walk,
    dist.GaussianStateSpace: of_state_space,
    dist.MultivariateNormal: with_matrix,
    dist.LowRankMultivariateNormal: of_multivariate_normal,
    dist.CAR: of_conditional_autoregression,
    dist.MixtureSameFamily: of_mixture,
    dist.MixtureGeneral: of_mixture,
    ZeroInflatedProbs: of_zero_inflated,
    ZeroInflatedLogits: of_zero_inflated,
    dist.ZeroInflatedPoisson: of_zero_inflated,
    dist.Chi2: of_chi_square,
    dist.Wishart: of_wishart,
    dist.InverseWishart: of_wishart,
}
