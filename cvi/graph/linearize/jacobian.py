"""The design matrices of an affine function, by sparse forward propagation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.graph.expression import Node, ancestry, derive, inlined
from cvi.graph.linearize.moves import reshape
from cvi.graph.linearize.parts import (
    LinearPart,
    TooLarge,
    abut,
    broadcast_rows,
    by_site,
    columns_of,
    densify,
    simplify,
)
from cvi.graph.linearize.rules import AffineArray, apply_rule
from cvi.graph.linearize.windows import by_indexing
from cvi.graph.primitives import CALLS
from cvi.linalg.rows import Rows

__all__ = ["TooLarge", "linearize"]

# The map is that of a call's values, whatever derivative the call is given.
_CALLS = {*CALLS, "custom_vjp_call"}


def linearize(
    function: Callable[[dict[str, Array]], Sequence[Array]],
    shapes: Mapping[str, tuple[int, ...]],
) -> list[tuple[Array, Rows]]:
    """Write each raveled output of an affine function as offset + A x.

    x concatenates the raveled inputs in the order of `shapes`. Widths follow from
    shapes alone, and `Rows.index` from the function's indices, never its coefficients.
    Raises `TooLarge` before forming a huge array.
    """
    dtype, size = jnp.result_type(float), 0
    inputs, known = {}, {}
    for name, shape in shapes.items():
        node = inputs[name] = Node(jax.core.ShapedArray(tuple(shape), dtype))
        site = range(size, size + node.size)
        index = np.arange(site.start, site.stop, dtype=np.int32).reshape(*shape, 1)
        identity = LinearPart(site, index, np.ones([1] * index.ndim, dtype))
        known[node] = AffineArray(node.aval, None, [identity] if site else [])
        size = site.stop

    def ordered(*values: Array) -> list[Array]:
        return list(function(dict(zip(shapes, values, strict=True))))

    outputs = _interpret(derive(ordered, *inputs.values()), known)
    return [
        (jnp.asarray(output.known().reshape(-1), dtype), _rows(output, size, dtype))
        for output in outputs
    ]


def _interpret(
    wanted: Sequence[Node], known: dict[Node, AffineArray]
) -> list[AffineArray]:
    """Compute nodes as affine arrays, adding those on the way to `known`."""

    def read(node: Node) -> AffineArray:
        return known[node] if node in known else AffineArray(node.aval, node.constant)

    for equation in ancestry(wanted, known):
        operands = [read(node) for node in equation.inputs]
        if not any(operand.parts for operand in operands):
            values = equation(*(operand.at_zero() for operand in operands))
            results = [
                *map(AffineArray, (node.aval for node in equation.outputs), values)
            ]
        elif equation.name in _CALLS:
            results = _interpret(inlined(equation), known)
        elif plainer := by_indexing(equation, [bool(x.parts) for x in operands]):
            results = _interpret(plainer, known)
        else:
            results = apply_rule(equation, operands)
            results = [each._replace(parts=simplify(each.parts)) for each in results]
        known.update(zip(equation.outputs, results, strict=True))
    return [read(node) for node in wanted]


def _rows(output: AffineArray, size: int, dtype: Any) -> Rows:
    """Send the shared parts to the dense columns, and the rest to the sparse ones."""
    count = math.prod(output.shape)
    parts = [reshape(part, output.shape, (count,)) for part in output.parts]
    shared = by_site(part for part in parts if part.shared).values()
    dense = [densify(group, columns_of(group)) for group in shared]
    sparse = [part for part in parts if not part.shared]

    def matrix(blocks: list[Any], dtype: Any) -> Array:
        whole = (
            broadcast_rows(abut(blocks), [count])
            if blocks
            else np.zeros((count, 0), dtype)
        )
        return jnp.asarray(whole, dtype)

    return Rows(
        matrix([part.value for part in dense], dtype),
        tuple(column for part in dense for column in part.index.ravel().tolist()),
        matrix([part.index for part in sparse], np.int32),
        matrix([part.value for part in sparse], dtype),
        size,
    )
