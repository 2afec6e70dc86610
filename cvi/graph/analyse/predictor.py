"""Find the affine predictor through which a factor sees some latents, row by row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.extend.core import JaxprEqn

from cvi.graph.analyse.affine import is_affine
from cvi.graph.expression import Equation, Node, ancestry_until
from cvi.graph.model import Factor
from cvi.graph.primitives import (
    CALLS,
    CUMULATIVE,
    ELEMENTWISE,
    MOVEMENT,
    REDUCTIONS,
    propagate,
    scan_layout,
)

# Where an array keeps each axis of the predictor, leaving out those of length one: its
# element at position i along these axes depends on element i of the predictor alone.
# An array that does not depend on the predictor has None.
Axes = tuple[int, ...]


class RowsMixed(Exception):
    """An element may depend on several elements of the predictor."""


@dataclass(frozen=True, eq=False)
class Predictor:
    """An affine node f, such that each row of a factor depends on one element of f."""

    node: Node
    axes: Axes  # Of the factor's rows.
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
    equations = ancestry_until([rows], lambda node: node.unknowns.isdisjoint(names))
    for node, later in bottlenecks(rows, equations, names):
        if is_affine(node, names):
            try:
                axes = follow(node, later, rows)
            except RowsMixed:
                continue
            return Predictor(node, axes, is_log_concave(factor, names))
    return None


def bottlenecks(
    end: Node, equations: list[Equation], names: frozenset[str]
) -> Iterator[tuple[Node, list[Equation]]]:
    """Yield each node on all paths from `names` to `end`, with what follows it."""
    frontier = {end} if end.unknowns & names else set()
    for position in range(len(equations), -1, -1):
        if len(frontier) == 1:
            yield next(iter(frontier)), equations[position:]
        if position:
            equation = equations[position - 1]
            frontier.difference_update(equation.outputs)
            frontier.update(node for node in equation.inputs if node.unknowns & names)


def follow(start: Node, equations: list[Equation], end: Node) -> Axes:
    """Follow the axes of `start` to `end`, or raise `RowsMixed`."""
    if start.size == 1:
        return ()
    axes: dict[Node, Any] = {
        start: tuple(i for i, n in enumerate(start.shape) if n != 1)
    }
    for equation in equations:
        if any(inputs := [axes.get(node) for node in equation.inputs]):
            results = output_axes(equation.source, inputs)
            axes.update(zip(equation.outputs, results, strict=True))
    return common([axes.get(end)])


def common(candidates: Sequence[Axes | None]) -> Axes:
    distinct = {axes for axes in candidates if axes}
    if len(distinct) != 1:
        raise RowsMixed
    return distinct.pop()


def output_axes(eqn: JaxprEqn, inputs: list[Axes | None]) -> list[Axes | None]:
    name = eqn.primitive.name
    if name in CALLS:
        return propagate(eqn.params[CALLS[name]], inputs, output_axes, None)
    if name == "scan":
        return through_scan(eqn.params, inputs)
    if name == "gather" and inputs[1]:
        raise RowsMixed
    if name == "dot_general":
        moved = [
            axes and tuple(place_in_product(eqn, side, axis) for axis in axes)
            for side, axes in enumerate(inputs)
        ]
        return [common(moved)]
    return [tuple(place(eqn, axis) for axis in common(inputs))] * len(eqn.outvars)


def through_scan(params: dict, inputs: list[Axes | None]) -> list[Axes | None]:
    """Follow a loop that works on all rows at once, as a polynomial's does."""
    start, count = scan_layout(params)
    inputs, carries = list(inputs), slice(start, start + count)
    if any(inputs[start + count :]):
        raise RowsMixed
    while True:
        outputs = propagate(params["jaxpr"], inputs, output_axes, None)
        pairs = zip(inputs[carries], outputs, strict=False)
        joined = [common(pair) if any(pair) else None for pair in pairs]
        if joined == inputs[carries]:
            return joined + [x and tuple(i + 1 for i in x) for x in outputs[count:]]
        inputs[carries] = joined


def place(eqn: JaxprEqn, axis: int) -> int:
    """Say where an equation puts an axis that it leaves intact."""
    name, params = eqn.primitive.name, eqn.params
    if name in ELEMENTWISE:
        return axis
    before, after = (getattr(v[0].aval, "shape", ()) for v in (eqn.invars, eqn.outvars))
    match name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return params["permutation"].index(axis)
        case "squeeze":
            return without(params["dimensions"], axis)
        case "unstack":
            return without([params["axis"]], axis)
        case "stack":
            return axis + (axis >= params["axis"])
        case "gather":
            return place_in_gather(eqn, before, axis)
        case "reshape" if params["dimensions"] is None:
            for new, size in enumerate(after):
                aligned = math.prod(after[:new]) == math.prod(before[:axis])
                if aligned and size == before[axis]:
                    return new
        case "slice" | "dynamic_slice" if after[axis] == before[axis]:
            return axis
        case "bitcast_convert_type" if after == before:
            return axis
        case "pad" if not any(params["padding_config"][axis]):
            return axis
        case "rev" if axis not in params["dimensions"]:
            return axis
        case "concatenate" if axis != params["dimension"]:
            return axis
        case _ if name in REDUCTIONS:
            return without(params["axes"], axis)
        case _ if (name in CUMULATIVE or name == "split") and axis != params["axis"]:
            return axis
    raise RowsMixed


def without(removed: Sequence[int], axis: int) -> int:
    """Renumber an axis when others are removed."""
    if axis in removed:
        raise RowsMixed
    return axis - sum(other < axis for other in removed)


def place_in_gather(eqn: JaxprEqn, shape: tuple[int, ...], axis: int) -> int:
    dims = eqn.params["dimension_numbers"]
    if axis in dims.operand_batching_dims:
        ndim = len(getattr(eqn.outvars[0].aval, "shape", ()))
        batch = [i for i in range(ndim) if i not in dims.offset_dims]
        paired = dims.operand_batching_dims.index(axis)
        return batch[dims.start_indices_batching_dims[paired]]
    if eqn.params["slice_sizes"][axis] != shape[axis] or axis in dims.start_index_map:
        raise RowsMixed
    removed = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    return dims.offset_dims[without(removed, axis)]


def place_in_product(eqn: JaxprEqn, side: int, axis: int) -> int:
    """A product's axes are the batch, the left side's own and the right side's own."""
    contracted, batch = eqn.params["dimension_numbers"]
    if axis in batch[side]:
        return batch[side].index(axis)
    left_ndim = len(getattr(eqn.invars[0].aval, "shape", ()))
    offset = left_ndim - len(contracted[0]) if side else len(batch[0])
    return offset + without((*contracted[side], *batch[side]), axis)


def is_log_affine(node: Node, names: frozenset[str]) -> bool:
    """Tell whether a node is a fixed multiple of the exponential of an affine one."""
    if node.unknowns.isdisjoint(names):
        return True
    if node.equation is None:
        return False
    name, inputs = node.equation.name, node.equation.inputs
    if name == "exp":
        return is_affine(inputs[0], names)
    widened = name == "convert_element_type" and node.aval.dtype.name in FLOATS
    closed = widened or name in MOVEMENT or name in ("mul", "div")
    return closed and all(is_log_affine(x, names) for x in inputs)


FLOATS = ("float32", "float64")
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
