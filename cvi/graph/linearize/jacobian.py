"""The design matrices of an affine function, by sparse forward propagation."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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
from cvi.graph.linearize.products import Widths, by_entries
from cvi.graph.linearize.rules import AffineArray, apply_rule
from cvi.graph.linearize.sums import MAX_SUMS, long_sums, with_sums
from cvi.graph.linearize.windows import by_indexing
from cvi.graph.primitives import CALLS
from cvi.linalg.rows import Rows

__all__ = ["TooLarge", "linearize"]

# The map is that of a call's values, whatever derivative the call is given.
_CALLS = {*CALLS, "custom_vjp_call"}


def linearize(
    function: Callable[[dict[str, Array]], Sequence[Array]],
    shapes: Mapping[str, tuple[int, ...]],
    measured: Iterable[tuple[Hashable, int]] = (),
    share: bool = False,
) -> list[tuple[Array, Rows]]:
    """Write each raveled output of an affine function as offset + A x.

    x concatenates the raveled inputs in the order of `shapes`. Widths follow from
    shapes alone, and `Rows.index` from the function's indices, never its coefficients.
    The exception is the products whose widths are `measured`.
    With `share`, rows that read the same long sums are `SummedRows`.
    Raises `TooLarge` before forming a huge array.
    """
    dtype, size = jnp.result_type(float), 0
    inputs, known = {}, {}
    for name, shape in shapes.items():
        node = inputs[name] = Node(jax.core.ShapedArray(tuple(shape), dtype))
        known[node] = AffineArray(node.aval, None, _identity(node, size, dtype))
        size += node.size

    def ordered(*values: Array) -> list[Array]:
        return list(function(dict(zip(shapes, values, strict=True))))

    outputs, widths = derive(ordered, *inputs.values()), dict(measured)
    apart, total, rows = dict(known), size, []
    sums = (
        long_sums(outputs, lambda x: _interpret([x], known, widths)[0]) if share else {}
    )
    for node, array in sums.items():  # Each poses as one more site.
        apart[node] = array._replace(parts=_identity(node, total, dtype))
        total += node.size
        rows.append(_rows(array, size, dtype).to_dense())
    matrix = jnp.concatenate(rows) if rows else None

    def affine_map(node: Node) -> tuple[Array, Rows]:
        many = matrix is not None and node.size > MAX_SUMS
        [array] = _interpret([node], apart if many else known, widths)
        offset = jnp.asarray(array.known().reshape(-1), dtype)
        if matrix is None or all(part.site.stop <= size for part in array.parts):
            return offset, _rows(array, size, dtype)
        return offset, with_sums(_rows(array, total, dtype), matrix)

    return list(map(affine_map, outputs))


def _identity(node: Node, start: int, dtype: Any) -> list[LinearPart]:
    """The parts of a site, whose entries are the columns from `start` on."""
    site = range(start, start + node.size)
    index = np.arange(site.start, site.stop, dtype=np.int32).reshape(*node.shape, 1)
    return [LinearPart(site, index, np.ones([1] * index.ndim, dtype))] if site else []


def _interpret(
    wanted: Sequence[Node], known: dict[Node, AffineArray], widths: Widths
) -> list[AffineArray]:
    """Compute nodes as affine arrays, adding those on the way to `known`."""

    def read(node: Node) -> AffineArray:
        return known[node] if node in known else AffineArray(node.aval, node.constant)

    for equation in ancestry(wanted, known):
        operands = [read(node) for node in equation.inputs]
        moving = [bool(operand.parts) for operand in operands]
        if not any(moving):
            values = equation(*(operand.at_zero() for operand in operands))
            results = [
                *map(AffineArray, (node.aval for node in equation.outputs), values)
            ]
        elif equation.name in _CALLS:
            results = _interpret(inlined(equation), known, widths)
        elif plainer := by_indexing(equation, moving) or by_entries(
            equation, moving, widths
        ):
            results = _interpret(plainer, known, widths)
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
