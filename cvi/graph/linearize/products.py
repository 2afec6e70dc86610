"""Products with sparse matrices and sums by segment, restated by indexing.

How many entries a row has depends on the data, so it is measured before a plan is
made. On data with longer rows than were measured, the results are NaN.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.graph.expression import Equation, Known, Node, ancestry, derive
from cvi.graph.host import HOST_RULES, compute
from cvi.graph.primitives import MOVEMENT

Widths = Mapping[Hashable, int]  # The most entries in a row, by `signature`.
FEWEST = 48  # Rows that could be no longer than this may as well be dense.
# The share of a row that may be filled. Finding the entries of a dense matrix at each
# call costs about what this share of them saves.
FILLED = {"bcoo_dot_general": 1 / 2, "scatter-add": 1 / 2, "dot_general": 1 / 16}
# A dense matrix is looked at only if it is the data, or their indicators.
VIEWS = MOVEMENT.intersection(HOST_RULES) | {"convert_element_type", "eq", "iota"}


def signature(equation: Equation, moving: Sequence[bool]) -> Hashable | None:
    """What names a product in any trace of a model; None if it has no rule here."""
    name, shapes = equation.name, tuple(node.shape for node in equation.inputs)
    numbers: Any = equation.params.get("dimension_numbers")
    if name == "scatter-add":
        by_row = numbers.inserted_window_dims == numbers.scatter_dims_to_operand_dims
        rank, windows = len(shapes[2]), tuple(numbers.update_window_dims)
        whole = windows == tuple(range(rank - len(windows), rank))
        whole &= shapes[2][rank - len(windows) :] == shapes[0][1:]
        plain = by_row and whole and numbers.inserted_window_dims == (0,)
        return (name, shapes) if plain and moving[2] else None
    if name not in FILLED or sum(moving) != 1:
        return None
    (summed, other), (batch, _) = numbers
    if batch or len(summed) != 1:
        return None
    if name == "dot_general":
        plain = len(shapes[1 - moving.index(True)]) == 2
    else:
        plain = moving[2] and len(shapes[0]) == 1 and shapes[1][1:] == (2,)
    return (name, shapes, *summed, *other, moving.index(True)) if plain else None


def measure(nodes: Iterable[Node], names: Iterable[str], data: Known) -> Widths:
    """Of the products behind some nodes, where the data make them sparse."""
    found, names = {}, frozenset(names)
    for equation in ancestry(nodes):
        moving = [bool(node.unknowns & names) for node in equation.inputs]
        if any(moving) and (key := signature(equation, moving)):
            found[key] = max(found.get(key, 0), _width(equation, moving, data))
    return {key: int(width) for key, width in found.items() if width < np.inf}


def _width(equation: Equation, moving: Sequence[bool], data: Known) -> float:
    name, inputs = equation.name, equation.inputs
    side = 1 - moving.index(True) if name == "dot_general" else 1
    if name == "scatter-add":
        length = inputs[1].size
    else:
        summed = equation.params["dimension_numbers"][0]
        place = moving.index(True)
        length = inputs[place].shape[summed[min(place, 1)][0]]
    if inputs[side].unknowns or length <= FEWEST or not inputs[side].size:
        return np.inf
    if name == "dot_general":
        if any(e.name not in VIEWS for e in ancestry([inputs[side]])):
            return np.inf
        [matrix] = compute([inputs[side]], data)
        matrix = matrix if summed[side][0] else matrix.T
        counts = np.count_nonzero(matrix[:FEWEST], axis=1)
        if counts.max() <= FILLED[name] * length:  # Most matrices fail at a glance.
            counts = np.count_nonzero(matrix, axis=1)
    else:
        rows, count = _rows_of(equation, compute([inputs[1]], data)[0])
        counts = np.bincount(rows[(rows >= 0) & (rows < count)], minlength=1)
    return max(counts.max(), 1) if counts.max() <= FILLED[name] * length else np.inf


def _rows_of(equation: Equation, indices: Any) -> tuple[Any, int]:
    """The row to which each entry adds, and the number of rows."""
    count, params = equation.outputs[0].shape[0], equation.params
    if equation.name == "bcoo_dot_general":
        return indices[:, 1 - params["dimension_numbers"][0][0][0]], count
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    return (indices.clip(0, count - 1) if clips else indices).ravel(), count


def by_entries(
    equation: Equation, moving: Sequence[bool], widths: Widths
) -> list[Node] | None:
    """The result of a measured product, or of adding constants to some rows."""
    if equation.name == "scatter-add" and moving[0] and not any(moving[1:]):
        return [derive(partial(_add_fixed, equation), *equation.inputs)]
    if not widths or not (width := widths.get(signature(equation, moving))):
        return None
    if equation.name == "dot_general":
        rule = partial(_dense_product, equation, width, moving[0])
    else:
        rule = _segments if equation.name == "scatter-add" else _sparse_product
        rule = partial(rule, equation, width)
    return [derive(rule, *equation.inputs)]


def _add_fixed(equation: Equation, x: Array, *others: Array) -> Array:
    return x + equation(jnp.zeros_like(x), *others)[0]


def _table(rows: Array, count: int, width: int) -> tuple[Array, Array]:
    """The entries of each row, padded by one past the last; and whether all fit."""
    none, entries = len(rows), jnp.arange(len(rows))
    rows = jnp.where((rows >= 0) & (rows < count), rows, count)

    def take_first(rows: Array, _: None) -> tuple[Array, Array]:
        first = jnp.full(count + 1, none).at[rows].min(entries)
        return jnp.where(first[rows] == entries, count, rows), first[:-1]

    left, table = lax.scan(take_first, rows, length=width)
    return table.T, jnp.all(left == count)


def _at(x: Array, index: Array, fill: int = 0) -> Array:
    return jnp.take(x, index, axis=0, mode="fill", fill_value=fill)


def _combine(x: Array, index: Array, weights: Array, fits: Array) -> Array:
    """Σⱼ weights[i, j] x[index[i, j]], where an index past the end is padding."""
    weights = jnp.where(fits, weights, jnp.nan).astype(x.dtype)
    return jnp.sum(lax.expand_dims(weights, range(2, x.ndim + 1)) * _at(x, index), 1)


def _segments(
    equation: Equation, width: int, x: Array, indices: Array, updates: Array
) -> Array:
    table, fits = _table(*_rows_of(equation, indices), width)
    updates = updates.reshape(-1, *x.shape[1:])
    return x + _combine(updates, table, table < len(updates), fits)


def _sparse_product(
    equation: Equation, width: int, values: Array, indices: Array, x: Array
) -> Array:
    [summed], [axis] = equation.params["dimension_numbers"][0]
    table, fits = _table(*_rows_of(equation, indices), width)
    index = _at(indices[:, summed], table, x.shape[axis])
    weights = jnp.where(index < x.shape[axis], _at(values, table), 0)
    return _combine(jnp.moveaxis(x, axis, 0), index, weights, fits)


def _dense_product(
    equation: Equation, width: int, leading: bool, *operands: Array
) -> Array:
    order = slice(None, None, 1 if leading else -1)
    [axis], [summed] = equation.params["dimension_numbers"][0][order]
    x, matrix = operands[order]
    matrix = matrix if summed else matrix.T
    filled, index = lax.top_k((matrix != 0).astype(np.float32), width)
    weights = jnp.take_along_axis(matrix, index, axis=1)
    fits = jnp.count_nonzero(matrix) == jnp.count_nonzero(filled)
    index = jnp.where(filled > 0, index, x.shape[axis])
    product = _combine(jnp.moveaxis(x, axis, 0), index, weights, fits)
    return jnp.moveaxis(product, 0, -1) if leading else product
