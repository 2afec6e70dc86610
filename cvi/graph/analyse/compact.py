"""Evaluate equations on compact arrays, which have length one where they are constant.

With one class k standing in for every row's label z, `precision[z]` is one matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from cvi.graph.analyse.axes import MIXED, carried
from cvi.graph.expression import Equation, Known, Node, NodeValue, ancestry

LENGTHS = {"gather": "slice_sizes", "slice": "limit_indices"}
LENGTHS |= {"dynamic_slice": "slice_sizes"}


def expand(x: NodeValue, shape: tuple[int, ...]) -> NodeValue:
    return x if jnp.shape(x) == shape else jnp.broadcast_to(x, shape)


def apply(equation: Equation, values: Sequence[NodeValue]) -> Sequence[NodeValue]:
    """Apply an equation to compact values, and keep the results compact."""
    if equation.name == "broadcast_in_dim":
        axes = equation.params["broadcast_dimensions"]
        lengths = dict(zip(axes, jnp.shape(values[0]), strict=True))
        shape = [lengths.get(a, 1) for a in range(len(equation.outputs[0].shape))]
        return [lax.broadcast_in_dim(values[0], shape, axes)]
    shapes = [list(node.shape) for node in equation.inputs]
    if all(
        list(jnp.shape(x)) == shape for x, shape in zip(values, shapes, strict=True)
    ):
        return equation(*values)
    constant = constant_axes(equation, values)
    for sources in constant.values():
        for operand, axis in sources:
            shapes[operand][axis] = 1
    values = [expand(x, tuple(shape)) for x, shape in zip(values, shapes, strict=True)]
    if equation.name == "reshape" and constant:
        full = enumerate(equation.outputs[0].shape)
        return [values[0].reshape([1 if a in constant else n for a, n in full])]
    return shortened(equation, shapes[0])(*values)


def compactly(
    wanted: Sequence[Node], known: Known, by: Callable[..., Sequence[NodeValue]] = apply
) -> list[NodeValue]:
    """Compute nodes as compact arrays, with each equation applied `by` a function."""
    values = dict(known)
    for equation in ancestry(wanted, known):
        results = by(equation, [values.get(x, x.constant) for x in equation.inputs])
        for node, result in zip(equation.outputs, results, strict=True):
            values.setdefault(node, result)
    return [values.get(x, x.constant) for x in wanted]


def shortened(equation: Equation, shape: Sequence[int]) -> Equation:
    """The same on a shorter operand, if its parameters hold that operand's lengths."""
    if not (key := LENGTHS.get(equation.name)):
        return equation
    params = {**equation.params, key: tuple(map(min, equation.params[key], shape))}
    return replace(equation, source=equation.source.replace(params=params))


def constant_axes(
    equation: Equation, values: Sequence[NodeValue]
) -> dict[int, list[tuple[int, int]]]:
    """Find the result's axes along which no operand varies, and their sources."""
    sources: dict[int, list[tuple[int, int]]] = {}
    for operand, node in enumerate(equation.inputs):
        for axis, length in enumerate(node.shape):
            if length > 1:
                result = carried(equation.source, operand, axis)
                sources.setdefault(result, []).append((operand, axis))
    return {
        result: places
        for result, places in sources.items()
        if result != MIXED and all(values[i].shape[a] == 1 for i, a in places)
    }
