"""Apply a JAX function to each of many draws, in bounded memory."""

import math
from collections.abc import Callable, MutableMapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from cvi.devices.batching import batch_size
from cvi.devices.compile import jit
from cvi.graph.analyse.cost import cost
from cvi.graph.expression import Node, evaluate, splice
from cvi.graph.read.fingerprint import structure
from cvi.graph.read.precision import trace

DEAR = 4  # Random numbers take so many times longer to optimise than other equations.


def for_each(
    function: Callable[[Any, Any], Any],
    draws: Any,
    fixed: Any,
    n: int,
    memo: MutableMapping,
) -> Any:
    """Stack `function(draw, fixed)` over n draws, as NumPy arrays.

    The arguments and the result are pytrees. A computation that `memo` has met before,
    on any data, is not compiled again.
    """
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), draws)
    closed, shapes = trace(function, one, fixed)
    results = jax.tree.map(lambda x: np.empty((n, *x.shape), x.dtype), shapes)
    if not closed.out_avals:
        return results
    varying = jax.tree.leaves(draws)
    about = 10 ** round(math.log10(n))
    key = vectorised, structure(closed.jaxpr), len(varying), about
    program, batch = memo[key] = memo.get(key) or vectorised(
        closed, len(varying), about
    )
    shared = jax.device_put(copies([*jax.tree.leaves(fixed), *closed.consts]))
    batch = min(batch, n)
    for start in range(0, n, batch):
        rows = np.resize(np.arange(start, min(start + batch, n)), batch)
        chunks = program(rows, [x[rows] for x in varying], shared)
        for result, chunk in zip(jax.tree.leaves(results), chunks, strict=True):
            result[start : start + batch] = np.asarray(chunk)[: n - start]
    return results


def vectorised(
    closed: ClosedJaxpr, count: int, n: int
) -> tuple[Callable[..., list], int]:
    """Vectorise a jaxpr over its first `count` inputs, and choose a batch size.

    It is optimised only if n draws repay that.
    """
    inputs = [
        Node(aval, frozenset(["draw"] if place < count else []))
        for place, aval in enumerate(closed.in_avals)
    ]
    captured = [Node(var.aval) for var in closed.jaxpr.constvars]
    outputs = splice(closed, inputs, captured)

    def one(row: jax.Array, varying: list, shared: list) -> list:
        known = zip(inputs + captured, varying + shared, strict=True)
        return evaluate(outputs, dict(known))

    batch = batch_size(max(cost(outputs).width, *(node.size for node in outputs)))
    return jit(jax.vmap(one, (0, 0, None)), max(n / batch, 1) / DEAR), batch


def copies(tree: Any) -> Any:
    """JAX mistakes the type of a NumPy array that it has met in another precision."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, tree)
