"""Find the affine predictors through which a factor sees some latents, term by term."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.axes import ABSENT, MIXED, follow
from cvi.graph.analyse.lanes import Entangled, Lanes
from cvi.graph.analyse.rewrite import rebuild
from cvi.graph.expression import Node, ancestry_until, derive
from cvi.graph.model import Factor
from cvi.graph.primitives import MOVEMENT

# In one term. Its pseudo-observation and its cubature each grow as their square.
MAX_PREDICTORS = 12


@dataclass(frozen=True, eq=False)
class Predictor:
    """An affine node f, such that each of `rows` depends on one element of f.

    If f is a bundle, of shape (terms, k), each depends on one of each member.
    """

    node: Node
    rows: Node  # They sum to the factor's log density.
    axes: tuple[int, ...]  # Where the rows have f's axes, but for those of length one.
    log_concave: bool  # Whether every row is known to be concave in f.
    members: tuple[Node, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """With one axis for the terms."""
        return self.node.shape if self.members else (self.node.size,)

    def collect(self, log_prob: Array) -> Array:
        """Sum the rows of each term."""
        shared = [axis for axis in range(log_prob.ndim) if axis not in self.axes]
        if shared:
            log_prob = jnp.sum(log_prob, shared, keepdims=True)
        return jnp.transpose(log_prob, (*self.axes, *shared)).ravel()


def find_predictor(factor: Factor, names: frozenset[str]) -> Predictor | None:
    """Find the latest predictors through which alone a factor depends on `names`."""
    memo, names = factor.log_prob.memo, factor.log_prob.unknowns.intersection(names)
    if (Predictor, names) not in memo:
        memo[Predictor, names] = as_written(factor, names) or in_lanes(factor, names)
    return memo[Predictor, names]


def as_written(factor: Factor, names: frozenset[str]) -> Predictor | None:
    """One predictor that is a node of the model itself."""
    rows = factor.log_prob
    for node in bottlenecks(rows, names):
        if is_affine(node, names):
            long = [axis for axis, length in enumerate(node.shape) if length != 1]
            found = [follow(node, axis, [rows])[0] for axis in long]
            axes = tuple(axis for axis in found if axis not in (ABSENT, MIXED))
            if len(set(axes)) == len(long):
                return Predictor(node, rows, axes, is_log_concave(factor, names))
    return None


def in_lanes(factor: Factor, names: frozenset[str]) -> Predictor | None:
    """Restate a factor, joining rows into terms where that saves numbers."""
    rows, found = factor.log_prob, []
    long = [axis for axis, length in enumerate(rows.shape) if length > 1]
    for count in range(len(long) + 1 if names and rows.size else 0):
        for axes in itertools.combinations(long, count):
            lanes = Lanes(tuple(rows.shape[a] for a in axes), names, MAX_PREDICTORS)
            with suppress(Entangled):
                found.append(
                    (lanes, lanes.read(rows, dict(zip(axes, lanes.own, strict=True))))
                )
    if not found:
        return None
    lanes, rows = min(found, key=lambda pair: pair[0].count * pair[0].width ** 2)
    return gathered(lanes.predictors, rows, is_log_concave(factor, names))


def gathered(parts: list[Node], rows: Node, log_concave: bool) -> Predictor:
    """Put nodes of (lanes, ...) side by side, and make the rows read them there."""

    def columns(*xs: Array) -> list[Array]:
        return [column for x in xs for column in x.reshape(len(x), -1).T]

    def split(f: Array) -> list[Array]:
        ends = np.cumsum([part.size // len(f) for part in parts])
        pairs = zip(jnp.split(f, ends[:-1], axis=1), parts, strict=True)
        return [x.reshape(part.shape) for x, part in pairs]

    members = tuple(derive(columns, *parts))
    if len(members) == 1:
        return Predictor(parts[0], rows, (0,), log_concave)
    node = derive(lambda *xs: jnp.stack(xs, 1), *members)
    rows = rebuild(rows, dict(zip(parts, derive(split, node), strict=True)))
    return Predictor(node, rows, (0,), log_concave, members)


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
    closed = widened or name in MOVEMENT or name in ("mul", "div", "gather")
    return closed and all(is_log_affine(x, names) for x in inputs)


# A location family reads the difference of these two, so both may move at once.
LOCATION = {"loc": is_affine, "value": is_affine}
# The links under which a density is log-concave, if nothing else in it moves.
CONCAVE_LINKS = {
    dist.BernoulliLogits: {"logits": is_affine},
    dist.BinomialLogits: {"logits": is_affine},
    dist.CategoricalLogits: {"logits": is_affine},
    dist.MultinomialLogits: {"logits": is_affine},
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
