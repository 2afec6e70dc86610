"""Apply a JAX function to each of many draws, in bounded memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from cvi.devices.batching import batch_size
from cvi.graph.analyse.cost import cost
from cvi.graph.expression import Node, evaluate, splice
from cvi.graph.read.fingerprint import structure
from cvi.graph.read.precision import trace

Draws = dict[str, Any]  # NumPy arrays by site, with draws along the first axis.
KEPT = 16

programs: OrderedDict[Hashable, tuple[Callable[..., Any], int]] = OrderedDict()


def for_each(
    function: Callable[[Any, Any], Any], draws: Any, fixed: Any, n: int
) -> Any:
    """Stack `function(draw, fixed)` over n draws, as NumPy arrays.

    A computation that was met before, on any data, is not compiled again.
    """
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), draws)
    closed, shapes = trace(function, one, fixed)
    results = jax.tree.map(lambda x: np.empty((n, *x.shape), x.dtype), shapes)
    if not closed.out_avals:
        return results
    varying = jax.tree.leaves(draws)
    program, batch = compiled(closed, len(varying))
    shared = jax.device_put(copies([*jax.tree.leaves(fixed), *closed.consts]))
    batch = min(batch, n)
    for start in range(0, n, batch):
        rows = np.resize(np.arange(start, min(start + batch, n)), batch)
        chunks = program(rows, [x[rows] for x in varying], shared)
        for result, chunk in zip(jax.tree.leaves(results), chunks, strict=True):
            result[start : start + batch] = np.asarray(chunk)[: n - start]
    return results


def compiled(closed: ClosedJaxpr, count: int) -> tuple[Callable[..., Any], int]:
    """Vectorise a jaxpr over its first `count` inputs, and choose a batch size."""
    key = structure(closed.jaxpr), count
    if key not in programs:
        inputs = [
            Node(aval, frozenset(["draw"] if place < count else []))
            for place, aval in enumerate(closed.in_avals)
        ]
        captured = [Node(var.aval) for var in closed.jaxpr.constvars]
        outputs = splice(closed, inputs, captured)

        def one(row: Any, varying: list, shared: list) -> list:
            known = zip(inputs + captured, varying + shared, strict=True)
            return evaluate(outputs, dict(known))

        width = max(cost(outputs).width, *(node.size for node in outputs))
        programs[key] = jax.jit(jax.vmap(one, (0, 0, None))), batch_size(width)
    programs.move_to_end(key)
    if len(programs) > KEPT:
        programs.popitem(last=False)
    return programs[key]


def copies(tree: Any) -> Any:
    """JAX mistakes the type of a NumPy array that it has met in another precision."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, tree)
