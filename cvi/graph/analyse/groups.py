"""Find the rows of a long table that look up their groups' latents, as `a[group]`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cvi.graph.expression import Equation, Node, ancestry

MAX_PADDING = 8  # Every group is padded to the largest; beyond this that does not pay.


class Grouping(NamedTuple):
    """The rows of one table."""

    labels: tuple[Node, ...]  # Columns that all hold each row's group.
    count: int  # Of groups.
    width: int  # At least the rows of any group.


def looked_up(equation: Equation) -> int | None:
    """The axis from which an equation takes one position for each row of a table."""
    if equation.name != "gather":
        return None
    (operand, labels), numbers = equation.inputs, equation.params["dimension_numbers"]
    plain = numbers.start_index_map == numbers.collapsed_slice_dims
    plain &= labels.shape[1:] == (1,) and not numbers.operand_batching_dims
    moving = operand.unknowns and not labels.unknowns
    return numbers.start_index_map[0] if plain and moving else None


def lookups(nodes: Sequence[Node], count: int) -> Iterator[tuple[Equation, int]]:
    """Those behind some nodes that choose among so many positions, with their axes."""
    for equation in ancestry(nodes):
        axis = looked_up(equation)
        if axis is not None and equation.inputs[0].shape[axis] == count:
            yield equation, axis


def groupings(labels: dict[Node, np.ndarray], count: int) -> tuple[Grouping, ...]:
    """Gather equal columns, but leave out any that cannot be padded."""
    equal: dict[bytes, list[Node]] = {}
    for node, x in labels.items():
        if x.size and x.min() >= 0 and x.max() < count:
            equal.setdefault(x.astype(int).tobytes(), []).append(node)
    found = (
        Grouping(
            tuple(nodes), count, rounded(np.bincount(labels[nodes[0]][:, 0]).max())
        )
        for nodes in equal.values()
    )
    return tuple(x for x in found if count * x.width <= MAX_PADDING * x.labels[0].size)


def rounded(width: int) -> int:
    """Up to three binary digits, so that similar data share their programs."""
    unit = 2 ** max(int(width).bit_length() - 3, 0)
    return int(-(-width // unit) * unit)


def members(grouping: Grouping, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By group, its rows, repeated to fill the width; and which are not repeats."""
    sizes = np.bincount(labels[:, 0], minlength=grouping.count)[:, None]
    places, first = np.arange(grouping.width), np.cumsum(sizes)[:, None] - sizes
    order = np.argsort(labels[:, 0], kind="stable")
    return order.take(first + places % sizes.clip(1), mode="clip"), places < sizes
