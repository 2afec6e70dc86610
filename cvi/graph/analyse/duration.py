"""The time that nodes take on one core of a CPU, from shapes alone.

`cost` shares out effort, so plans depend on its figures. These are only shown.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from cvi.devices.batching import LAPACK
from cvi.graph.analyse.cost import PRICES, Shape, priced
from cvi.graph.expression import Equation, Node, ancestry

ADDITION, PRODUCT = 4e-10, 8e-11  # Seconds: for an element, and within BLAS.
ITERATIVE = ("eigh", "svd")  # They take about ten times the products of the others.
SLICES = ("gather", "dynamic_slice", "slice")  # They read only what they return.
UPDATES = ("dynamic_update_slice",)  # In place.


class Duration(NamedTuple):
    seconds: float
    width: int  # The size of the largest array.
    side: int  # Of the largest matrix that is factorised.


def durations(
    nodes: Sequence[Node], varying: Collection[str] | None = None
) -> Iterator[Duration]:
    """Of each node, less what an earlier one shares.

    Only what depends on the `varying` unknowns counts: by default, on any.
    """
    known: set[Node] = set()
    for node in nodes:
        own = [x for x in ancestry([node], known) if is_repeated(x, varying)]
        results = [result for x in own for result in x.outputs]
        known.update(results)
        sides = [x.inputs[0].shape[-1] for x in own if x.name in LAPACK]
        yield Duration(
            sum(priced(x.source, seconds) for x in own),
            max(x.size for x in (node, *results)),
            max(sides, default=0),
        )


def is_repeated(equation: Equation, varying: Collection[str] | None) -> bool:
    names = (name for x in equation.outputs for name in x.unknowns)
    return any(varying is None or name in varying for name in names)


def seconds(eqn: JaxprEqn, shapes: list[Shape]) -> float:
    name, sizes = eqn.primitive.name, [math.prod(shape) for shape in shapes]
    if name == "dot_general":
        return math.sqrt(math.prod(sizes)) * PRODUCT + max(sizes) * ADDITION
    if name in LAPACK:
        products = max(sizes[len(eqn.invars) :]) * math.prod(shapes[0][-1:])
        products *= 10 if name in ITERATIVE else 1
        return products * PRODUCT + 10 * max(sizes) * ADDITION
    size = sizes[-1] if name in SLICES else sizes[1] if name in UPDATES else max(sizes)
    return size * PRICES.get(name, 1) * ADDITION
