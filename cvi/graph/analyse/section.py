"""Copy a graph at the place of one part. What no latent touches becomes an input."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.analyse.axes import ABSENT, carried
from cvi.graph.analyse.groups import Grouping, looked_up
from cvi.graph.analyse.narrow import Mixed, Narrow, Piece, along, resized
from cvi.graph.expression import Equation, Node, derive
from cvi.graph.model import Factor, Latent, Model
from cvi.graph.supports import bounds_of

# The parameters of a prior that place the starts and standardise a hierarchy, each
# with the axes that it has beyond the latent's.
GUIDES = {"loc": 0, "scale": 0, "rate": 0, "peaks": 1}
GUIDES |= {"concentration": 0, "concentration0": 0, "concentration1": 0}


class Level(NamedTuple):
    """An axis of which a part has some positions: that of the parts, or of a table."""

    length: int
    positions: Node
    real: Node  # Which of them are more than padding.

    @classmethod
    def of(cls, length: int, width: int) -> "Level":
        types = map(jax.dtypes.canonicalize_dtype, (int, bool))
        return cls(length, *(Node(jax.core.ShapedArray((width,), x)) for x in types))


class Cut(NamedTuple):
    """A node, and the axis that is narrowed to the positions of a level."""

    node: Node
    axis: int | None = ABSENT
    level: int = 0


@dataclass
class Section:
    levels: Sequence[Level]
    labels: Mapping[Node, int]  # The level of the table that each column labels.
    copies: dict[Node, Cut] = field(default_factory=dict)  # Of what latents touch.
    inputs: dict[Cut, Node] = field(default_factory=dict)

    @classmethod
    def through(
        cls, model: Model, axes: Mapping[str, int], tables: Sequence[Grouping]
    ) -> Self:
        latents = [Cut(x.node, axes[name]) for name, x in model.latents.items()]
        count = next(model.latents[name].shape[axis] for name, axis in axes.items())
        levels = [Level.of(x.labels[0].size, x.width) for x in tables]
        labels = {x: i for i, table in enumerate(tables, 1) for x in table.labels}
        section = cls([Level.of(count, 1), *levels], labels)
        section.copies = {x.node: x._replace(node=section.blank(x)) for x in latents}
        return section

    @property
    def data(self) -> tuple[Node, ...]:
        return *(x for level in self.levels for x in level[1:]), *self.inputs.values()

    def blank(self, cut: Cut) -> Node:
        node, width = cut.node, self.levels[cut.level].positions.size
        shape = resized(node.shape, cut.axis, width)
        return Node(node.aval.update(shape=shape), node.unknowns)

    def node(self, node: Node, axis: int | None, level: int = 0) -> Node:
        """The copy of a node, which must be narrowed in just this way."""
        cut = Cut(node) if axis is ABSENT else Cut(node, axis, level)
        if node.unknowns:
            if node not in self.copies or self.copies[node][1:] != cut[1:]:
                raise Mixed
            return self.copies[node].node
        if node.constant is not None and axis is ABSENT:
            return node
        if not isinstance(node.aval.dtype, np.dtype):  # A key has no place on the host.
            raise Mixed
        return self.inputs.setdefault(cut, self.blank(cut))

    def add(self, equation: Equation) -> None:
        known = [self.copies.get(x, Cut(x)) for x in equation.inputs]
        axis = looked_up(equation)
        if axis is not None and known[0][1:] == (axis, 0):
            return self.look_up(equation)
        level, axes = max(x.level for x in known), [x.axis for x in known]
        length, positions, _ = self.levels[level]
        triples = zip(known, axes, along(equation.source, axes, length), strict=True)
        axes, results = [old if x.node.unknowns else new for x, old, new in triples], []

        def apply(positions: Array, values: list) -> list:
            narrow = Narrow(positions, length)
            found = narrow.apply(equation.source, list(map(Piece, values, axes)))
            results.extend(x.axis for x in found)
            return [narrow.take(x, x.axis) for x in found]

        pairs = zip(equation.inputs, axes, strict=True)
        nodes = derive(apply, positions, [self.node(*pair, level) for pair in pairs])
        for node, copy, axis in zip(equation.outputs, nodes, results, strict=True):
            self.copies[node] = Cut(copy) if axis is ABSENT else Cut(copy, axis, level)

    def look_up(self, equation: Equation) -> None:
        """Each of a part's rows finds the one position that is left."""
        operand, labels = equation.inputs
        if (level := self.labels.get(labels)) is None:
            raise Mixed
        zeros = self.levels[level].positions.size, 1

        def apply(x: Array) -> Array:
            return equation(x, jnp.zeros(zeros, labels.aval.dtype))[0]

        copy = derive(apply, self.copies[operand].node)
        self.copies[equation.outputs[0]] = Cut(
            copy, carried(equation.source, 1, 0), level
        )

    def beside(self, node: Node, shape: Sequence[int], axis: int) -> Node:
        """The copy of a node that broadcasts against an array with the parts' axis."""
        own = axis + len(node.shape) - len(shape)
        return self.node(node, own if own >= 0 and node.shape[own] > 1 else ABSENT)

    def latent(self, latent: Latent, axis: int) -> Latent:
        bounds = jax.tree.leaves(latent.support)
        if not bounds_of(latent.support) and any(x.shape for x in bounds):
            raise Mixed
        return replace(
            latent,
            node=self.node(latent.node, axis),
            support=jax.tree.map(
                lambda x: self.beside(x, latent.shape, axis), latent.support
            ),
            free_shape=resized(latent.free_shape or (), axis, 1),
        )

    def factor(self, factor: Factor, terms: Mapping[str, Node]) -> Factor:
        if not factor.log_prob.unknowns:  # A flat prior.
            return replace(factor, terms=terms)
        rows, axis, level = self.copies[factor.log_prob]
        if axis is ABSENT:
            raise Mixed

        def unpadded(rows: Array, real: Array) -> Array:
            return jnp.where(real.reshape(resized([1] * rows.ndim, axis, -1)), rows, 0)

        rows = derive(unpadded, rows, self.levels[level].real) if level else rows
        return replace(factor, log_prob=rows, terms=terms)

    def guides(self, prior: Factor, latent: Latent, axis: int) -> dict[str, Node]:
        """Any that are left out only make the starts or the coordinates less apt."""
        found = {}
        for key in filter(prior.terms.__contains__, GUIDES):
            node = prior.terms[key]
            shape = latent.shape + node.shape[len(node.shape) - GUIDES[key] :]
            pairs = zip(node.shape[::-1], shape[::-1], strict=False)
            if len(node.shape) <= len(shape) and all(a in (1, b) for a, b in pairs):
                with suppress(Mixed):
                    found[key] = self.beside(node, shape, axis)
        return found
