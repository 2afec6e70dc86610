"""Loop fission: keep in a `scan` only what is recurrent, and vectorise the rest.

A carry that does not depend on its own past is a shifted array, and a counter is a
range. So is one whose entries only move along, as the last months of a season do.
Each group of carries that depend on one another gets a scan of its own. With
the carries of every step known, the steps are independent and `vmap` runs them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from cvi.graph.entries import (
    FRESH,
    MIXED,
    by_step,
    copied,
    delayed,
    is_computed,
    new_entries,
    numbered,
)
from cvi.graph.expression import Node, ancestry_until, derive, evaluate, splice
from cvi.graph.primitives import nested, scan_layout
from cvi.graph.read.branches import split_cond
from cvi.graph.supports import literal

# A loop stays whole if splitting it makes an array that exceeds both of these.
MAX_ELEMENTS = 2**20
MAX_RATIO = 8  # Relative to the largest array that the loop reads or returns.


class TooWide(Exception):
    """Running the steps side by side would take too much memory."""


def split_control_flow(source: JaxprEqn, inputs: Sequence[Node]) -> list[Node] | None:
    return split_scan(source, inputs) or split_cond(source, inputs)


def split_scan(source: JaxprEqn, inputs: Sequence[Node]) -> list[Node] | None:
    """Rewrite a `scan` equation; return None for an equation that stays as it is."""
    if source.primitive.name != "scan" or source.effects or not source.params["length"]:
        return None
    try:
        return Loop(source, inputs).split()
    except (TooWide, NotImplementedError):  # The latter is from a missing `vmap` rule.
        return None


class Loop:
    """A scan's body as a graph, whose nodes are replaced by their values at all steps.

    The body's carries and slices pose as unknowns, so each node knows which it needs.
    """

    def __init__(self, source: JaxprEqn, inputs: Sequence[Node]) -> None:
        body, (start, count) = source.params["jaxpr"], scan_layout(source.params)
        self.length, self.reverse = source.params["length"], source.params["reverse"]
        largest = max(size(var) for var in [*source.invars, *source.outvars])
        self.limit = max(MAX_ELEMENTS, MAX_RATIO * largest)

        per_step = [step_input(aval) for aval in body.in_avals[start:]]
        self.labels = labels(per_step)
        results = splice(body, [*inputs[:start], *per_step], rewrite=split_control_flow)
        self.equations = ancestry_until(results, lambda node: not self.varies(node))
        self.carries, self.outputs = per_step[:count], results[count:]
        self.initial = dict(zip(self.carries, inputs[start:], strict=False))
        self.updated = dict(zip(self.carries, results, strict=False))
        self.stacks = dict(zip(per_step[count:], inputs[start + count :], strict=True))

    def split(self) -> list[Node]:
        """Build the results of the scan: the last carries, then the stacked outputs."""
        final = {}
        for group in self.groups():
            updated = [self.updated[carry] for carry in group]
            if labels(group).isdisjoint(labels(updated)):
                stacks = self.stack(updated)
            elif (increment := self.increment(group[0])) is not None:
                stacks = [self.count(self.initial[group[0]], increment)]
                if literal(self.initial[group[0]]) == 0 and literal(increment) == 1:
                    self.stacks |= self.lookups(group[0])
            else:
                stacks = self.recur(group)
                self.stacks |= self.held(updated, stacks)
            for carry, node, stack in zip(group, updated, stacks, strict=True):
                before, final[carry] = self.extend(
                    self.shift, self.initial[carry], stack
                )
                self.stacks |= {node: stack, carry: before}
        return [final[carry] for carry in self.carries] + self.stack(self.outputs)

    def groups(self) -> list[list[Node]]:
        """Group carries that depend on one another, each after those it needs."""
        needs = {c: labels([c, self.updated[c]]) for c in self.carries}
        for middle in self.carries:
            for carry in self.carries:
                if middle.unknowns <= needs[carry]:
                    needs[carry] |= needs[middle]
        groups: dict[frozenset, list[Node]] = {}
        for carry in sorted(self.carries, key=lambda carry: len(needs[carry])):
            groups.setdefault(needs[carry], []).append(carry)
        return list(groups.values())

    def varies(self, node: Node) -> bool:
        return not node.unknowns.isdisjoint(self.labels)

    def stack(self, wanted: list[Node]) -> list[Node]:
        """Compute nodes at all steps, from the carries that are already known."""
        equations = ancestry_until(
            wanted, lambda x: x in self.stacks or not self.varies(x)
        )
        made = [node for equation in equations for node in equation.outputs]
        new = [x for x in dict.fromkeys([*made, *wanted]) if x not in self.stacks]
        read = [node for equation in equations for node in equation.inputs] + wanted
        fixed = [x for x in dict.fromkeys(read) if not self.varies(x)]
        known = [x for x in dict.fromkeys(read) if self.varies(x) and x in self.stacks]

        def step(constants: list, slices: list) -> list:
            return evaluate(
                new, dict(zip(fixed + known, constants + slices, strict=True))
            )

        if new:
            steps = jax.vmap(step, (None, 0), axis_size=self.length)
            stacks = self.extend(steps, fixed, [self.stacks[node] for node in known])
            self.stacks.update(zip(new, stacks, strict=True))
        return [self.stacks[node] for node in wanted]

    def recur(self, group: list[Node]) -> list[Node]:
        """Scan over one group of carries, with all that is free of them done before."""
        own, updated = labels(group), [self.updated[carry] for carry in group]
        equations = ancestry_until(updated, lambda node: node.unknowns.isdisjoint(own))
        read = dict.fromkeys(node for equation in equations for node in equation.inputs)
        fixed = [x for x in read if not self.varies(x)]
        sliced = [x for x in read if self.varies(x) and x.unknowns.isdisjoint(own)]

        alike = len({carry.aval.dtype for carry in group}) == 1
        sources = copied(updated, group) if alike else np.array([MIXED])

        def run(constants: list, initial: list, stacks: list) -> list:
            def step(carries: list, slices: list) -> tuple[list, list]:
                values = zip(
                    fixed + group + sliced, constants + carries + slices, strict=True
                )
                results = evaluate(updated, dict(values))
                return results, results

            if MIXED in sources or FRESH not in sources:
                return lax.scan(step, initial, stacks, self.length, self.reverse)[1]
            # The carries are a window on the past, and no entry needs a loop.
            ordered = flip if self.reverse else jnp.asarray
            each = jax.vmap(step, (None, 0), axis_size=self.length)
            new = new_entries(
                sources, each(jax.tree.map(jnp.zeros_like, initial), stacks)[1]
            )
            return list(map(ordered, delayed(sources, initial, ordered(new))))

        initial = [self.initial[carry] for carry in group]
        return self.extend(run, fixed, initial, self.stack(sliced))

    def held(self, updated: list[Node], stacks: list[Node]) -> dict[Node, Node]:
        """Find the results that the carries hold copies of, which need no repeating."""
        moves = ancestry_until(updated, lambda x: not self.varies(x) or is_computed(x))
        inputs = dict.fromkeys(x for equation in moves for x in equation.inputs)
        results = [x for x in inputs if is_computed(x) and x not in self.stacks]
        results, found = [x for x in results if self.varies(x) and x.size], {}
        if not results or len({x.aval.dtype for x in updated}) > 1:
            return {}
        entries, places = np.unique(copied(updated, results), return_index=True)
        for node, own in numbered(results).items():
            if np.isin(own, entries).all():
                at = places[np.searchsorted(entries, own.ravel())]
                found[node] = derive(
                    lambda x, at=at, node=node: by_step(at, x).reshape(-1, *node.shape),
                    stacks,
                )
        return found

    def increment(self, carry: Node) -> Node | None:
        """Find what is added at each step to an integer counter."""
        equation = self.updated[carry].equation
        whole = jnp.issubdtype(carry.aval.dtype, jnp.integer)
        if whole and equation and equation.name == "add":
            old, increment = equation.inputs
            if old is carry and not carry.shape and not self.varies(increment):
                return increment
        return None

    def count(self, start: Node, increment: Node) -> Node:
        def counter(start: Array, increment: Array) -> Array:
            steps = lax.iota(start.dtype, self.length)
            return start + increment * (
                self.length - steps if self.reverse else steps + 1
            )

        return self.extend(counter, start, increment)

    def lookups(self, counter: Node) -> dict[Node, Node]:
        """Find each `array[counter]` that visits every row: its stack is the array."""
        found = {}
        for equation in self.equations:
            if equation.name == "squeeze" and equation.params["dimensions"] == (0,):
                row, inner = equation.outputs[0], equation.inputs[0].equation
                if inner and inner.name == "dynamic_slice":
                    array, index, *_ = inner.inputs
                    whole = array.shape == (self.length, *row.shape)
                    if (
                        whole
                        and not self.varies(array)
                        and before_wrapping(index) is counter
                    ):
                        found[row] = derive(flip, array) if self.reverse else array
        return found

    def shift(self, initial: Array, after: Array) -> tuple[Array, Array]:
        """From a carry after each step, get it before each step and after the last."""
        first, last = (
            lax.expand_dims(initial, [0]),
            0 if self.reverse else self.length - 1,
        )
        if self.reverse:
            parts = [lax.slice_in_dim(after, 1, self.length), first]
        else:
            parts = [first, lax.slice_in_dim(after, 0, last)]
        return lax.concatenate(parts, 0), lax.index_in_dim(after, last, keepdims=False)

    def extend(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Extend the graph, within the limit on memory."""
        given, results = set(jax.tree.leaves(inputs)), derive(function, *inputs)
        for equation in ancestry_until(jax.tree.leaves(results), given.__contains__):
            made = (var for eqn in nested([equation.source]) for var in eqn.outvars)
            if max(map(size, made), default=0) > self.limit:
                raise TooWide
        return results


def before_wrapping(index: Node) -> Node:
    """Undo `where(i < 0, i + n, i)`, with which JAX wraps a negative index."""
    if index.equation and index.equation.name == "select_n":
        negative, plain, *_ = index.equation.inputs
        test = negative.equation
        if test and test.name == "lt" and test.inputs[0] is plain:
            return plain if literal(test.inputs[1]) == 0 else index
    return index


def flip(array: Array) -> Array:
    return lax.rev(array, [0])


def step_input(aval: Any) -> Node:
    label: Any = object()  # Equal to no site's name.
    return Node(aval, frozenset([label]))


def labels(nodes: Sequence[Node]) -> frozenset:
    return frozenset().union(*(node.unknowns for node in nodes))


def size(var: Any) -> int:
    return math.prod(var.aval.shape)
