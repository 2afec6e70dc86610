"""The names that the source of a generated model may use."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.nn import sigmoid, softmax, softplus
from numpy import inf, nan
from numpyro import deterministic, factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.infer import reparam

__all__ = [
    "batch",
    "biject_to",
    "cond",
    "constraints",
    "correlation",
    "covariance",
    "deterministic",
    "dist",
    "factor",
    "handlers",
    "inf",
    "jax",
    "jnp",
    "lax",
    "nan",
    "np",
    "numpyro",
    "param",
    "plate",
    "pushed",
    "reparam",
    "ring",
    "sample",
    "scan",
    "sigmoid",
    "softmax",
    "softplus",
    "start",
    "transforms",
    "triangle",
    "unit_rows",
]


def batch(size: int) -> int | None:
    """A plate's `subsample_size`, which the model's twin drops."""
    return size


def triangle(x: Any) -> Array:
    """A lower-triangular matrix with a positive diagonal."""
    x = jnp.tanh(x) / 2
    return jnp.where(np.eye(x.shape[-1], dtype=bool), 1 + x, jnp.tril(x))


def unit_rows(x: Any) -> Array:
    """The Cholesky factor of a correlation matrix."""
    root = triangle(x)
    return root / jnp.linalg.norm(root, axis=-1, keepdims=True)


def covariance(x: Any) -> Array:
    root = triangle(x)
    return root @ root.mT


def correlation(x: Any) -> Array:
    root = unit_rows(x)
    return root @ root.mT


def ring(n: int) -> np.ndarray:
    """The adjacency matrix of a cycle."""
    forward = np.roll(np.eye(n), 1, axis=0)
    return np.maximum(forward, forward.T)


def pushed(constraint: Any, shape: tuple[int, ...]) -> dist.Distribution:
    """A standard normal, pushed onto a constraint."""
    transform = biject_to(constraint)
    normal = dist.Normal().expand(transform.inverse_shape(shape)).to_event()
    return dist.TransformedDistribution(normal, transform)


def start(constraint: Any, shape: tuple[int, ...]) -> Array:
    """A value that satisfies a constraint."""
    transform = biject_to(constraint)
    return transform(jnp.full(transform.inverse_shape(shape), 0.3))
