"""A design matrix as a few dense columns plus a few entries per row."""

import operator
from dataclasses import dataclass, field
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from cvi.devices.arrays import AnyArray
from cvi.devices.evenly import extend, missing_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A matrix A of shape (rows, size), the sum of a dense and a sparse part.

    `dense` holds the distinct `columns`. Row r also has `value[r, j]` in column
    `index[r, j]`; repeated columns add up, and padding has index -1 and value 0.
    Either part may have width 0.
    """

    dense: jax.Array
    columns: tuple[int, ...] = field(metadata={"static": True})
    index: jax.Array
    value: jax.Array
    size: int = field(metadata={"static": True})

    def matvec(self, x: jax.Array) -> jax.Array:
        """A x."""
        parts = []
        if self.columns:
            parts.append(jnp.matmul(self.dense, take(x, self.columns)))
        if self.index.shape[1]:
            parts.append(jnp.sum(self.value * gather(x, self.index), axis=1))
        return sum_of(parts) if parts else jnp.zeros(len(self.index), x.dtype)

    def rmatvec(self, v: jax.Array) -> jax.Array:
        """Aᵀ v."""
        parts = []
        if self.columns:
            parts.append(spread(jnp.matmul(v, self.dense), self.columns, self.size))
        if self.index.shape[1]:
            parts.append(scatter(self.value * v[:, None], self.index, self.size))
        return sum_of(parts) if parts else jnp.zeros(self.size, v.dtype)

    def to_dense(self) -> jax.Array:
        """A itself."""
        matrix = spread(self.dense, self.columns, self.size, axis=1)
        if self.index.shape[1]:
            row = jnp.arange(len(self.index))[:, None]
            matrix = matrix.at[row, self.index].add(self.value)
        return matrix

    def to_sparse(self) -> "Rows":
        """The same matrix with no dense part."""
        columns = jnp.asarray(np.array(self.columns, np.int32))
        index = jnp.hstack([jnp.broadcast_to(columns, self.dense.shape), self.index])
        value = jnp.hstack([self.dense, self.value])
        return Rows(self.dense[:, :0], (), index, value, self.size)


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
