"""Restate a density so that each of its terms reads its own copy of a few predictors.

Indexing and broadcasting are moved back through the functions that they follow, until
they meet an affine node: `exp(u)[group]` becomes `exp(u[group])`. Each term is then a
lane, along the first axis of every array between the predictors and the density.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.axes import ABSENT, land
from cvi.graph.expression import Equation, Node, derive, inlined
from cvi.graph.primitives import CALLS, ELEMENTWISE, bind, nested, words

# Each element of the result is one element of the first operand.
READS = words(
    "broadcast_in_dim dynamic_slice gather reshape rev slice squeeze transpose"
)

# By axis of a node, the position that each lane reads. It takes the other axes whole.
Picks = dict[int, Node]
Addend = tuple[Node, int]  # With its sign.
SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Entangled(Exception):
    """Terms cannot be told apart, or each has too many predictors."""


@dataclass
class Lanes:
    """One lane for each position in `shape`."""

    shape: tuple[int, ...]
    names: frozenset[str]  # The latents in which the predictors are affine.
    most: int  # Predictors in a lane.
    predictors: list[Node] = field(default_factory=list)  # Each is (lanes, ...).
    known: dict[tuple, Node] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return sum(node.size for node in self.predictors) // self.count

    @cached_property
    def own(self) -> list[Node]:
        """Each lane's position along each axis of `shape`."""
        return derive(lambda: [x.ravel() for x in jnp.indices(self.shape)])

    def moves(self, node: Node) -> bool:
        return not node.unknowns.isdisjoint(self.names)

    def read(self, node: Node, picks: Picks) -> Node:
        """What each lane reads of a node, as an array of (lanes, the other axes)."""
        if not node.size:
            raise Entangled
        long = {axis: picks[axis] for axis in sorted(picks) if node.shape[axis] > 1}
        if len(long) < len(picks):
            shape = (self.count, *others(node, picks))
            return derive(lambda x: x.reshape(shape), self.read(node, long))
        picks = long
        if (key := (node, *picks.items())) not in self.known:
            affine = is_affine(node, self.names) and not self.is_echo(node)
            self.known[key] = (self.take if affine else self.compute)(node, picks)
            if affine and self.moves(node):
                self.predictors.append(self.known[key])
            if self.width > self.most:
                raise Entangled
        return self.known[key]

    def is_echo(self, node: Node) -> bool:
        """Whether a node is another one in other units, which a term may also read."""
        if not (
            self.moves(node) and node.equation and node.equation.name in ELEMENTWISE
        ):
            return False
        return sum(bool(x.unknowns) or x.size > 1 for x in node.equation.inputs) == 1

    def regrouped(self, node: Node) -> Node | None:
        """A sum with its affine addends joined, if they are apart."""
        found = list(addends(node, 1, lambda x: is_affine(x, self.names)))
        affine = [pair for pair in found if is_affine(pair[0], self.names)]
        if (
            len(affine) < 2
            or len(affine) == len(found)
            or not any(self.moves(x) for x, _ in affine)
        ):
            return None
        rest = [pair for pair in found if pair not in affine]
        return signed_sum([*rest, (signed_sum(affine), 1)])

    def take(self, node: Node, picks: Picks) -> Node:
        """Index a node as it is. A lane's own position needs no gather."""
        axes, rest = list(picks), others(node, picks)

        def spread(x: Array) -> Array:
            places = [self.own.index(index) for index in picks.values()]
            places += range(len(self.shape), len(self.shape) + len(rest))
            x = jnp.moveaxis(x, axes, range(len(axes)))
            x = jax.lax.broadcast_in_dim(
                x.transpose(np.argsort(places)), self.shape + rest, sorted(places)
            )
            return x.reshape(self.count, *rest)

        def gather(x: Array, indices: Sequence[Array]) -> Array:
            x = jnp.moveaxis(x, axes, range(len(axes)))
            return x.at[*indices].get(mode="clip")

        if len(set(picks.values()).intersection(self.own)) == len(picks):
            return derive(spread, node)
        return derive(gather, node, list(picks.values()))

    def compute(self, node: Node, picks: Picks) -> Node:
        equation = producer(node)
        if (joined := self.regrouped(node)) is not None:
            return self.read(joined, picks)
        if equation.name in ELEMENTWISE:
            operands = [self.read(x, picks if x.shape else {}) for x in equation.inputs]
            return derive(jax.vmap(partial(bind, equation.source)), *operands)[0]
        if (operands := self.lined_up(node, picks)) is not None:
            return self.by_chunks(node, picks, operands)
        if equation.name in READS and not any(map(self.moves, equation.inputs[1:])):
            return self.by_position(node, picks)
        if equation.name in CALLS:
            return self.read(inlined(equation)[equation.outputs.index(node)], picks)
        raise Entangled

    def lined_up(self, node: Node, picks: Picks) -> dict[int, dict[int, int]] | None:
        """By operand that differs among lanes, its axis for each picked one.

        None unless the equation treats every position along those axes alike, or the
        lanes are those positions themselves.
        """
        equation, found = producer(node), {}
        in_place = not picks or list(picks.values()) == self.own
        inside = {eqn.primitive.name for eqn in nested([equation.source])}
        for place, x in enumerate(equation.inputs):
            axes = aligned(node, place, picks)
            if in_place and not self.moves(x):
                continue
            if len(axes) == len(picks):
                found[place] = axes
            elif axes or self.moves(x) or (x.size > 1 and len(inside) > 1):
                return None
        return found if in_place or "iota" not in inside else None

    def by_chunks(
        self, node: Node, picks: Picks, laned: dict[int, dict[int, int]]
    ) -> Node:
        """Apply an equation at its own shapes, so that it needs no rule.

        The lanes fill the picked axes, as many times over as it takes.
        """
        equation, lengths = producer(node), [node.shape[axis] for axis in picks]
        places, operands = range(1, 1 + len(picks)), list(equation.inputs)

        def fill(x: Array, axes: dict[int, int]) -> Array:
            padding = [(0, -len(x) % math.prod(lengths))] + [(0, 0)] * (x.ndim - 1)
            x = jnp.pad(x, padding, "edge").reshape(-1, *lengths, *x.shape[1:])
            return jnp.moveaxis(x, places, [1 + axes[axis] for axis in picks])

        def apply(*xs: Array) -> Array:
            mapped = [0 if place in laned else None for place in range(len(xs))]
            y = jax.vmap(partial(bind, equation.source), mapped)(*xs)
            y = y[equation.outputs.index(node)]
            y = jnp.moveaxis(y, [1 + axis for axis in picks], places)
            return y.reshape(-1, *others(node, picks))[: self.count]

        for place, axes in laned.items():
            read = self.read(operands[place], {axes[a]: picks[a] for a in axes})
            operands[place] = derive(partial(fill, axes=axes), read)
        return derive(apply, *operands)

    def by_position(self, node: Node, picks: Picks) -> Node:
        """Ask a movement where each lane's elements come from, and read them there."""
        equation, shape = producer(node), (self.count, *others(node, picks))
        source, *indices = equation.inputs
        rest = [axis for axis in range(len(node.shape)) if axis not in picks]
        whole = aligned(node, 0, rest)
        lost = any(axis not in whole and node.shape[axis] > 1 for axis in rest)
        varied = any(aligned(node, 1 + i, rest) for i in range(len(indices)))
        if varied or (lost and equation.name != "broadcast_in_dim"):
            raise Entangled
        moved = {axis: picks[a] for a, axis in aligned(node, 0, picks).items()}
        for axis, length in enumerate(source.shape):
            if length > 1 and axis not in (*moved, *whole.values()):
                found = self.take(
                    derive(partial(origins, equation, axis), *indices), picks
                )
                moved[axis] = derive(lambda x: x.reshape(len(x), -1)[:, 0], found)

        def arrange(x: Array) -> Array:
            order = sorted(whole.values())
            x = x.reshape(len(x), *(source.shape[axis] for axis in order))
            x = x.transpose(0, *(1 + order.index(axis) for axis in whole.values()))
            places = [0, *(1 + rest.index(axis) for axis in whole)]
            return jax.lax.broadcast_in_dim(x, shape, places)

        found = derive(arrange, self.read(source, moved))
        if equation.params.get("mode") != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return found
        inside = self.take(derive(partial(origins, equation, 0), *indices), picks)
        fill = equation.params["fill_value"]
        return derive(lambda at, x: jnp.where(at < 0, fill, x), inside, found)


def addends(node: Node, sign: int, whole: Callable[[Node], bool]) -> Iterator[Addend]:
    """Open up sums and differences, as far as the nodes that are kept whole."""
    if whole(node) or producer(node).name not in SIGNS:
        yield node, sign
        return
    equation = producer(node)
    for x, own in zip(equation.inputs, SIGNS[equation.name], strict=True):
        yield from addends(x, sign * own, whole)


def signed_sum(parts: Sequence[Addend]) -> Node:
    nodes, signs = zip(*parts, strict=True)

    def total(*xs: Array) -> Array:
        return reduce(
            jnp.add, (x if s > 0 else -x for x, s in zip(xs, signs, strict=True))
        )

    return derive(total, *nodes)


def producer(node: Node) -> Equation:
    """Any node that is not affine has one."""
    assert node.equation
    return node.equation


def others(node: Node, picks: Picks) -> tuple[int, ...]:
    return tuple(n for axis, n in enumerate(node.shape) if axis not in picks)


def aligned(node: Node, operand: int, axes: Sequence[int] | Picks) -> dict[int, int]:
    """For some long axes of a result, the operand's axis that it follows, if any."""
    equation, found = producer(node), {}
    for axis, length in enumerate(equation.inputs[operand].shape):
        only = [axis if i == operand else ABSENT for i in range(len(equation.inputs))]
        if length > 1:
            found[land(equation.source, only)[equation.outputs.index(node)]] = axis
    return {axis: found[axis] for axis in axes if axis in found}


def origins(equation: Equation, axis: int, *indices: Array) -> Array:
    """For each element of a movement's result, its position along an operand's axis.

    It is −1 for one that is filled in.
    """
    positions = jax.lax.broadcasted_iota(int, equation.inputs[0].shape, axis)
    params = equation.params | ({"fill_value": -1} if equation.name == "gather" else {})
    return bind(equation.source.replace(params=params), positions, *indices)[0]
