"""Find the affine predictor through which a factor sees some latents, row by row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.axes import ABSENT, MIXED, follow
from cvi.graph.expression import Node, ancestry_until
from cvi.graph.model import Factor
from cvi.graph.primitives import (
    MOVEMENT,
)


@dataclass(frozen=True, eq=False)
class Predictor:
    """An affine node f, such that each row of a factor depends on one element of f."""

    node: Node
    axes: tuple[int, ...]  # Where the rows have f's axes, but for those of length one.
    log_concave: bool  # Whether every row is known to be concave in f.

    def collect(self, log_prob: Array) -> Array:
        """Sum the rows that share each element of the predictor."""
        shared = [axis for axis in range(log_prob.ndim) if axis not in self.axes]
        if shared:
            log_prob = jnp.sum(log_prob, shared, keepdims=True)
        return jnp.transpose(log_prob, (*self.axes, *shared)).reshape(self.node.shape)


def find_predictor(factor: Factor, names: frozenset[str]) -> Predictor | None:
    """Find the latest predictor through which alone a factor depends on `names`."""
    names, rows = frozenset(names), factor.log_prob
    for node in bottlenecks(rows, names):
        if is_affine(node, names):
            long = [axis for axis, length in enumerate(node.shape) if length != 1]
            found = [follow(node, axis, [rows])[0] for axis in long]
            axes = tuple(axis for axis in found if axis not in (ABSENT, MIXED))
            if len(set(axes)) == len(long):
                return Predictor(node, axes, is_log_concave(factor, names))
    return None


def bottlenecks(end: Node, names: frozenset[str]) -> Iterator[Node]:
    """Yield each node that lies on all paths from `names` to `end`, the last first."""
    frontier = {end} if end.unknowns & names else set()
    yield from frontier
    equations = ancestry_until([end], lambda node: node.unknowns.isdisjoint(names))
    for equation in reversed(equations):
        frontier.difference_update(equation.outputs)
        frontier.update(node for node in equation.inputs if node.unknowns & names)
        if len(frontier) == 1:
            yield from frontier


def is_log_affine(node: Node, names: frozenset[str]) -> bool:
    """Tell whether a node is a fixed multiple of the exponential of an affine one."""
    if node.unknowns.isdisjoint(names):
        return True
    if node.equation is None:
        return False
    name, inputs = node.equation.name, node.equation.inputs
    if name == "exp":
        return is_affine(inputs[0], names)
    widened = name == "convert_element_type" and node.aval.dtype in ("f4", "f8")
    closed = widened or name in MOVEMENT or name in ("mul", "div")
    return closed and all(is_log_affine(x, names) for x in inputs)


# A location family reads the difference of these two, so both may move at once.
LOCATION = {"loc": is_affine, "value": is_affine}
# The links under which a density is log-concave, if nothing else in it moves.
CONCAVE_LINKS = {
    dist.BernoulliLogits: {"logits": is_affine},
    dist.BinomialLogits: {"logits": is_affine},
    dist.GeometricLogits: {"logits": is_affine},
    dist.Poisson: {"rate": is_log_affine},
    dist.Exponential: {"rate": is_log_affine},
    dist.Gamma: {"rate": is_log_affine},
    dist.Normal: LOCATION | {"scale": is_log_affine},
    dist.Laplace: LOCATION,
    dist.Logistic: LOCATION,
}


def is_log_concave(factor: Factor, names: frozenset[str]) -> bool:
    if factor.kind not in CONCAVE_LINKS:
        return False
    kind: Any = factor.kind
    links, fields = CONCAVE_LINKS[kind], kind.gather_pytree_data_fields()
    parts: dict[str, Any] = dict(zip(fields, factor.parameters, strict=True))
    parts |= {"value": factor.value, "weight": factor.weight}
    moving = {key: x for key, x in parts.items() if x and x.unknowns & names}
    return (len(moving) == 1 or moving.keys() == LOCATION.keys()) and all(
        key in links and links[key](x, names) for key, x in moving.items()
    )
