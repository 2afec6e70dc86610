"""Follow single entries through the equations that only move them, on the host."""

import itertools
from collections.abc import Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.expression import Equation, Node, ancestry, ancestry_until
from cvi.graph.host import HOST_RULES
from cvi.graph.primitives import INDEXED_MOVEMENT, MOVEMENT

# In place of an entry's number: an element reads none, or is computed from some.
FRESH, MIXED = -1, -2


def numbered(nodes: Sequence[Node]) -> dict[Node, np.ndarray]:
    """Number the entries of some nodes, one node after another."""
    starts = itertools.accumulate((node.size for node in nodes), initial=0)
    pairs = zip(nodes, starts, strict=False)
    return {x: start + np.arange(x.size).reshape(x.shape) for x, start in pairs}


def moved_operands(equation: Equation) -> Sequence[int]:
    """The operands whose elements an equation copies to places that the code states."""
    name, places = equation.name, range(len(equation.inputs))
    if name == "convert_element_type":
        same = equation.inputs[0].aval.dtype == equation.outputs[0].aval.dtype
        return places if same else ()
    if name not in INDEXED_MOVEMENT or equation.params.get("update_jaxpr"):
        return places if name in MOVEMENT else ()
    indices = places[INDEXED_MOVEMENT[name]]
    stated = all(is_stated(equation.inputs[place]) for place in indices)
    return [place for place in places if place not in indices] if stated else ()


def is_stated(node: Node) -> bool:
    """Whether a node is computed from the model's code alone."""
    nodes = [node, *(x for equation in ancestry([node]) for x in equation.inputs)]
    return all(x.equation or x.constant is not None for x in nodes)


def on_host(equation: Equation, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    if equation.name in HOST_RULES:
        return [HOST_RULES[equation.name](equation, *values)]
    with jax.core.eval_context(), jax.enable_x64(True):
        return list(map(np.asarray, equation(*values)))


def stated_value(node: Node) -> np.ndarray:
    if not node.equation:
        return np.asarray(node.constant, node.aval.dtype)
    results = on_host(node.equation, list(map(stated_value, node.equation.inputs)))
    result = np.asarray(results[node.equation.outputs.index(node)], node.aval.dtype)
    return np.broadcast_to(result, node.shape)


def move(equation: Equation, numbers: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Move the numbers of some operands' entries; those of the others are fresh."""
    moved, values = moved_operands(equation), []
    for place, node in enumerate(equation.inputs):
        own = np.broadcast_to(numbers.get(place, FRESH), node.shape).astype(float)
        values.append(own if place in moved else stated_value(node))
    if equation.name == "gather":  # It fills in what lies out of bounds.
        blank = on_host(equation, [np.full_like(values[0], np.inf), values[1]])[0]
        return [
            np.where(blank == np.inf, on_host(equation, values)[0], FRESH).astype(int)
        ]
    return [x.astype(int) for x in on_host(equation, values)]


def is_computed(node: Node) -> bool:
    return bool(node.equation and not moved_operands(node.equation))


def copied(wanted: Sequence[Node], leaves: Sequence[Node]) -> np.ndarray:
    """For each element of some nodes, the entry of `leaves` of which it is a copy."""
    found = numbered(leaves)
    labels = frozenset().union(*(leaf.unknowns for leaf in leaves))

    def numbers(node: Node) -> np.ndarray:
        rest = FRESH if node.unknowns.isdisjoint(labels) else MIXED
        return found.get(node, np.full(node.shape, rest))

    for equation in ancestry_until(
        wanted, lambda x: x.unknowns.isdisjoint(labels) or is_computed(x)
    ):
        given = {i: numbers(equation.inputs[i]) for i in moved_operands(equation)}
        found.update(zip(equation.outputs, move(equation, given), strict=True))
    return np.concatenate([numbers(node).ravel() for node in wanted])


def delayed(sources: np.ndarray, initial: Sequence[Array], new: Array) -> list[Array]:
    """A loop's carries after each step, from those entries that are no copies.

    `sources` tells which entry each one copies, and `new` has a row for each step.
    """
    (steps, width), is_new = new.shape, sources < 0
    if not is_new.all():
        last, places = np.arange(len(sources)), []
        for step in range(steps):
            last = last[np.maximum(sources, 0)]
            last[is_new] = len(sources) + step * width + np.arange(width)
            places.append(last)
        pool = jnp.concatenate([x.ravel() for x in (*initial, new)])
        new = pick(pool, np.concatenate(places)).reshape(steps, -1)
    parts = jnp.split(new, np.cumsum([x.size for x in initial])[:-1].tolist(), axis=1)
    return [a.reshape(steps, *x.shape) for a, x in zip(parts, initial, strict=True)]


def new_entries(sources: np.ndarray, carries: Sequence[Array]) -> Array:
    """The inverse of `delayed`."""
    return by_step(np.flatnonzero(sources < 0), carries)


def by_step(entries: np.ndarray, carries: Sequence[Array]) -> Array:
    """Some entries of a loop's carries, with a row for each step."""
    flat = jnp.concatenate([x.reshape(len(x), -1) for x in carries], axis=1)
    return pick(flat, entries, axis=1)


def pick(x: Array, places: np.ndarray, axis: int = 0) -> Array:
    """Take some positions of an axis, by a slice if they are evenly spaced."""
    steps = np.unique(np.diff(places)) if len(places) > 1 else [1]
    if len(places) and len(steps) == 1 and steps[0] > 0:
        start, stop, step = int(places[0]), int(places[-1]) + 1, int(steps[0])
        return jax.lax.slice_in_dim(x, start, stop, step, axis)
    # Not `jnp.take`, which would hide from `linearize` that the places are known.
    others = tuple(a for a in range(x.ndim) if a != axis)
    numbers = jax.lax.GatherDimensionNumbers(others, (axis,), (axis,))
    sizes = [1 if a == axis else n for a, n in enumerate(x.shape)]
    starts = places.astype(np.int32)[:, None]
    return jax.lax.gather(x, starts, numbers, sizes, mode="clip")
