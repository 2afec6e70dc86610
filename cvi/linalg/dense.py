"""A precision without structure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from cvi.devices.arrays import Tree
from cvi.devices.evenly import device_count
from cvi.linalg.interface import PrecisionFactor, ScaledTerm, Structure, Term
from cvi.linalg.rows import Rows, gather, inner, scatter, spread, sum_of, take, weigh

# A matrix with more than _LARGE entries is weighted _CHUNK rows at a time, so that
# no weighted copy of 16 MB or more has to leave the processor's cache.
_LARGE, _CHUNK = 2**21, 2048


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseFactor(PrecisionFactor):
    """P = L Lᵀ."""

    cholesky: jax.Array

    @property
    def noise_size(self) -> int:
        return self.cholesky.shape[-1]

    def solve(self, b: jax.Array) -> jax.Array:
        return self.correlate(solve_lower(self.cholesky, b))

    def log_det(self) -> jax.Array:
        return 2 * jnp.sum(jnp.log(diagonal_of(self.cholesky)))

    def variances(self, rows: Rows) -> jax.Array:
        rows = _compact(rows)
        if len(rows.columns) < rows.size or rows.index.shape[1]:
            return quadratic_forms(rows, self.inverse())
        whitened = rows.dense @ take(self._root(), rows.columns)
        return inner(whitened, whitened)

    def correlate(self, noise: jax.Array) -> jax.Array:
        return solve_lower(self.cholesky, noise, transpose=True)

    def inverse(self) -> jax.Array:
        """P⁻¹."""
        root = self._root()
        return root @ root.T

    def _root(self) -> jax.Array:
        return self.correlate(jnp.eye(self.noise_size, dtype=self.cholesky.dtype))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Structure):
    """Every latent may be coupled to every other."""

    size: int = field(metadata={"static": True})

    @property
    def description(self) -> str:
        return f"dense {self.size} × {self.size}"

    @property
    def cost(self) -> float:
        return float(self.size) ** 3

    def factor(self, terms: Sequence[Term]) -> DenseFactor:
        return self.factor_scaled([(*term, None) for term in terms])

    def factor_scaled(self, terms: Sequence[ScaledTerm]) -> DenseFactor:
        grams = [(gram(_compact(rows), weight), s) for rows, weight, s in terms]
        precision = sum_of([x if s is None else x * jnp.outer(s, s) for x, s in grams])
        return DenseFactor(checked_cholesky(precision, diagonal_of(precision)))


def gram(rows: Rows, weight: jax.Array) -> jax.Array:
    """Aᵀ diag(w) A. A scalar w multiplies last, so vmap over it batches little."""
    dense, columns, size = rows.dense, rows.columns, rows.size
    per_row = jnp.ndim(weight) > 0
    each, parts = weight if per_row else None, []
    if columns:
        block = dense_gram(dense, each)
        parts.append(spread(spread(block, columns, size), columns, size, axis=1))
    if rows.index.shape[1]:
        flat = scatter(rows.pairs(each), _pairs(rows), size**2)
        parts.append(flat.reshape(size, size))
        if columns:
            cross = scatter(rows.cross(each), rows.index, size)
            cross = spread(cross, columns, size, axis=1)
            parts += [cross, cross.T]
    matrix = sum_of(parts) if parts else jnp.zeros((size, size), dense.dtype)
    return matrix if per_row else weight * matrix


def dense_gram(dense: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Dᵀ diag(w) D, or Dᵀ D."""
    if weight is None or dense.ndim > 2:
        rows = list(range(dense.ndim - 1))
        return jnp.tensordot(weigh(weight, dense), dense, (rows, rows))
    if is_long(dense):
        return _chunked_gram(dense, weight)
    return _weighted_product(dense, weight, dense)


def is_long(dense: jax.Array) -> bool:
    """Whether to read it by chunks, which would bring sharded rows to every device."""
    return len(dense) > _CHUNK and dense.size > _LARGE and device_count(dense) == 1


def summed_gram(
    design: Callable[[Tree], jax.Array], rows: Tree, weight: jax.Array
) -> jax.Array:
    """Dᵀ diag(w) D for D = design(rows), of which only a chunk is ever in memory."""

    def part(i: jax.Array | int) -> jax.Array:
        start = jnp.minimum(i * _CHUNK, len(weight) - _CHUNK)  # the last one overlaps
        cut = partial(
            jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=_CHUNK
        )
        d = design(jax.tree.map(cut, rows))
        fresh = start + jnp.arange(_CHUNK) >= i * _CHUNK
        return _weighted_product(d, jnp.where(fresh, cut(weight), 0), d)

    zeros = jnp.zeros_like(jax.eval_shape(part, 0))
    count = -(-len(weight) // _CHUNK)
    return jax.lax.fori_loop(0, count, lambda i, gram: gram + part(i), zeros)


@jax.custom_jvp
def _chunked_gram(dense: jax.Array, weight: jax.Array) -> jax.Array:
    return summed_gram(lambda d: d, dense, weight)


@partial(_chunked_gram.defjvp, symbolic_zeros=True)
def _chunked_gram_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (dense, weight), (dense_tangent, weight_tangent), parts = primals, tangents, []
    if not isinstance(dense_tangent, SymbolicZero):
        half = _weighted_product(dense, weight, dense_tangent)
        parts += [half, half.T]
    if not isinstance(weight_tangent, SymbolicZero):
        parts.append(_weighted_product(dense, weight_tangent, dense))
    return _chunked_gram(dense, weight), sum_of(parts)


def _weighted_product(a: jax.Array, weight: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.tensordot(a * weight[:, None], b, (0, 0))


def quadratic_forms(rows: Rows, matrix: jax.Array) -> jax.Array:
    """diag(A M Aᵀ) for a symmetric M."""
    pairs = gather(matrix.ravel(), _pairs(rows)) if rows.index.shape[1] else None
    return rows.forms(pairs, *dense_entries(rows, matrix))


def dense_entries(
    rows: Rows, tall: jax.Array, first: int = 0
) -> tuple[jax.Array | None, jax.Array | None]:
    """The entries of M that `Rows.forms` needs for A's dense columns.

    `tall` holds M's columns from `first` on, and `rows.columns` count from there.
    """
    if not rows.columns:
        return None, None
    tall = take(tall, rows.columns, axis=1)
    cross = gather(tall, rows.index) if rows.index.shape[1] else None
    return cross, take(tall[first:], rows.columns)


def checked_cholesky(matrix: jax.Array, scale: jax.Array) -> jax.Array:
    """The lower factor; all NaN if a pivot is lost in the rounding of `scale`."""
    lower = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lower * nan_unless(
        pivots_are_sound(jnp.square(diagonal_of(lower)), scale), lower
    )


def pivots_are_sound(pivots: jax.Array, scale: jax.Array) -> jax.Array:
    """Whether every pivot stands clear of the rounding in its diagonal entry."""
    return jnp.all(pivots > 50 * jnp.finfo(pivots.dtype).eps * jnp.abs(scale))


def nan_unless(condition: jax.Array, like: jax.Array) -> jax.Array:
    """One or NaN: a multiplier that spoils both a value and its gradient."""
    one, nan = np.array([1, np.nan], like.dtype)
    return jax.lax.select(condition, one, nan)


def diagonal_of(matrix: jax.Array) -> jax.Array:
    """The diagonal of a square matrix, as one strided slice."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def solve_lower(lower: jax.Array, b: jax.Array, transpose: bool = False) -> jax.Array:
    """L⁻¹ b, or L⁻ᵀ b."""
    return jax.lax.linalg.triangular_solve(
        lower, b, left_side=True, lower=True, transpose_a=transpose
    )


def _compact(rows: Rows) -> Rows:
    """The rows made dense, if that is smaller than their entries' products."""
    if rows.index.shape[1] ** 2 <= rows.size:
        return rows
    columns = tuple(range(rows.size))
    return Rows(
        rows.to_dense(), columns, rows.index[:, :0], rows.value[..., :0], rows.size
    )


def _pairs(rows: Rows) -> jax.Array:
    """Flat positions of the products of a row's entries.

    Padding lands anywhere, which is harmless because its products are zero.
    """
    return rows.index[:, :, None] * rows.size + rows.index[:, None, :]
