"""Find the single entries that each element of an affine node adds up."""

from typing import NamedTuple

import numpy as np

from cvi.graph.entries import FRESH, move, moved_operands
from cvi.graph.expression import Equation, Node, ancestry, ancestry_until
from cvi.graph.model import Model
from cvi.graph.primitives import MOVEMENT, nested, words
from cvi.graph.supports import bounds_of, literal

MAX_ADDENDS = 32  # In one node: each is an array of its size.
KINKED = words("ceil clamp floor max min round select_n sign")
KEEPS_ZEROS = MOVEMENT | words("abs convert_element_type mul neg square")


class Addend(NamedTuple):
    """In each element, a multiple of one entry or of none."""

    entries: np.ndarray
    multipliers: tuple[
        Node, ...
    ] = ()  # The multiple is zero only where one of them is.


class Reading(NamedTuple):
    addends: list[Addend]
    blurred: np.ndarray  # The entries that are read in any other way.

    def counts(self, size: int) -> np.ndarray:
        """How often each entry is read; a blurred one counts twice."""
        read = [x.entries.ravel() for x in self.addends] + [self.blurred] * 2
        entries = np.concatenate(read)
        return np.bincount(entries[entries >= 0], minlength=size)


def addends_of(node: Node, leaves: dict[Node, np.ndarray], names: frozenset) -> Reading:
    """Read a node that is affine in `names`, whose entries `leaves` numbers."""
    found = {leaf: [Addend(numbers)] for leaf, numbers in leaves.items()}
    blurred = [np.zeros(0, int)]
    for equation in ancestry_until([node], lambda x: x.unknowns.isdisjoint(names)):
        operands = [found.get(x, []) for x in equation.inputs]
        results = passed_on(equation, operands, names)
        if results is None:
            blurred += [x.entries.ravel() for own in operands for x in own]
        else:
            found.update(zip(equation.outputs, results, strict=True))
    return Reading(found.get(node, []), np.concatenate(blurred))


def passed_on(
    equation: Equation, operands: list[list[Addend]], names: frozenset
) -> list[list[Addend]] | None:
    """The addends of each result; None for an equation that is not understood."""
    name, inputs = equation.name, equation.inputs
    placed = [(place, x) for place, own in enumerate(operands) for x in own]
    if len(placed) > MAX_ADDENDS:
        return None
    if moved_operands(equation):
        results: list[list[Addend]] = [[] for _ in equation.outputs]
        for place, x in placed:
            for own, entries in zip(
                results, move(equation, {place: x.entries}), strict=True
            ):
                own += [x._replace(entries=entries)] if (entries != FRESH).any() else []
        return results
    if name not in ("add", "add_any", "div", "mul", "neg", "sub"):
        return None
    fixed = [x for x in inputs if x.unknowns.isdisjoint(names)] if name == "mul" else []
    shape = equation.outputs[0].shape
    return [
        [
            Addend(np.broadcast_to(x.entries, shape), (*x.multipliers, *fixed))
            for _, x in placed
        ]
    ]


def possible_zeros(model: Model, node: Node) -> list[Node] | None:
    """Nodes of the data, without whose zeros a node has none; None if it may anyway."""
    if not node.unknowns:
        value = literal(node)
        return [node] if value is None else [] if value else None
    if not (equation := node.equation):
        return [] if is_positive(model, node) else None
    name, inputs = equation.name, equation.inputs
    if name in ("exp", "logistic"):
        return []
    if name in ("div", "dynamic_slice", "gather", "integer_pow", "pow", "sqrt"):
        found = possible_zeros(model, inputs[0])
        return [] if found is None and name == "sqrt" and is_smooth(node) else found
    if name not in KEEPS_ZEROS:
        return None
    each = [possible_zeros(model, x) for x in inputs]
    return None if None in each else [x for own in each for x in own or ()]


def is_positive(model: Model, node: Node) -> bool:
    [name] = node.unknowns
    latent = model.latents.get(name)
    support = latent.support if latent else model.params[name].constraint
    low = (bounds_of(support) or (None,))[0]
    stated = None if low is None or support.is_discrete else literal(low)
    return stated is not None and stated >= 0


def is_smooth(node: Node) -> bool:
    """Whether it reads no data and has no kink, so that no region is all zeros."""
    equations = ancestry([node])
    leaves = [x for e in equations for x in e.inputs if not x.equation]
    real = (
        x.unknowns and x.aval.dtype.kind == "f" for x in leaves if x.constant is None
    )
    names = {eqn.primitive.name for eqn in nested(e.source for e in equations)}
    return all(real) and names.isdisjoint(KINKED)
