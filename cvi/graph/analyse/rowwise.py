"""Evaluate the factors of a label at one row and one state, without the other rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from cvi.graph.analyse.axes import MIXED, follow
from cvi.graph.analyse.compact import compactly
from cvi.graph.expression import Node, NodeValue, ancestry_until
from cvi.graph.model import Data, Factor, Latent, Model, Values


@dataclass(frozen=True, eq=False)
class Rowwise:
    """Factors in which each row has a label of its own, and reads only its own data."""

    model: Model
    label: Latent
    rows: Mapping[Node, int]  # Each factor's log density, and its axis of rows.
    own: Mapping[Node, int]  # What is computed from data and differs by row, likewise.
    shared: tuple[Node, ...]  # The rest of what is computed from data.

    @classmethod
    def of(cls, model: Model, label: Latent, factors: Sequence[Factor]) -> Self | None:
        long = [axis for axis, length in enumerate(label.shape) if length > 1]
        nodes = [factor.log_prob for factor in factors]
        ends = follow(label.node, long[0], nodes) if len(long) == 1 else [MIXED]
        rows = {x: a for x, a in zip(nodes, ends, strict=False) if a is not None}
        if len(rows) < len(nodes) or MIXED in ends:
            return None
        equations = ancestry_until(nodes, lambda node: not node.unknowns)
        fixed = {x: None for e in equations for x in e.inputs if not x.unknowns}
        shapes = jax.eval_shape(
            lambda data: compactly(list(fixed), model.known(data, {})),
            [node.aval for node in model.data],
        )
        own = {
            node: axis
            for node, x in zip(fixed, shapes, strict=True)
            for axis, length in enumerate(x.shape)
            if length == label.node.size and lines_up(node, axis, rows)
        }
        found = cls(model, label, rows, own, tuple(x for x in fixed if x not in own))
        return found if own and found.is_one_row() else None

    def split(self, data: Data) -> tuple[list[Array], list[NodeValue]]:
        """What each row reads, with the rows first, and what they all read."""
        found = compactly([*self.own, *self.shared], self.model.known(data, {}))
        pairs = zip(found, self.own.values(), strict=False)
        return [jnp.moveaxis(x, axis, 0) for x, axis in pairs], found[len(self.own) :]

    def densities(
        self,
        row: Sequence[Array],
        shared: Sequence[Array],
        values: Values,
        state: Array,
    ) -> list[Array]:
        """Each factor's log density, as a compact array."""
        label, known = self.label.node, dict(zip(self.shared, shared, strict=True))
        for (node, axis), x in zip(self.own.items(), row, strict=True):
            known[node] = jnp.expand_dims(x, axis)
        known[label] = jnp.full((1,) * len(label.shape), state, label.aval.dtype)
        return compactly(list(self.rows), self.model.named(values) | known)

    def logits(
        self, row: Sequence[Array], shared: Sequence[Array], values: Values
    ) -> Array:
        """The log density of one row with each state of its label."""

        def at(state: Array) -> Array:
            found = self.densities(row, shared, values, state)
            pairs = zip(self.rows, found, strict=True)
            count = self.label.node.size
            return jnp.stack([x.mean() * (n.size // count) for n, x in pairs]).sum()

        return jax.vmap(at)(jnp.arange(self.label.num_states or 0))

    def is_one_row(self) -> bool:
        """Whether no latent and no equation brings the other rows back."""

        def first(data: Data, values: Values) -> list[Array]:
            own, shared = self.split(data)
            return self.densities([x[0] for x in own], shared, values, jnp.array(0))

        nodes = list(self.model.data), self.model.unknowns
        shapes = jax.eval_shape(first, *jax.tree.map(lambda x: x.aval, nodes))
        pairs = zip(shapes, self.rows.values(), strict=True)
        return all(x.shape[axis] == 1 for x, axis in pairs)


def lines_up(node: Node, axis: int, rows: Mapping[Node, int]) -> bool:
    ends = zip(follow(node, axis, list(rows)), rows.values(), strict=True)
    return all(end in (None, wanted) for end, wanted in ends)
