"""Prove that each row of a factor reads one element of a latent, and find which."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.lax import GatherScatterMode

from cvi.graph.analyse.axes import ABSENT, MIXED, follow
from cvi.graph.analyse.lookups import is_deliberate
from cvi.graph.expression import Equation, Node, ancestry
from cvi.graph.model import Latent
from cvi.graph.primitives import INDEXED_MOVEMENT, MOVEMENT


def fills(equation: Equation) -> bool:
    """Whether an equation puts a constant where an index is out of range."""
    return equation.params.get("mode") == GatherScatterMode.FILL_OR_DROP


def moved(equation: Equation) -> list[int]:
    """The operands whose elements an equation only copies; none if it computes."""
    if equation.name not in MOVEMENT and equation.name not in INDEXED_MOVEMENT:
        return []
    operands = range(len(equation.inputs))
    indices = operands[INDEXED_MOVEMENT.get(equation.name, slice(0))]
    invents = (
        equation.name == "gather" and fills(equation) and is_deliberate(equation.params)
    )
    return [] if invents else [i for i in operands if i not in indices]


@dataclass(frozen=True, eq=False)
class Selection:
    """A rearrangement of a latent, such as `z` or `z[group]`, that lines up with rows.

    The factor depends on the latent through `node` alone.
    """

    name: str
    node: Node
    axes: Mapping[int, int]  # From the node's axes to the rows', counted from the end.

    def by_row(self, x: Array) -> Array:
        """Make an array that is shaped like the node broadcast against the rows."""
        rank = -min(self.axes.values(), default=0)
        x = x.reshape([x.shape[a] for a in self.axes] + [1] * (rank - len(self.axes)))
        return jnp.moveaxis(x, list(range(len(self.axes))), list(self.axes.values()))


def find_selection(latent: Latent, terms: Mapping[Node, int]) -> Selection | None:
    """`terms` are the nodes that make up the rows, with their event ranks."""
    equations, node = ancestry(terms), latent.node
    while (axes := row_axes(node, terms)) is None:
        readers = [equation for equation in equations if node in equation.inputs]
        if node in terms or len(readers) != 1:
            return None
        inputs, outputs = readers[0].inputs, readers[0].outputs
        if moved(readers[0]) != [0] or node in inputs[1:] or len(outputs) > 1:
            return None
        node = outputs[0]
    return Selection(latent.name, node, axes)


def row_axes(node: Node, terms: Mapping[Node, int]) -> dict[int, int] | None:
    axes = {}
    for axis in (a for a, length in enumerate(node.shape) if length > 1):
        found = {
            0 if end == MIXED else end - (len(term.shape) - terms[term])
            for term, end in zip(terms, follow(node, axis, list(terms)), strict=True)
            if end is not ABSENT
        }
        if len(found) != 1 or max(found) >= 0:
            return None
        axes[axis] = found.pop()
    return axes if len(set(axes.values())) == len(axes) else None
