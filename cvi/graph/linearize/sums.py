"""Keep a few long sums apart from the many rows that read them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from cvi.graph.expression import Node, ancestry
from cvi.graph.linearize.rules import AffineArray
from cvi.linalg.rows import Rows, SummedRows

MAX_SUMS = 16  # Each takes four solves. So few rows may as well be wide themselves.
LONG = 128  # The latents in a sum; fewer are cheap as dense columns.


def long_sums(
    outputs: Sequence[Node], interpret: Callable[[Node], AffineArray]
) -> dict[Node, AffineArray]:
    """The sums over many latents that lie behind the outputs of many rows."""
    found = {}
    for equation in ancestry(node for node in outputs if node.size > MAX_SUMS):
        if equation.name not in ("dot_general", "reduce_sum"):
            continue
        [node], longest = equation.outputs, max(x.size for x in equation.inputs)
        if 0 < node.size <= MAX_SUMS and longest > LONG:
            array = interpret(node)
            if sum(part.width for part in array.parts) > LONG:
                found[node] = array
    return found if sum(node.size for node in found) <= MAX_SUMS else {}


def with_sums(rows: Rows, sums: Array) -> Rows:
    """Turn rows whose last columns stand for some sums into rows of the others."""
    size = rows.size - len(sums)
    count = sum(column < size for column in rows.columns)
    units = jnp.eye(len(sums), rows.size, size, sums.dtype)
    kept = rows.index < size
    return SummedRows(
        rows.dense[:, :count],
        rows.columns[:count],
        jnp.where(kept, rows.index, -1),
        jnp.where(kept, rows.value, 0),
        size,
        jax.vmap(rows.matvec, 0, -1)(units),
        sums,
    )
