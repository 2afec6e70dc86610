"""Recognise the ways in which a square is written."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.graph.analyse.affine import is_affine
from cvi.graph.expression import Node, derive
from cvi.graph.primitives import ELEMENTWISE, MOVEMENT
from cvi.graph.supports import literal

# The equations that `is_same` compares: their parameters are plain values.
COMPARED = ELEMENTWISE | MOVEMENT | {"dot_general", "gather", "reduce_sum"}
MAX_DEPTH = 8  # Of a comparison, whose work may double at each level.


class Square(NamedTuple):
    """Rows that equal scale · residual², or do so once a new first axis is summed."""

    rows: Node
    residual: Node
    scale: Node  # Free of the latents in question. Both broadcast to the rows.


def base_of(node: Node) -> Node | None:
    """x, if the node is x²."""
    if not (equation := node.equation):
        return None
    name, inputs = equation.name, equation.inputs
    power = literal(inputs[1]) if name == "pow" else equation.params.get("y")
    squared = name == "square" or (name in ("pow", "integer_pow") and power == 2)
    return inputs[0] if squared else None


def unfolded(node: Node, names: frozenset[str]) -> Node | None:
    """An inner product as a sum of products, and a squared norm without its root."""
    base, equation = base_of(node), node.equation
    if base and base.equation and base.equation.name == "sqrt":
        inner = base.equation.inputs[0].equation
        if inner and inner.name == "reduce_sum" and is_square(inner.inputs[0]):
            return inner.outputs[0]
    if not equation or equation.name != "dot_general":
        return None
    (left, right), (batch, other) = equation.params["dimension_numbers"]
    a, b = equation.inputs
    whole = a.shape == b.shape and len(left) + len(batch) == len(a.shape)
    aligned = left == right and list(batch) == list(other) == sorted(batch)
    if whole and aligned and a.unknowns & names and b.unknowns & names:
        return derive(lambda a, b: jnp.sum(a * b, tuple(left)), a, b)
    return None


def is_square(node: Node) -> bool:
    if node.equation and node.equation.name == "mul":
        return is_same(node.equation.inputs[0], node.equation.inputs[1])
    return base_of(node) is not None


def as_square(node: Node, names: frozenset[str]) -> Square | None:
    """Read a node as a fixed multiple of a square, or as x · (Q x) by row."""
    if node.aval.dtype.kind != "f":
        return None
    if base := base_of(node):
        if base.equation and base.equation.name == "abs":
            base = base.equation.inputs[0]
        sides = (base, base)
    elif node.equation and node.equation.name == "mul":
        sides = node.equation.inputs
    else:
        return None
    if not all(x.unknowns & names and x.aval.dtype.kind == "f" for x in sides):
        return None
    (a, first), (b, second) = (without_multiples(x, names) for x in sides)
    scale = derive(jnp.multiply, first, second)
    if is_same(a, b):
        return Square(node, a, scale)
    for x, image in ((a, b), (b, a)):
        if (diagonal := diagonal_of(image, x, names)) and node.shape == x.shape:
            return Square(*derive(polarised, node, x, image, diagonal, scale))
    return None


def without_multiples(node: Node, names: frozenset[str]) -> tuple[Node, Node]:
    """Write a node as another, times a scale that is free of `names`."""
    scale = derive(lambda: np.ones((), node.aval.dtype))
    while equation := node.equation:
        name, inputs = equation.name, equation.inputs
        fixed = [not x.unknowns & names for x in inputs]
        if name == "neg":
            node, scale = inputs[0], derive(jnp.negative, scale)
        elif name == "mul" and any(fixed):
            node, other = inputs[::-1] if fixed[0] else inputs
            scale = derive(jnp.multiply, scale, other)
        elif name == "div" and fixed[1]:
            node, scale = inputs[0], derive(jnp.divide, scale, inputs[1])
        else:
            break
    return node, scale


def is_same(a: Node, b: Node, depth: int = MAX_DEPTH) -> bool:
    """Whether two nodes are certainly equal, as an expression written twice is."""
    if a is b or a.aval != b.aval:
        return a is b
    if (value := literal(a)) is not None:
        return value == literal(b)
    first, second = a.equation, b.equation
    if not (depth and first and second and first.name in COMPARED):
        return False
    alike = (first.name, first.params) == (second.name, second.params)
    if not alike or first.outputs.index(a) != second.outputs.index(b):
        return False
    pairs = zip(first.inputs, second.inputs, strict=False)
    counted = len(first.inputs) == len(second.inputs)
    return counted and all(is_same(x, y, depth - 1) for x, y in pairs)


def diagonal_of(image: Node, x: Node, names: frozenset[str]) -> Node | None:
    """That of Q, if `image` is Q x or x Q for an affine vector x."""
    equation = image.equation
    if not equation or not x.shape == image.shape == (x.size,):
        return None
    inputs = equation.inputs
    fixed = [node for node in inputs if not node.unknowns & names]
    ranks = tuple(len(node.shape) for node in fixed)
    diagonal = DIAGONALS.get((equation.name, ranks))
    if not diagonal or len(fixed) != len(inputs) - 1 or not is_affine(image, names):
        return None
    [vector] = (node for node in inputs if node not in fixed)
    core, scale = without_multiples(vector, names)
    if scale.shape or not is_same(core, x):
        return None
    return derive(lambda scale, *q: scale * diagonal(x.size, *q), scale, *fixed)


def sparse_diagonal(size: int, values: Array, indices: Array) -> Array:
    rows, columns = indices[:, 0], indices[:, -1]
    return jnp.zeros(size).at[rows].add(jnp.where(rows == columns, values, 0))


# By a product's name, and the ranks of the arrays that hold its matrix.
DIAGONALS: dict[tuple, Callable[..., Array]] = {
    ("dot_general", (2,)): lambda _, matrix: jnp.diagonal(matrix),
    ("bcoo_dot_general", (1, 2)): sparse_diagonal,
}


def polarised(
    rows: Array, x: Array, image: Array, diagonal: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """4 x y = (s x + y / s)² − (s x − y / s)², which needs no root of a singular Q.

    With s² the diagonal of Q, neither square dwarfs the product.
    """
    diagonal = lax.stop_gradient(jnp.abs(diagonal))
    s = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    residual = jnp.stack([s * x + image / s, s * x - image / s])
    quarter = jnp.broadcast_to(scale / 4, x.shape)
    return jnp.stack([rows, rows]) / 2, residual, jnp.stack([quarter, -quarter])
