"""A factor's log density in every state of the few labels that each row reads.

A row's labels lie in *slots*. A table has an axis for the states of each slot, and then
the rows' axes, on which it is compact.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.analyse.compact import apply, compactly
from cvi.graph.expression import (
    Equation,
    Known,
    Node,
    NodeValue,
    ancestry_until,
    derive,
    inlined,
)
from cvi.labels.entries import Copy, Entries, Unsummable, distinct, find_copies
from cvi.labels.reach import Reach, reach, squeezed

MAX_SLOTS = 12  # Even of two states each, more make a fit take minutes.
IMPOSSIBLE = -1e30  # In place of −∞, so that sums over states need no guards.
POLES = {"log": 0.0, "log1p": -1.0}


class Scope(NamedTuple):
    """The labels that the rows of a table read."""

    shape: tuple[int, ...]  # Of the rows.
    codes: np.ndarray  # By row and slot, as in `Copy`.
    counts: tuple[int, ...]  # Of each slot's states.


@dataclass(frozen=True, eq=False)
class Slots:
    """How one density reads labels."""

    rows: Node
    scope: Scope
    states: tuple[range, ...]
    places: Mapping[Node, np.ndarray]  # For each copy, the slot of each element.


def find_slots(rows: Node, entries: Entries, known: Known) -> Slots:
    columns, states, colours = [], [], {}
    copies = find_copies(rows, entries, known)
    equations = ancestry_until(
        [rows], lambda x: x in copies or x.unknowns.isdisjoint(entries.names)
    )
    for node, copy in copies.items():
        colour, codes = coloured(
            copy, partial(reach, equations, rows, node, known=known)
        )
        colours[node] = len(columns) + colour
        columns += [np.broadcast_to(x, rows.shape).ravel() for x in codes]
        states += [copy.states] * len(codes)
    marked = [np.r_[x, s.start, s.stop] for x, s in zip(columns, states, strict=True)]
    kept, slots = distinct(marked)
    codes = np.stack([columns[i] for i in kept], axis=1)
    own = tuple(states[i] for i in kept)
    places = {node: squeezed(np.array(slots)[x]) for node, x in colours.items()}
    return Slots(rows, Scope(rows.shape, codes, tuple(map(len, own))), own, places)


def coloured(
    copy: Copy, along: Callable[[int], Reach]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Colour a copy so that no row reads a colour twice; give each colour's codes.

    A row reads a box of elements, and colours repeat with the size of the largest box.
    """
    codes = squeezed(copy.codes)
    boxes = [
        along(axis) if length > 1 else (0, 0) for axis, length in enumerate(codes.shape)
    ]
    spans = [max(int(np.max(last - first)) + 1, 1) for first, last in boxes]
    if math.prod(spans) > MAX_SLOTS:
        raise Unsummable(f"one term reads {math.prod(spans):,} of them at once")

    def read(colour: tuple[int, ...]) -> np.ndarray:
        place, inside = [], True
        for (first, last), own, span in zip(boxes, colour, spans, strict=True):
            position = first + (own - first) % span
            inside = inside & (position <= last)
            place.append(np.where(position <= last, position, 0))
        return np.where(inside, codes[tuple(place)], -1)

    colours = np.arange(math.prod(spans)).reshape(spans)
    place = (x % n for x, n in zip(np.indices(codes.shape), spans, strict=True))
    return colours[tuple(place)], list(map(read, np.ndindex(*spans)))


def table_of(slots: Slots, names: frozenset[str]) -> Node:
    """Extend the graph by a density's table; `names` are those of all labels."""

    def is_given(node: Node) -> bool:
        spread = node.equation and node.equation.name == "broadcast_in_dim"
        return node.unknowns.isdisjoint(names) and not spread

    equations = ancestry_until([slots.rows], lambda x: x in slots.places or is_given(x))
    given = [*{x: None for e in equations for x in e.inputs if is_given(x)}]

    def table(values: list[Array]) -> Array:
        known = dict(zip(given, values, strict=True))
        return tabulated(
            slots, lambda copies: compactly([slots.rows], known | copies, guarded)[0]
        )

    return derive(table, given)


def tabulated(slots: Slots, rows: Callable[[dict[Node, Array]], Array]) -> Array:
    """The table of a function from compact copies of the labels to compact rows."""

    def at(*states: Array) -> Array:
        copies = {}
        for node, place in slots.places.items():
            used, place = np.unique(place, return_inverse=True)
            own = jnp.stack([states[slot] for slot in used]).astype(node.aval.dtype)
            copies[node] = own[place] if len(used) > 1 else own.reshape(place.shape)
        found = jnp.array(rows(copies), ndmin=len(slots.scope.shape))
        return jnp.where(found < IMPOSSIBLE, IMPOSSIBLE, found)

    function, count = at, len(slots.states)
    for slot in reversed(range(count)):
        function = jax.vmap(function, [0 if i == slot else None for i in range(count)])
    return function(*map(np.array, slots.states))


def guarded(equation: Equation, values: list[NodeValue]) -> Sequence[NodeValue]:
    """Apply an equation, so that a state with no probability has no NaN gradient."""
    if is_weighted_log(equation):
        known = dict(zip(equation.inputs, values, strict=True))
        return compactly(inlined(equation), known, guarded)
    if equation.name not in POLES:
        return apply(equation, values)
    pole = values[0] == POLES[equation.name]
    [safe] = apply(equation, [jnp.where(pole, 1.0, values[0])])
    return [jnp.where(pole, -jnp.inf, safe)]


def is_weighted_log(equation: Equation) -> bool:
    """Whether it is `xlogy` or `xlog1py`, whose own rules give 0 / 0 at the pole."""
    if equation.name != "custom_jvp_call":
        return False
    name = equation.params["call_jaxpr"].jaxpr.debug_info.func_name
    return name in ("xlogy", "xlog1py")


def looked_up(scope: Scope, table: Array, states: Array) -> Array:
    """By row, a table's value where each entry has the given state."""
    codes = scope.codes.T
    chosen = jnp.where(codes >= 0, states[codes.clip(0)], -1 - codes)
    flat = table.reshape(*scope.counts, -1)
    return flat[(*chosen, sources(scope, table))].reshape(scope.shape)


def sources(scope: Scope, table: Array) -> np.ndarray:
    """For each row, its place among those of a compact table."""
    compact = table.shape[len(scope.counts) :]
    places = np.arange(math.prod(compact)).reshape(compact)
    return np.broadcast_to(places, scope.shape).ravel()


def possible(total: Array) -> Array:
    return jnp.where(total < IMPOSSIBLE / 2, -jnp.inf, total)
