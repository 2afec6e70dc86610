"""The coefficients of an array that is linear in the latents, in padded sparse form.

Whatever is known while tracing stays in NumPy, and so emits no equation.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]

MAX_COEFFICIENTS = 200_000_000  # In one array: 1.6 GB.
# The most numbers that broadcasting on the host may bake into a program.
_MAX_CONSTANT = 2**16
# More shared parts of one site are joined, lest a Python loop emit a square number.
_MAX_SHARED = 4


class TooLarge(Exception):
    """The coefficients of an affine function would not fit in memory."""


class LinearPart(NamedTuple):
    """The array Σⱼ value[..., j] · x[index[..., j]], for one site's range of x.

    The last axis is the width. Any other has length 1 where `index`, or `value`, does
    not vary along it. Padding has index -1 and value 0.
    """

    site: range
    index: Any
    value: Any

    @property
    def width(self) -> int:
        return self.index.shape[-1]

    @property
    def shared(self) -> bool:
        """Whether all elements read the same, known columns."""
        return is_static(self.index) and self.index.size == self.width

    def map(self, move: Callable[[Any], Any]) -> "LinearPart":
        return LinearPart(self.site, move(self.index), move(self.value))


def is_static(*arrays: Any) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays)


def library(*arrays: Any) -> Any:
    return np if is_static(*arrays) else jnp


def reserve(shape: Shape, *sources: Any) -> None:
    """Refuse a huge array, unless the data or the model's own arrays are as large."""
    allowed = max(MAX_COEFFICIENTS, math.prod(shape[:-1]), sum(a.size for a in sources))
    if math.prod(shape) > allowed:
        raise TooLarge(f"An array of coefficients would have shape {shape}.")


def broadcast_to(array: Any, shape: Sequence[int]) -> Any:
    """Broadcast to a shape."""
    shape = tuple(shape)
    if array.shape == shape:
        return array
    reserve(shape)
    on_host = is_static(array) and math.prod(shape) <= _MAX_CONSTANT
    return (np if on_host else jnp).broadcast_to(array, shape)


def zeros(shape: Shape, dtype: Any) -> Any:
    return (np if math.prod(shape) <= _MAX_CONSTANT else jnp).zeros(shape, dtype)


def broadcast_rows(array: Any, shape: Sequence[int]) -> Any:
    """Broadcast all axes but the width."""
    return broadcast_to(array, (*shape, array.shape[-1]))


def broadcast_axes(array: Any, shape: Shape, axes: Iterable[int]) -> Any:
    """Broadcast some axes to their length in `shape`."""
    lengths = list(array.shape)
    for axis in axes:
        lengths[axis] = shape[axis]
    return broadcast_to(array, lengths)


def permute(array: Any, order: Sequence[int]) -> Any:
    """Transpose, unless that would only move axes of length 1."""
    long = [axis for axis in order if array.shape[axis] != 1]
    if long == sorted(long):
        return array.reshape([array.shape[axis] for axis in order])
    return array.transpose(order)


def abut(arrays: Sequence[Any], axis: int = -1) -> Any:
    """Concatenate along one axis and broadcast along the others."""
    if len(arrays) == 1:
        return arrays[0]
    shape = np.max([array.shape for array in arrays], axis=0).tolist()
    others = [a for a in range(len(shape)) if a != axis % len(shape)]
    shape[axis] = sum(array.shape[axis] for array in arrays)
    arrays = [broadcast_axes(array, shape, others) for array in arrays]
    reserve(tuple(shape), *[max(arrays, key=lambda array: array.size)] * 2)
    return library(*arrays).concatenate(arrays, axis)


def combine(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Apply an elementwise operation whose result may outgrow its operands."""
    reserve(np.broadcast_shapes(left.shape, right.shape), left, right)
    with np.errstate(all="ignore"):
        return operation(left, right)


def multiply(value: Any, factor: Any) -> Any:
    """Multiply; unit coefficients return the factor itself."""
    if is_static(value) and np.all(value == 1):
        return broadcast_axes(factor, value.shape, [-1])
    return combine(lambda a, b: a * b, value, factor)


def masked(part: LinearPart, keep: Any) -> LinearPart:
    """Zero the coefficients, finite or not, outside a mask."""
    where = library(keep, part.value).where
    return part._replace(value=combine(lambda a, b: where(a, b, 0), keep, part.value))


def by_site(parts: Iterable[LinearPart]) -> dict[range, list[LinearPart]]:
    """Group parts, with the sites in the order of x."""
    groups: dict[range, list[LinearPart]] = {}
    for part in sorted(parts, key=lambda part: part.site.start):
        groups.setdefault(part.site, []).append(part)
    return groups


def side_by_side(parts: Sequence[LinearPart]) -> LinearPart:
    """The sum of one site's parts, as wide as all of them together."""
    indices, values = [p.index for p in parts], [p.value for p in parts]
    return LinearPart(parts[0].site, abut(indices), abut(values))


def columns_of(parts: Sequence[LinearPart]) -> np.ndarray:
    """The sorted columns that one site's parts may read."""
    if not is_static(*(part.index for part in parts)):
        return np.array(parts[0].site, np.int32)
    columns = np.unique(np.concatenate([part.index.ravel() for part in parts]))
    return columns[columns >= 0]


def densify(parts: Sequence[LinearPart], columns: np.ndarray) -> LinearPart:
    """The sum of one site's parts, with one entry for each of `columns`."""
    if all(part.shared for part in parts):
        parts = sorted(parts, key=lambda part: part.index.flat[0])
    site, index, value = part = side_by_side(parts)
    if not (part.shared and np.array_equal(index.ravel(), columns)):
        if is_static(index):
            position = np.where(index < 0, -1, np.searchsorted(columns, index))
        else:
            position = index - site.start
        value = _accumulate(position.astype(np.int32), value, len(columns))
    return LinearPart(site, columns.reshape(*[1] * (index.ndim - 1), -1), value)


def _accumulate(position: Any, value: Any, size: int) -> Any:
    """Sum values by position along the last axis, dropping negative positions."""
    *rows, width = np.broadcast_shapes(position.shape, value.shape)
    reserve((*rows, size), value)
    value = broadcast_rows(value, rows)
    if is_static(position, value) and math.prod(rows) * size <= _MAX_CONSTANT:
        sums = np.zeros((*rows, size + 1), value.dtype)
        grid = [axis[..., None] for axis in np.indices(rows, sparse=True)]
        np.add.at(sums, (*grid, position), value)
        return sums[..., :-1]
    varying = tuple(a for a in range(len(rows)) if position.shape[a] > 1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(a for a in range(len(rows)) if a not in varying),
        inserted_window_dims=(len(rows),),
        scatter_dims_to_operand_dims=(len(rows),),
        operand_batching_dims=varying,
        scatter_indices_batching_dims=tuple(range(len(varying))),
    )
    position = position.reshape(*(rows[a] for a in varying), width, 1)
    sums = jnp.zeros((*rows, size), value.dtype)
    return lax.scatter_add(sums, position, value, numbers, mode="drop")


def is_nearly_dense(width: int, size: int) -> bool:
    """Whether a sparse row of this width is about as wide as a dense one."""
    return 4 * width >= 3 * size


def simplify(parts: Iterable[LinearPart]) -> list[LinearPart]:
    """Rewrite a sum of parts with fewer or narrower ones."""
    result = []
    for site, group in by_site(p for p in map(_trim, parts) if p.width).items():
        group = _merge(group)
        shared = [part for part in group if part.shared]
        sparse = [part for part in group if not part.shared]
        if sparse and is_nearly_dense(sum(part.width for part in sparse), len(site)):
            shared, sparse = [*shared, densify(sparse, columns_of(sparse))], []
        if len(shared) > _MAX_SHARED or any(p.width > len(site) for p in shared):
            shared = [densify(shared, columns_of(shared))]
        result += shared + sparse
    return result


def _trim(part: LinearPart) -> LinearPart:
    """Drop the repeats of a known index along an axis, and slots of pure padding."""
    site, index, value = part
    if not is_static(index):
        return part
    axes = tuple(range(index.ndim - 1))
    for axis in axes:
        if index.shape[axis] > 1 and np.all(index == (first := index.take([0], axis))):
            index = first
    used = np.any(index >= 0, axis=axes)
    if not used.all():
        index, value = index[..., used], value[..., used]
    return LinearPart(site, index, value)


def _merge(parts: Sequence[LinearPart]) -> list[LinearPart]:
    """Add the values of parts that have the same index."""
    merged: dict[Any, LinearPart] = {}
    for part in parts:
        index = part.index
        key = (index.shape, index.tobytes()) if is_static(index) else id(index)
        if key in merged:
            total = combine(lambda a, b: a + b, merged[key].value, part.value)
            part = part._replace(value=total)
        merged[key] = part
    return list(merged.values())
