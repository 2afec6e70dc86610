"""Find, on the host, the positions along an axis that each row of a density reads.

Every array is compact: it has length one where it is constant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvi.graph.analyse.axes import ABSENT, MIXED, land
from cvi.graph.analyse.selection import moved
from cvi.graph.entries import on_host
from cvi.graph.expression import Equation, Known, Node
from cvi.graph.host import compute

NONE = -(2.0**40)  # Below any position, and exact in a float.


class Reach(NamedTuple):
    """By element, the first and last position; it reads none if they are reversed."""

    first: np.ndarray
    last: np.ndarray


def reach(
    equations: Sequence[Equation], rows: Node, source: Node, axis: int, known: Known
) -> Reach:
    """Of rows that some equations compute from `source`, among other nodes."""
    positions = np.indices(source.shape, float, sparse=True)[axis]
    marks = ({source: sign * positions} for sign in (-1, 1))
    first, last = (highest(equations, rows, x, known) for x in marks)
    return Reach(*(x.astype(int) for x in np.broadcast_arrays(-first, last)))


def highest(
    equations: Sequence[Equation],
    rows: Node,
    found: dict[Node, np.ndarray],
    known: Known,
) -> np.ndarray:
    """By row, a bound on the marks of the elements that it reads."""
    for equation in equations:
        for place, node in enumerate(equation.inputs):
            if node in found:
                results = passed(equation, place, found[node], known)
                for output, x in zip(equation.outputs, results, strict=True):
                    found[output] = np.maximum(x, found.get(output, NONE))
    return found.get(rows, np.full((1,) * len(rows.shape), NONE))


def passed(
    equation: Equation, place: int, marks: np.ndarray, known: Known
) -> list[np.ndarray]:
    """The marks that one operand gives to each result."""
    others = range(len(equation.inputs))
    landings = {
        axis: land(equation.source, [axis if i == place else ABSENT for i in others])
        for axis, length in enumerate(marks.shape)
        if length > 1
    }
    places = moved(equation)
    stated = all(i in places or not equation.inputs[i].unknowns for i in others)
    if place in places and stated and any(MIXED in x for x in landings.values()):
        return exactly(equation, place, marks, known)
    return [
        along(marks, {axis: x[i] for axis, x in landings.items()}, len(output.shape))
        for i, output in enumerate(equation.outputs)
    ]


def along(marks: np.ndarray, axes: dict[int, int | None], rank: int) -> np.ndarray:
    """Move some axes to their new places, and take the highest along the rest."""
    kept = {a: b for a, b in axes.items() if b not in (ABSENT, MIXED)}
    if len(set(kept.values())) < len(kept):
        kept = {}
    marks = marks.max(tuple(a for a in range(marks.ndim) if a not in kept))
    marks = marks.reshape(marks.shape + (1,) * (rank - marks.ndim))
    return np.moveaxis(marks, range(len(kept)), np.array([*kept.values()], int))


def exactly(
    equation: Equation, place: int, marks: np.ndarray, known: Known
) -> list[np.ndarray]:
    """Move the marks as the equation moves its operand."""

    def operand(index: int, node: Node) -> np.ndarray:
        if index not in moved(equation):
            return compute([node], known)[0]
        return np.broadcast_to(marks if index == place else NONE, node.shape)

    results = on_host(equation, [operand(*x) for x in enumerate(equation.inputs)])
    return [squeezed(np.fmax(x, NONE)) for x in results]


def squeezed(x: np.ndarray) -> np.ndarray:
    """The compact form of an array."""
    for axis in range(x.ndim):
        first = x[(slice(None),) * axis + (slice(1),)]
        x = first if np.all(x == first) else x
    return x
