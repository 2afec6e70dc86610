"""Follow an axis through a computation, to prove that its positions never mix."""

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from cvi.graph.expression import Node, ancestry
from cvi.graph.primitives import (
    CALLS,
    CUMULATIVE,
    ELEMENTWISE,
    REDUCTIONS,
    propagate,
    propagate_scan,
    scan_layout,
)

# In place of an axis: an array does not depend on the one followed, or one of its
# elements may depend on several positions along it.
ABSENT, MIXED = None, -1


def shape_of(var: Var | Literal) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def carried(eqn: JaxprEqn, operand: int, axis: int) -> int:
    """The result's axis whose position i reads this axis at i alone, or `MIXED`."""
    name, params = eqn.primitive.name, eqn.params
    before, after = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[0])

    def unless(mixed: Sequence[int], moved: int = axis) -> int:
        return MIXED if axis in mixed or after[moved] != before[axis] else moved

    if name in ELEMENTWISE or (name in ("slice", "dynamic_slice") and not operand):
        return unless(())
    if name in REDUCTIONS:
        return unless(params["axes"], axis - sum(a < axis for a in params["axes"]))
    if name in CUMULATIVE or name == "split":
        return unless([params["axis"]])
    match name:
        case "broadcast_in_dim":
            return unless((), params["broadcast_dimensions"][axis])
        case "transpose":
            return params["permutation"].index(axis)
        case "reshape" | "squeeze" if name == "squeeze" or not params["dimensions"]:
            place = math.prod(before[:axis]), before[axis]
            places = [(math.prod(after[:a]), size) for a, size in enumerate(after)]
            return places.index(place) if place in places else MIXED
        case "rev":
            return unless(params["dimensions"])
        case "pad" if not any(params["padding_config"][axis]):
            return axis
        case "bitcast_convert_type" if after == before:
            return axis
        case "concatenate":
            return unless([params["dimension"]])
        case "stack":
            return axis + (axis >= params["axis"])
        case "unstack":
            return unless([params["axis"]], axis - (axis > params["axis"]))
        case "cholesky" | "triangular_solve":
            return unless([len(before) - 2, len(before) - 1])
        case "dot_general":
            inputs, output = dot_labels(eqn)
            label = inputs[operand][axis]
            return output.index(label) if label in output else MIXED
        case "gather":
            return through_gather(eqn, operand, axis)
        case "scatter" | "scatter-add" if operand != 1:
            return through_scatter(eqn, operand, axis)
    return MIXED


def dot_labels(eqn: JaxprEqn) -> tuple[tuple[list[int], list[int]], list[int]]:
    """Label the axes of a `dot_general`'s operands and result, for `einsum`."""
    contracted, batch = eqn.params["dimension_numbers"]
    ranks = [len(shape_of(var)) for var in eqn.invars]
    shared = dict(
        zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0]), strict=True)
    )
    left = list(range(ranks[0]))
    right = [shared.get(axis, ranks[0] + axis) for axis in range(ranks[1])]
    free = [label for label in left + right if label not in shared.values()]
    return (left, right), [*batch[0], *free]


def through_gather(eqn: JaxprEqn, operand: int, axis: int) -> int:
    numbers, shape = eqn.params["dimension_numbers"], shape_of(eqn.invars[operand])
    rank = len(shape_of(eqn.outvars[0]))
    batch = [a for a in range(rank) if a not in numbers.offset_dims]
    if operand == 1:
        return batch[axis] if axis < len(batch) else MIXED
    if axis in numbers.operand_batching_dims:
        place = numbers.operand_batching_dims.index(axis)
        return batch[numbers.start_indices_batching_dims[place]]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    whole = eqn.params["slice_sizes"][axis] == shape[axis]
    if axis in dropped or axis in numbers.start_index_map or not whole:
        return MIXED
    return numbers.offset_dims[axis - sum(a < axis for a in dropped)]


def through_scatter(eqn: JaxprEqn, operand: int, axis: int) -> int:
    """Only along a window that spans its axis, as in `x.at[:, i].set(y)`."""
    numbers = eqn.params["dimension_numbers"]
    target, _, updates = map(shape_of, eqn.invars)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [a for a in range(len(target)) if a not in dropped]
    for own, window in zip(kept, numbers.update_window_dims, strict=True):
        moved = own in numbers.scatter_dims_to_operand_dims
        if axis == (window if operand else own) and not moved:
            return own if target[own] == updates[window] else MIXED
    return MIXED


def follow(source: Node, axis: int, targets: Sequence[Node]) -> list[int | None]:
    """Find the axis of each target whose position i depends on `source` at i alone.

    The answer is `ABSENT` for a target that does not depend on `source` at all.
    """
    found: dict[Node, int | None] = {source: axis}
    for equation in ancestry(targets, [source]):
        axes = [found.get(node) for node in equation.inputs]
        if any(axis is not ABSENT for axis in axes):
            results = land(equation.source, axes)
            found.update(zip(equation.outputs, results, strict=True))
    return [found.get(target) for target in targets]


def land(eqn: JaxprEqn, axes: list[int | None]) -> list[int | None]:
    """Where the axis is in each result, given where it is in each operand."""
    name = eqn.primitive.name
    if name in CALLS:
        return propagate(eqn.params[CALLS[name]], axes, land, ABSENT)
    if name == "scan":
        return through_scan(eqn, axes)
    results = [
        axis if axis in (ABSENT, MIXED) else carried(eqn, operand, axis)
        for operand, axis in enumerate(axes)
    ]
    return [agreed(*results)] * len(eqn.outvars)


def through_scan(eqn: JaxprEqn, axes: list[int | None]) -> list[int | None]:
    """Follow a loop that works on all positions at once, as a polynomial's does."""
    end = sum(scan_layout(eqn.params))
    if 0 in axes[end:] or MIXED in axes[end:]:
        return [MIXED] * len(eqn.outvars)
    sliced = [axis if axis is ABSENT else axis - 1 for axis in axes[end:]]
    carries, outputs = propagate_scan(eqn, axes[:end] + sliced, land, ABSENT, agreed)
    return carries + [axis if axis in (ABSENT, MIXED) else axis + 1 for axis in outputs]


def agreed(*axes: int | None) -> int | None:
    """The one place in which some arrays have the axis, leaving out those without."""
    present = set(axes) - {ABSENT}
    return MIXED if len(present) > 1 else next(iter(present), ABSENT)
