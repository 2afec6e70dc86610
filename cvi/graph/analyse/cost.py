"""Rough costs of evaluating nodes, from shapes alone, for sharing out effort."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from cvi.devices.batching import LAPACK, MEMORY
from cvi.graph.expression import Node, ancestry, computes

# These figures are rough guesses: they share out effort, and are in no density.
ASSUMED_TRIPS = 100  # Of a `while` loop, whose shapes do not tell.
OVERHEAD = 100  # Of any evaluation, so that none is free.
ALONE = 4 * MEMORY  # A width that no batch has room for, so that arrays stay in cache.
# The work for each element, in additions, of the primitives that take more than one.
PRICES = {"lgamma": 30, "digamma": 30, "erf": 10, "erfc": 15, "pow": 15}
PRICES |= {"exp": 5, "log": 8, "log1p": 8, "logistic": 8, "tanh": 8, "gather": 3}

Shape = tuple[int, ...]


class Cost(NamedTuple):
    work: float  # In units of one addition.
    width: int  # The size of the largest array.


def is_bounded(nodes: Sequence[Node]) -> bool:
    """Whether the cost is the same at any value, which it is not for an ODE solver."""
    return not computes(nodes, "while")


def cost(nodes: Sequence[Node]) -> Cost:
    """The cost of what must be repeated for each value of the unknowns."""
    equations = [e for e in ancestry(nodes) if e.outputs and e.outputs[0].unknowns]
    sizes = [node.size for equation in equations for node in equation.outputs]
    if computes(nodes, "custom_vmap_call"):  # It takes one value at a time anyway.
        sizes.append(ALONE)
    return Cost(
        sum(work(e.source) for e in equations) + OVERHEAD, max(sizes, default=1)
    )


def priced(eqn: JaxprEqn, price: Callable[[JaxprEqn, list[Shape]], float]) -> float:
    """Sum over the primitives that it runs, given their inputs' and results' shapes."""
    if inner := list(jaxprs_in_params(eqn.params)):
        is_while = eqn.primitive.name == "while"
        trips = eqn.params.get("length", ASSUMED_TRIPS if is_while else 1)
        return trips * sum(priced(e, price) for jaxpr in inner for e in jaxpr.eqns)
    variables = (*eqn.invars, *eqn.outvars)
    return price(eqn, [getattr(v.aval, "shape", ()) for v in variables])


def work(eqn: JaxprEqn) -> float:
    return priced(eqn, additions)


def additions(eqn: JaxprEqn, shapes: list[Shape]) -> float:
    name, sizes = eqn.primitive.name, [math.prod(shape) for shape in shapes]
    if name == "dot_general":
        return math.sqrt(math.prod(sizes)) / 4
    if name in LAPACK:
        return max(sizes) * (math.prod(shapes[0][-1:]) / 4 + 10)
    return max(sizes) * PRICES.get(name, 1)
