"""Arithmetic on stacks of small matrices.

Tiny matrices are unrolled into elementwise operations, which XLA fuses; a library
call for each would cost far more than its arithmetic.
"""

import jax
import jax.numpy as jnp
import numpy as np

from cvi.devices.batching import LAPACK_CAN_DEADLOCK, batched
from cvi.linalg.dense import nan_unless, pivots_are_sound, solve_lower
from cvi.linalg.rows import MAX_UNROLLED, sum_of


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """a @ b."""
    if not 0 < a.shape[-1] <= MAX_UNROLLED:
        return a @ b
    return sum_of([_column(a, j) * _row(b, j) for j in range(a.shape[-1])])


@jax.custom_jvp
def inverse_root(matrix: jax.Array) -> jax.Array:
    """L⁻¹, where L Lᵀ is the symmetric matrix."""
    width = matrix.shape[-1]
    if width == 1:
        return jax.lax.rsqrt(matrix)
    if width > MAX_UNROLLED and matrix.ndim > 2 and LAPACK_CAN_DEADLOCK:
        return batched(inverse_root, matrix, len(matrix))
    root = jnp.broadcast_to(jnp.eye(width, dtype=matrix.dtype), matrix.shape)
    if width > MAX_UNROLLED:
        return solve_lower(jax.lax.linalg.cholesky(matrix), root)
    finished = []
    for j in range(width):  # Gaussian elimination of [matrix | identity]
        scale = jax.lax.rsqrt(_column(_row(matrix, j), j))
        column = _column(matrix, j) * scale
        finished.append(_row(root, j) * scale)
        if j + 1 < width:
            matrix = matrix - column * column.mT
            root = root - column * finished[-1]
    return jnp.concatenate(finished, axis=-2)


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """dR = −Φ(R dM Rᵀ) R, where Φ keeps the lower triangle and half the diagonal."""
    root = inverse_root(*primals)
    width = root.shape[-1]
    minus_phi = (np.eye(width) / 2 - np.tri(width)).astype(root.dtype)
    whitened = product(product(root, *tangents), root.mT)
    return root, product(whitened * jnp.broadcast_to(minus_phi, root.shape), root)


def checked(root: jax.Array, matrix: jax.Array) -> jax.Array:
    """The inverse roots; all NaN if a pivot is lost in the rounding of `matrix`."""
    sound = pivots_are_sound(_diagonals(root) ** -2, _diagonals(matrix))
    return root * nan_unless(sound, root)


def log_det(root: jax.Array) -> jax.Array:
    """The summed log determinants of the matrices with these inverse roots."""
    return -2 * jnp.sum(jnp.log(_diagonals(root)))


def _diagonals(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)[:, :: x.shape[-1] + 1]


def _row(x: jax.Array, j: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, j, j + 1, axis=x.ndim - 2)


def _column(x: jax.Array, j: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, j, j + 1, axis=x.ndim - 1)
