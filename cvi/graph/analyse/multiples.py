"""Find where other unknowns only rescale a design's columns, as in σ · z[group].

Then A(θ) = A diag(s(θ)), and one pass over the rows gives Aᵀ W A for every θ.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cvi.graph.analyse.predictor import bottlenecks
from cvi.graph.analyse.rewrite import rebuild
from cvi.graph.expression import Equation, Node, ancestry, derive
from cvi.graph.primitives import words

# With a result of their operand's size, these leave each entry where it is.
IN_PLACE = words(
    "add broadcast_in_dim convert_element_type div mul neg reshape squeeze sub"
)


class Unscaled(NamedTuple):
    nodes: list[Node]  # Their offsets mean nothing.
    scales: dict[str, Node]  # By site: a scalar, or one for each entry.


def unscale(nodes: Sequence[Node], sites: Mapping[str, Node]) -> Unscaled | None:
    """Take such multiples out of some nodes, which are affine in the sites."""
    changes, scales = {}, {}
    necks = {name: common_bottlenecks(nodes, name) for name in sites}
    for equation in ancestry(nodes):
        if not (found := multiple(equation, sites)):
            continue
        (moving, factor), (result,) = found, equation.outputs
        touched = [name for name in sites if name in moving.unknowns]
        whole = len(touched) == 1 and is_in_place(result, sites[touched[0]])
        if all(result in necks[x] for x in touched) and (whole or factor.size == 1):
            plain = rebuild(moving, changes)
            changes[result], scale = derive(partial(apart, equation), plain, factor)
            for name in touched:
                before = scales.get(name)
                scales[name] = derive(jnp.multiply, before, scale) if before else scale
    return Unscaled(rebuild(list(nodes), changes), scales) if scales else None


def apart(equation: Equation, moving: Array, factor: Array) -> tuple[Array, Array]:
    """A product without its factor, and that factor as a scalar or a vector."""
    shape = equation.outputs[0].shape
    scale = jnp.broadcast_to(factor, shape).ravel() if factor.size > 1 else factor.sum()
    return jnp.broadcast_to(
        moving, shape
    ), scale if equation.name == "mul" else 1 / scale


def multiple(equation: Equation, sites: Mapping[str, Node]) -> tuple[Node, Node] | None:
    """The operand that reads the sites, and the other unknowns' factor or divisor."""
    if equation.name in ("mul", "div"):
        moving, factor = sorted(
            equation.inputs, key=lambda x: x.unknowns.isdisjoint(sites)
        )
        if factor.unknowns and not moving.unknowns.isdisjoint(sites):
            return moving, factor
    return None


def common_bottlenecks(nodes: Sequence[Node], name: str) -> set[Node]:
    each = [set(bottlenecks(x, frozenset([name]))) for x in nodes if name in x.unknowns]
    return set.intersection(*each) if each else set()


def is_in_place(node: Node, site: Node) -> bool:
    """Whether each entry of a node reads only that entry of a site."""
    if node is site:
        return True
    equation = node.equation
    if not (equation and equation.name in IN_PLACE and node.size == site.size):
        return False
    if equation.name == "reshape" and equation.params["dimensions"]:  # It transposes.
        return False
    return all(
        is_in_place(x, site) for x in equation.inputs if x.unknowns >= site.unknowns
    )
