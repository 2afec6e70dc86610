"""Packing parameters into flat vectors, and positive definite matrices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def stack(*entries: ArrayLike) -> jax.Array:
    """Broadcast scalars against each other and stack them on a new last axis."""
    return jnp.stack(jnp.broadcast_arrays(*entries), -1).astype(float)


def join(*vectors: jax.Array) -> jax.Array:
    """Concatenate vectors, broadcasting their batch axes."""
    batch = np.broadcast_shapes(*(v.shape[:-1] for v in vectors))
    return jnp.concatenate(
        [jnp.broadcast_to(v, batch + v.shape[-1:]) for v in vectors], -1
    )


def all_finite(eta: jax.Array) -> jax.Array:
    return jnp.isfinite(eta).all(-1)


def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, columns = np.tril_indices(size)
    return rows, columns, np.where(rows == columns, 1.0, math.sqrt(2))


def pack(matrix: jax.Array) -> jax.Array:
    """A symmetric matrix's lower triangle, scaled so that pack(A) · pack(B) = tr AB."""
    rows, columns, weights = _triangle(matrix.shape[-1])
    entries = jnp.asarray(matrix, jnp.result_type(matrix, float))[..., rows, columns]
    return entries * weights.astype(entries.dtype)


def unpack(vector: jax.Array) -> jax.Array:
    """The inverse of `pack`."""
    size = math.isqrt(2 * vector.shape[-1])
    rows, columns, weights = _triangle(size)
    index = np.empty((size, size), np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return (vector / weights.astype(vector.dtype))[..., index]


def packed_identity(size: int) -> np.ndarray:
    return np.eye(size)[np.tril_indices(size)]


def outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return a[..., :, None] * b[..., None, :]


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.einsum("...ij,...j->...i", matrix, vector)


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor of a symmetric matrix; NaN unless it is positive definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def log_determinant(tril: jax.Array) -> jax.Array:
    """log det LLᵀ."""
    return 2 * jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1)).sum(-1)


def invert_triangle(tril: jax.Array) -> jax.Array:
    """L⁻¹."""
    identity = jnp.broadcast_to(jnp.eye(tril.shape[-1], dtype=tril.dtype), tril.shape)
    return jax.lax.linalg.triangular_solve(tril, identity, left_side=True, lower=True)


def inverse(tril: jax.Array) -> jax.Array:
    """(LLᵀ)⁻¹."""
    root = invert_triangle(tril)
    return root.mT @ root
