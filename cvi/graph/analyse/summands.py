"""Write a density that the user has summed as Σ weight · rows, and find its squares.

The weights are free of the latents in question. They pass down the graph as
cotangents do, through every equation that is linear in what depends on those latents.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from cvi.graph.analyse.affine import AFFINE, FIXED, is_affine, is_precise, keeps_degree
from cvi.graph.analyse.predictor import bottlenecks
from cvi.graph.analyse.squares import Square, as_square, unfolded
from cvi.graph.expression import Equation, Node, ancestry, derive
from cvi.graph.model import Factor
from cvi.graph.primitives import words
from cvi.graph.supports import literal

# A density that a Python loop has added up stays whole, as each piece is compiled.
MAX_VISITS = 200
SUMS = words("bcoo_dot_general dot_general reduce_sum")
HOMOGENEOUS = words("bcoo_dot_general div dot_general mul")  # Zero at zero.
# These give equal weights to all of an operand, if their result has equal weights.
EVEN = words(
    """
    add add_any broadcast_in_dim concatenate convert_element_type copy neg reduce_sum
    reshape rev squeeze stack sub transpose
    """
)


class Summand(NamedTuple):
    rows: Node
    weight: Node  # A scalar, or of the rows' shape.
    square: Square | None = None


class Sum(NamedTuple):
    moving: list[Summand]
    fixed: list[Summand]
    opened: bool = False  # Whether the rows lay under a sum.


class TooManyTerms(Exception):
    """The density has more terms than are worth compiling apart."""


def split_factor(factor: Factor, names: frozenset[str]) -> tuple[Factor, ...]:
    """Factors of the same name and the same total, each of which depends on `names`.

    One that is a weighted square has the `residual` and `precision` of a Normal site.
    """
    names = factor.log_prob.unknowns.intersection(names)
    if not names or not is_handwritten(factor):
        return (factor,)
    memo, key = factor.log_prob.memo, (split_factor, factor, names)
    if key not in memo:
        memo[key] = pieces(factor, names)
    return memo[key]


def is_handwritten(factor: Factor) -> bool:
    """Whether only its graph tells what kind of density a factor is."""
    own = not factor.kind.__module__.startswith("numpyro.")
    return own or factor.kind in (dist.Unit, dist.TransformedDistribution)


def pieces(factor: Factor, names: frozenset[str]) -> tuple[Factor, ...]:
    one = derive(lambda: np.ones((), factor.log_prob.aval.dtype))
    try:
        moving, fixed, _ = expand(factor.log_prob, one, names, itertools.count())
    except TooManyTerms:
        return (factor,)
    if moving[0].rows is factor.log_prob and not moving[0].square:
        return (factor,)
    found = [of_square(x.square, x.weight) for x in moving if x.square]
    others = [derive(weighted, x.rows, x.weight) for x in moving if not x.square]
    found += [(rows, {}) for rows in regrouped(others, names)]
    if fixed:  # It goes with a square if there is one, and so needs no quadrature.
        rest = [derive(weighted, x.rows, x.weight) for x in fixed]
        found[0] = (derive(shared_out, found[0][0], rest), found[0][1])
    plain = replace(factor, kind=dist.Unit, event_shape=(), weight=None, parameters=())
    return tuple(replace(plain, log_prob=x, value=x, terms=t) for x, t in found)


def expand(node: Node, weight: Node, names: frozenset[str], visits: Iterator) -> Sum:
    """Split Σ weight · node as far as that lays bare any rows or squares."""
    if next(visits) > MAX_VISITS:
        raise TooManyTerms
    whole = Sum([Summand(node, weight)], [])
    if not node.equation or (node.size > 1 and is_affine(node, names)):
        return whole
    if (plainer := unfolded(node, names) or unguarded(node)) is not None:
        found = expand(plainer, weight, names, visits)
    elif square := as_square(node, names):
        return Sum([Summand(node, weight, square)], [])
    elif is_linear(node.equation, names):
        found = through(node.equation, weight, names, visits)
    else:
        return whole
    squares = [x.square for x in found.moving if x.square]
    gaussian = any(is_affine(x.residual, names) for x in squares)
    return found if found.opened or gaussian or squares_alone(found) else whole


def squares_alone(found: Sum) -> bool:
    return all(x.square for x in found.moving)


def is_linear(equation: Equation, names: frozenset[str]) -> bool:
    """Whether an equation is affine in those of its operands that move."""
    degrees = [AFFINE if x.unknowns & names else FIXED for x in equation.inputs]
    moving = [x for x in equation.inputs if x.unknowns & names]
    real = all(
        is_precise(x.aval) and x.aval.dtype.kind == "f" and x.size
        for x in (*moving, *equation.outputs)
    )
    single = len(equation.outputs) == 1
    return real and single and keeps_degree(equation.source, degrees)


def through(
    equation: Equation, weight: Node, names: frozenset[str], visits: Iterator
) -> Sum:
    """Expand the operands of a linear equation."""
    places = [i for i, x in enumerate(equation.inputs) if x.unknowns & names]
    given = [None if x.unknowns & names else x for x in equation.inputs]
    moving, fixed, opened = [], [], equation.name in SUMS
    if equation.name not in HOMOGENEOUS and any(given):
        offset = derive(lambda xs: equation(*with_zeros(equation, xs))[0], given)
        fixed.append(Summand(offset, weight))
    for place in places:
        share = derive(lambda w, xs, i=place: pulled(equation, i, w, xs), weight, given)
        found = expand(equation.inputs[place], share, names, visits)
        moving, fixed = moving + found.moving, fixed + found.fixed
        opened |= found.opened
    return Sum(moving, fixed, opened)


def with_zeros(equation: Equation, given: Sequence[Array | None]) -> list[Array]:
    pairs = zip(equation.inputs, given, strict=True)
    return [jnp.zeros(n.shape, n.aval.dtype) if x is None else x for n, x in pairs]


def pulled(
    equation: Equation, place: int, weight: Array, given: Sequence[Array | None]
) -> Array:
    """An operand's weight from that of the result; a scalar stays one if it can."""
    name, operand, result = equation.name, equation.inputs[place], equation.outputs[0]
    if not weight.shape:
        joined = name in ("concatenate", "stack")
        copies = 1 if joined else max(result.size // operand.size, 1)
        if name in EVEN:
            negated = name == "neg" or (name, place) == ("sub", 1)
            return weight * (-copies if negated else copies)
        other = given[1 - place] if name in ("mul", "div") else None
        if other is not None and other.size == 1:
            other = other.reshape(())
            return copies * (weight * other if name == "mul" else weight / other)
        if name == "select_n" and rules_out(equation) and place == 2:
            return weight
    values = with_zeros(equation, given)

    def apply(x: Array) -> Array:
        return equation(*values[:place], x, *values[place + 1 :])[0]

    cotangent = jnp.broadcast_to(weight, result.shape).astype(result.aval.dtype)
    return jax.vjp(apply, values[place])[1](cotangent)[0]


def rules_out(equation: Equation) -> bool:
    """Whether a selection is `where(condition, rows, -inf)`."""
    return len(equation.inputs) == 3 and literal(equation.inputs[1]) == -np.inf


def unguarded(node: Node) -> Node | None:
    """The rows under NumPyro's check that a value which they read is a real number."""
    equation = node.equation
    if not equation or equation.name != "select_n" or not rules_out(equation):
        return None
    condition, _, rows = equation.inputs
    read = {x for e in ancestry([rows]) for x in e.inputs}
    return rows if tests_finiteness(condition, read) else None


def tests_finiteness(condition: Node, among: set[Node]) -> bool:
    """Whether a condition holds wherever some nodes are finite."""
    if not condition.equation:
        return False
    name, inputs = condition.equation.name, condition.equation.inputs
    if name in ("and", "broadcast_in_dim", "reduce_and"):
        return all(tests_finiteness(x, among) for x in inputs)
    if name == "eq":
        return inputs[0] is inputs[1] and inputs[0] in among
    if name == "ne":
        return inputs[0] in among and literal(inputs[1]) in (np.inf, -np.inf)
    return name == "is_finite" and inputs[0] in among


def weighted(rows: Array, weight: Array) -> Array:
    """A row that is masked out may hold anything."""
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(rows), 0, rows)


def shared_out(rows: Array, rest: Sequence[Array]) -> Array:
    return rows + sum(map(jnp.sum, rest)) / rows.size


def of_square(square: Square, weight: Node) -> tuple[Node, dict[str, Node]]:
    def density(rows: Array, residual: Array, scale: Array, weight: Array) -> tuple:
        precision = -2 * weight * scale
        if weight.shape:
            residual = jnp.where(weight == 0, 0, residual)
            precision = jnp.where(weight == 0, 0, precision)
        return weighted(rows, weight), {"residual": residual, "precision": precision}

    return derive(density, *square, weight)


def regrouped(terms: Sequence[Node], names: frozenset[str]) -> list[Node]:
    """Add up the terms that read the same rows, as y · f and exp(f) do."""
    groups: list[Node] = []
    for term in terms:
        for index, group in enumerate(groups):
            if group.shape == term.shape and common_rows(group, term, names):
                groups[index] = derive(jnp.add, group, term)
                break
        else:
            groups.append(term)
    return groups


def common_rows(a: Node, b: Node, names: frozenset[str]) -> bool:
    shared = set(bottlenecks(a, names)).intersection(bottlenecks(b, names))
    return any(x.shape == a.shape and x.equation for x in shared)
