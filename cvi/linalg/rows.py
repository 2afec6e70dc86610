"""A design matrix as a few dense columns plus a few entries per row."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cvi.devices.arrays import AnyArray
from cvi.devices.evenly import extend, missing_rows

MAX_UNROLLED = 4  # The longest sum that is written out; the code grows with it.


class Pattern(NamedTuple):
    """Where one term's `Rows` may be nonzero, and whether it is a latent's prior."""

    columns: tuple[int, ...]
    index: np.ndarray
    prior: bool
    bundled: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A matrix A of shape (rows, size), the sum of a dense and a sparse part.

    `dense` holds the distinct `columns`. Row r also has `value[r, j]` in column
    `index[r, j]`; repeated columns add up, and padding has index -1 and value 0.
    Either part may have width 0.

    A row may be a bundle of k predictors that share its indices. Then `dense`, `value`
    and A x have a second axis of length k, and a row's weight is a k × k matrix.
    """

    dense: jax.Array
    columns: tuple[int, ...] = field(metadata={"static": True})
    index: jax.Array
    value: jax.Array
    size: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """Of A x."""
        return self.value.shape[:-1]

    @property
    def bundled(self) -> bool:
        return len(self.shape) > 1

    def matvec(self, x: jax.Array) -> jax.Array:
        """A x."""
        parts = []
        if self.columns:
            parts.append(jnp.matmul(self.dense, take(x, self.columns)))
        if self.index.shape[1]:
            parts.append(contract(self.value, self.align(gather(x, self.index)), -1))
        return sum_of(parts) if parts else jnp.zeros(self.shape, x.dtype)

    def rmatvec(self, v: jax.Array) -> jax.Array:
        """Aᵀ v."""
        parts = []
        if self.columns:
            total = jnp.tensordot(v, self.dense, v.ndim)
            parts.append(spread(total, self.columns, self.size))
        if self.index.shape[1]:
            entries = outer(self.value, v[..., None])[..., 0]
            parts.append(scatter(entries, self.index, self.size))
        return sum_of(parts) if parts else jnp.zeros(self.size, v.dtype)

    def align(self, x: jax.Array) -> jax.Array:
        """Let an array by row broadcast against `value`."""
        return x[:, None] if self.bundled else x

    def pairs(self, weight: jax.Array | None) -> jax.Array:
        """Each row's part of Aᵀ W A between two of its sparse entries."""
        return outer(weigh(weight, self.value), self.value)

    def cross(self, weight: jax.Array | None) -> jax.Array:
        """The same between a sparse entry and a dense column."""
        return outer(weigh(weight, self.value), self.dense)

    def forms(
        self, pairs: jax.Array | None, cross: jax.Array | None, square: jax.Array | None
    ) -> jax.Array:
        """Each row's block of A M Aᵀ, from those entries of a symmetric M.

        `pairs` and `cross` are by row, as above, and `square` is between the dense
        columns. Each is None where a part of the rows has no width.
        """
        dense, value, parts = self.dense, self.value, []
        if pairs is not None:
            parts.append(inner(apply(value, pairs), value))
        if square is not None:
            product = dense @ square
            if cross is not None:
                product += 2 * apply(value, cross)
            parts.append(inner(product, dense))
        total = sum_of(parts) if parts else inner(value, value)
        return (total + total.mT) / 2 if self.bundled else total

    def scaled(self, scale: jax.Array) -> "Rows":
        """A diag(scale)."""
        dense = self.dense * self.align(take(scale, self.columns)[None])
        return replace(
            self, dense=dense, value=self.value * self.align(gather(scale, self.index))
        )

    def squared(self) -> "Rows":
        """With each coefficient squared."""
        return replace(self, dense=jnp.square(self.dense), value=jnp.square(self.value))

    def to_dense(self) -> jax.Array:
        """A itself."""
        matrix = spread(self.dense, self.columns, self.size, axis=len(self.shape))
        if self.index.shape[1]:
            place = [x[..., None] for x in jnp.indices(self.shape, sparse=True)]
            matrix = matrix.at[*place, self.align(self.index)].add(self.value)
        return matrix

    def to_sparse(self) -> "Rows":
        """The same matrix with no dense part."""
        columns = jnp.asarray(np.array(self.columns, np.int32))
        columns = jnp.broadcast_to(columns, (len(self.index), len(columns)))
        index = jnp.hstack([columns, self.index])
        value = jnp.concatenate([self.dense, self.value], -1)
        return Rows(self.dense[..., :0], (), index, value, self.size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SummedRows(Rows):
    """A = S + `loading` `sums`: short rows S, which also read a few long sums.

    The fields of `Rows` describe S alone. See `linalg/summed.py`.
    """

    loading: jax.Array
    sums: jax.Array

    @property
    def short(self) -> Rows:
        return Rows(self.dense, self.columns, self.index, self.value, self.size)

    def matvec(self, x: jax.Array) -> jax.Array:
        return self.short.matvec(x) + self.loading @ (self.sums @ x)

    def rmatvec(self, v: jax.Array) -> jax.Array:
        return (
            self.short.rmatvec(v) + jnp.tensordot(v, self.loading, v.ndim) @ self.sums
        )

    def to_dense(self) -> jax.Array:
        return self.short.to_dense() + self.loading @ self.sums


def bundle(members: Sequence[Rows]) -> Rows:
    """Join the predictors of the same rows. Each keeps its own sparse entries."""
    columns = sorted({column for rows in members for column in rows.columns})
    index = jnp.hstack([rows.index for rows in members])
    dense, value, start = [], [], 0
    for rows in members:
        places = tuple(map(columns.index, rows.columns))
        dense.append(spread(rows.dense, places, len(columns), axis=1))
        own = tuple(range(start, start := start + rows.index.shape[1]))
        value.append(spread(rows.value, own, index.shape[1], axis=1))
    dense, value = jnp.stack(dense, 1), jnp.stack(value, 1)
    short = dense, tuple(columns), index, value, members[0].size
    if not (summed := [rows for rows in members if isinstance(rows, SummedRows)]):
        return Rows(*short)
    none = jnp.zeros_like(summed[0].loading)
    loading = jnp.stack([getattr(rows, "loading", none) for rows in members], 1)
    return SummedRows(*short, loading, summed[0].sums)


# These take arrays of shape (rows, width) or, for bundles, (rows, k, width). They
# multiply and add, since XLA makes a library call of a small product or reduction.


def weigh(weight: jax.Array | None, x: jax.Array) -> jax.Array:
    """W x, by row."""
    if weight is None:
        return x
    if weight.ndim > 1:
        return apply(weight, x)
    return x * jnp.expand_dims(weight, range(1, x.ndim))


def apply(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """x M, with a matrix for each row."""
    return contract(x[..., None], matrix[:, None] if x.ndim > 2 else matrix, -2)


def outer(x: jax.Array, y: jax.Array) -> jax.Array:
    """xᵀ y, by row."""
    x, y = x[..., :, None], y[..., None, :]
    return contract(x, y, 1) if x.ndim > 3 else x * y


def inner(x: jax.Array, y: jax.Array) -> jax.Array:
    """x yᵀ, by row."""
    return contract(x[:, :, None], y[:, None], -1) if x.ndim > 2 else contract(x, y, -1)


def contract(x: AnyArray, y: AnyArray, axis: int) -> jax.Array:
    """Σ x y along an axis that both have in full."""
    if not 0 < x.shape[axis] <= MAX_UNROLLED:
        return jnp.sum(x * y, axis)
    pairs = zip(*(jnp.unstack(z, axis=axis) for z in (x, y)), strict=True)
    return sum_of([a * b for a, b in pairs])


def sum_of(parts: list[jax.Array]) -> jax.Array:
    """The sum of one or more arrays."""
    return reduce(operator.add, parts)


def gather(x: AnyArray, index: AnyArray, fill: int = 0) -> jax.Array:
    """x[index], with `fill` where the index is negative or past the end."""
    if rows := missing_rows(index):
        return gather(x, extend(index, rows), fill)[:-rows]
    return (
        jnp.asarray(x)
        .at[index]
        .get(mode="fill", fill_value=fill, wrap_negative_indices=False)
    )


def scatter(values: AnyArray, index: AnyArray, size: int) -> jax.Array:
    """The transpose of `gather`: sums by index, dropping those out of range."""
    rows = missing_rows(index)
    values, index = extend(values, rows), extend(index, rows)
    zeros = jnp.zeros((size, *values.shape[index.ndim :]), values.dtype)
    return zeros.at[index].add(values, mode="drop", wrap_negative_indices=False)


def take(x: jax.Array, columns: tuple[int, ...], axis: int = 0) -> jax.Array:
    """The given positions along an axis; a slice if they are consecutive."""
    start = _run_start(columns)
    if start is None:
        return jnp.take(x, np.array(columns), axis=axis, mode="clip")
    return jax.lax.slice_in_dim(x, start, start + len(columns), axis=axis)


def spread(
    x: jax.Array, columns: tuple[int, ...], size: int, axis: int = 0
) -> jax.Array:
    """The transpose of `take`: x at the given positions of an axis, else zeros."""
    start = _run_start(columns)
    if start is None:
        source = np.full(size, len(columns))
        source[list(columns)] = range(len(columns))
        return jnp.take(x, source, axis=axis, mode="fill", fill_value=0)
    if len(columns) == size:
        return jnp.asarray(x)
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (start, size - start - len(columns), 0)
    return jax.lax.pad(x, np.zeros((), x.dtype), padding)


def _run_start(columns: tuple[int, ...]) -> int | None:
    start = columns[0] if columns else 0
    return start if columns == tuple(range(start, start + len(columns))) else None
