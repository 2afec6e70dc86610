"""Read a `cumsum` or a `scan` as states w that satisfy w = step(w) at all steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvi.graph.entries import copied, delayed, is_stated, new_entries
from cvi.graph.expression import Equation, Node, evaluate, splice
from cvi.graph.primitives import scan_layout

Operands = Sequence[Array]


class Recurrence(NamedTuple):
    """Both functions take the states, with a row for each step, and the operands."""

    shape: tuple[int, int]
    step: Callable[[Array, Operands], Array]  # A row reads only earlier ones.
    results: Callable[[Array, Operands], list[Array]]  # Those of the equation.


def as_recurrence(equation: Equation) -> Recurrence | None:
    if not all(node.size and node.aval.dtype.kind == "f" for node in equation.outputs):
        return None
    if equation.name == "cumsum":
        return of_cumsum(equation)
    return of_scan(equation) if equation.name == "scan" else None


def in_order(reverse: bool, x: Array) -> Array:
    return lax.rev(x, [0]) if reverse else x


def before(initial: Array, after: Array) -> Array:
    return jnp.concatenate([initial[None], after[:-1]])


def of_cumsum(equation: Equation) -> Recurrence:
    axis, [node] = equation.params["axis"], equation.outputs
    ordered = partial(in_order, equation.params["reverse"])
    steps, others = node.shape[axis], node.shape[:axis] + node.shape[axis + 1 :]

    def step(w: Array, operands: Operands) -> Array:
        added = ordered(jnp.moveaxis(operands[0], axis, 0)).reshape(w.shape)
        return before(jnp.zeros(w.shape[1:], w.dtype), w) + added

    def results(w: Array, operands: Operands) -> list[Array]:
        return [jnp.moveaxis(ordered(w).reshape(steps, *others), 0, axis)]

    return Recurrence((steps, node.size // steps), step, results)


def of_scan(equation: Equation) -> Recurrence | None:
    """For a scan that stacks its carries, as `read/loops.py` leaves a recurrence.

    An entry of a carry that is a copy of an earlier one is no state of its own.
    """
    body, (start, count) = equation.params["jaxpr"], scan_layout(equation.params)
    ordered, steps = (
        partial(in_order, equation.params["reverse"]),
        equation.params["length"],
    )
    carried = slice(start, start + count)
    inputs = [Node(aval, frozenset([str(i)])) for i, aval in enumerate(body.in_avals)]
    pairs = zip(equation.inputs[:start], inputs, strict=False)
    inputs[:start] = [given if is_stated(given) else own for given, own in pairs]
    outputs = splice(body, inputs)
    if not count or outputs[:count] != outputs[count:]:
        return None
    sources = copied(outputs[:count], inputs[carried])

    def once(constants: list, *others: list) -> list:
        values = jax.tree.leaves((constants, others))
        return evaluate(outputs[:count], dict(zip(inputs, values, strict=True)))

    def step(w: Array, operands: Operands) -> Array:
        carries = map(before, operands[carried], delayed(sources, operands[carried], w))
        slices = map(ordered, operands[carried.stop :])
        each = jax.vmap(partial(once, list(operands[:start])), axis_size=steps)
        return new_entries(sources, each(list(carries), list(slices)))

    def results(w: Array, operands: Operands) -> list[Array]:
        stacks = delayed(sources, operands[carried], w)
        return [*(x[-1] for x in stacks), *map(ordered, stacks)]

    return Recurrence((steps, int((sources < 0).sum())), step, results)
