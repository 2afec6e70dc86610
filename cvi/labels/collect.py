"""Add up the rows of tables by the step and the unit that they belong to."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.entries import pick
from cvi.labels.order import GIVEN, Piece
from cvi.labels.reach import squeezed
from cvi.labels.tables import Scope, sources


def collect(
    piece: Piece, scope: Scope, table: Array, rank: int, cells: tuple[int, int]
) -> Array:
    """Give `rank` axes of states, then steps and units; compact on all of them."""
    scope, table, piece = folded(scope, table, piece)
    flat = table.reshape(*scope.counts, -1)
    places, axes = sources(scope, table)[piece.rows], piece.axes
    for slot in (i for i in reversed(range(len(axes))) if axes[i] == GIVEN):
        states = -1 - scope.codes[piece.rows, slot]
        flat, places = at_states(flat, slot, places, states)
    flat = on_axes(flat, [axis for axis in axes if axis != GIVEN], rank)
    return by_cell(flat, places, piece.cells, cells)


def folded(scope: Scope, table: Array, piece: Piece) -> tuple[Scope, Array, Piece]:
    """Sum along the axes of the rows on which nothing else changes."""
    marks = np.full((math.prod(scope.shape), 1 + len(scope.counts)), -1)
    marks[piece.rows] = np.column_stack(
        [piece.cells, scope.codes[piece.rows].clip(None, 0)]
    )
    marks = marks.reshape(*scope.shape, -1)
    shape = np.broadcast_shapes(*(squeezed(x).shape for x in np.moveaxis(marks, -1, 0)))
    if shape == scope.shape:
        return scope, table, piece
    axes = [a - len(shape) for a, n in enumerate(shape) if n < scope.shape[a]]
    repeats = math.prod(scope.shape[a] // table.shape[a] for a in axes)
    table = repeats * table.sum(axes, keepdims=True)
    marks = marks[tuple(map(slice, shape))].reshape(math.prod(shape), -1)
    rows = np.flatnonzero(marks[:, 0] >= 0)
    scope = Scope(shape, marks[:, 1:], scope.counts)
    return scope, table, piece._replace(rows=rows, cells=marks[rows, 0])


def at_states(
    flat: Array, slot: int, places: np.ndarray, states: np.ndarray
) -> tuple[Array, np.ndarray]:
    """Remove a slot's axis, and say where each row now lies."""
    if np.all(states == states[0]):
        return flat[(slice(None),) * slot + (int(states[0]),)], places
    moved = jnp.moveaxis(flat, slot, -2)
    return moved.reshape(*moved.shape[:-2], -1), states * flat.shape[-1] + places


def on_axes(flat: Array, axes: Sequence[int], rank: int) -> Array:
    """Put each slot on its axis; two that hold the same label give their diagonal."""
    used = sorted(set(axes))
    flat = jnp.einsum(flat, [*axes, rank], [*used, rank])
    return jnp.expand_dims(flat, [axis for axis in range(rank) if axis not in used])


def by_cell(
    flat: Array, places: np.ndarray, cells: np.ndarray, shape: tuple[int, int]
) -> Array:
    """Add each place of the last axis to its cell."""
    size, states = math.prod(shape), flat.shape[:-1]
    if np.all(np.bincount(cells, minlength=size) == 1):
        places = squeezed(places[np.argsort(cells)].reshape(shape))
        return taken(flat, places.ravel()).reshape(*states, *places.shape)
    total = jnp.zeros((*states, size)).at[..., cells].add(taken(flat, places))
    return total.reshape(*states, *shape)


def taken(flat: Array, places: np.ndarray) -> Array:
    whole = np.array_equal(places, np.arange(flat.shape[-1]))
    return flat if whole else pick(flat, places, flat.ndim - 1)
