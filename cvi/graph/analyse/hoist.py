"""Split off the costly part of a function that its last argument does not touch."""

from collections.abc import Callable

import jax

from cvi.devices.arrays import Tree
from cvi.graph.expression import Node, ancestry_until, evaluate, splice

# Anything else is cheaper to recompute, fused with its users, than to read back.
WORTH_KEEPING = {
    "scatter-add",
    "dot_general",
    "cholesky",
    "triangular_solve",
    "scan",
    "while",
}


def hoist(
    function: Callable[..., Tree], *args: Tree
) -> tuple[Callable[..., list[Tree]], Callable[..., Tree]]:
    """Give `before(*fixed)` and `after(*fixed, before(*fixed), last)`.

    XLA repeats this work in every call, as it does the Gram matrix of a fixed design.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    count = len(jax.tree.leaves(args[:-1]))
    inputs = [
        Node(aval, frozenset(["last"] * (place >= count)))
        for place, aval in enumerate(closed.in_avals)
    ]
    results, kept = splice(closed, inputs), {}

    def keep(node: Node) -> bool:
        if costly := bool(
            node.equation and node.equation.name in WORTH_KEEPING and not node.unknowns
        ):
            kept[node] = None
        return costly

    ancestry_until(results, keep)

    def before(*fixed: Tree) -> list:
        return evaluate(
            list(kept), dict(zip(inputs, jax.tree.leaves(fixed), strict=False))
        )

    def after(*arguments: Tree) -> Tree:
        nodes = [*inputs[:count], *kept, *inputs[count:]]
        known = dict(zip(nodes, jax.tree.leaves(arguments), strict=True))
        return jax.tree.structure(shapes).unflatten(evaluate(results, known))

    return before, after
