"""Bound what rounding does to a log density.

At a concentration c of 10²⁰, c log(1 + m / c) is zero in place of m, and a difference
of log Γ's is off by thousands.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvi.graph.expression import Known, Node, ancestry, evaluate


def rounding_error(rows: Sequence[Node], known: Known) -> Array:
    """Of the sum of some nodes, to first order: ε Σ |v ∂sum/∂v| over each value v."""
    results = (node for e in ancestry(rows, known) for node in e.outputs)
    rounded = [x for x in results if x.unknowns and x.aval.dtype.kind == "f"]

    def total(factors: list[Array]) -> Array:
        scales = dict(zip(rounded, factors, strict=True))
        return sum(map(jnp.sum, evaluate(rows, known, scales)), jnp.zeros(()))

    slopes = jax.grad(total)([jnp.ones(x.shape, x.aval.dtype) for x in rounded])
    by_shape: dict[tuple, Array] = {}  # Each reduction would be a kernel to compile.
    for x in slopes:
        size = lax.select(x == x, abs(x), jnp.zeros_like(x))
        by_shape[x.shape] = by_shape.get(x.shape, 0) + size
    return sum(map(jnp.sum, by_shape.values()), jnp.zeros(())) * jnp.finfo(float).eps
