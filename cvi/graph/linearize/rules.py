"""How each JAX primitive carries the parts of its operands to its results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cvi.graph.expression import Equation
from cvi.graph.linearize import moves
from cvi.graph.linearize.parts import (
    LinearPart,
    Shape,
    abut,
    broadcast_axes,
    broadcast_rows,
    broadcast_to,
    by_site,
    columns_of,
    combine,
    densify,
    is_static,
    masked,
    multiply,
    permute,
    reserve,
    zeros,
)


class AffineArray(NamedTuple):
    """An array as its value at x = 0, which is None if zero, plus its parts."""

    aval: Any
    offset: Any
    parts: Sequence[LinearPart] = ()

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    def at_zero(self) -> Any:
        if self.offset is None:
            return zeros(self.shape, self.aval.dtype)
        return self.offset

    def known(self) -> Any:
        """The value at x = 0, as a NumPy array if it is on the host."""
        value = self.at_zero()
        if isinstance(value, jax.Array):
            return value
        return np.asarray(value, self.aval.dtype)

    def coefficients(self) -> Any:
        return self.known().astype(jnp.result_type(float))

    def against(self, array: Any, rank: int) -> Any:
        """Give an array of this shape the axes of a part of some rank."""
        return array.reshape(*[1] * (rank - len(self.shape)), *self.shape, 1)


def apply_rule(
    equation: Equation, operands: Sequence[AffineArray]
) -> list[AffineArray]:
    """Apply an equation to affine arrays, of which at least one has parts."""
    nodes = (*equation.inputs, *equation.outputs)
    if not _has_rule(equation, operands) or any(map(_is_complex, nodes)):
        return _by_jvp(equation, operands)
    results = []
    for which, offset in enumerate(_offsets(equation, operands)):
        node = equation.outputs[which]
        linear = node.size and jnp.issubdtype(node.aval.dtype, jnp.floating)
        if not linear:
            parts = []
        elif equation.name in _SPLITS:
            parts = _SPLITS[equation.name](equation, which, *operands)
        else:
            parts = _RULES[equation.name](equation, *operands)
        results.append(AffineArray(node.aval, offset, parts))
    return results


def _is_complex(node: Any) -> bool:
    return jnp.issubdtype(node.aval.dtype, jnp.complexfloating)


def _has_rule(equation: Equation, operands: Sequence[AffineArray]) -> bool:
    if equation.name == "div":
        return not operands[1].parts
    if equation.name == "scatter":
        return equation.params["update_jaxpr"] is None
    return equation.name in _RULES or equation.name in _SPLITS


def _offsets(equation: Equation, operands: Sequence[AffineArray]) -> Sequence[Any]:
    """Evaluate at x = 0, without computing what is known to be zero."""
    name, first, last = equation.name, operands[0], operands[-1]
    if name in ("mul", "dot_general"):
        zero = first.offset is None or last.offset is None
    elif name == "div":
        zero = first.offset is None
    elif name == "gather" and equation.params["mode"].name == "FILL_OR_DROP":
        zero = first.offset is None and equation.params["fill_value"] == 0
    else:
        real = (o for o in operands if jnp.issubdtype(o.aval.dtype, jnp.floating))
        zero = all(operand.offset is None for operand in real)
    if zero:
        return [None] * len(equation.outputs)
    shape = equation.outputs[0].shape
    if name in ("add", "sub") and last.offset is None and first.shape == shape:
        return [first.offset]
    if name == "add" and first.offset is None and last.shape == shape:
        return [last.offset]
    return equation(*(operand.at_zero() for operand in operands))


def _by_jvp(equation: Equation, operands: Sequence[AffineArray]) -> list[AffineArray]:
    """Push forward one tangent for each column that the operands read."""
    sites = by_site(part for operand in operands for part in operand.parts)
    columns = {site: columns_of(parts) for site, parts in sites.items()}
    ends = np.cumsum([0, *map(len, columns.values())]).tolist()
    moving = [i for i, operand in enumerate(operands) if operand.parts]
    for array in (*(operands[i] for i in moving), *equation.outputs):
        reserve((*array.shape, ends[-1]))
    primals = [operand.at_zero() for operand in operands]

    def tangents(operand: AffineArray) -> Any:
        own, ones = by_site(operand.parts), [1] * len(operand.shape)
        blocks = [
            densify(own[site], used).value
            if site in own
            else np.zeros((*ones, len(used)), operand.aval.dtype)
            for site, used in columns.items()
        ]
        return broadcast_rows(abut(blocks), operand.shape).astype(operand.aval.dtype)

    def call(*values: Any) -> list[Any]:
        given = dict(zip(moving, values, strict=True))
        return list(equation(*(given.get(i, x) for i, x in enumerate(primals))))

    def push(*directions: Any) -> tuple[list[Any], list[Any]]:
        offsets, slopes = jax.jvp(call, [primals[i] for i in moving], list(directions))
        return offsets, [None if s.dtype == jax.dtypes.float0 else s for s in slopes]

    def parts(slope: Any) -> list[LinearPart]:
        if slope is None or not slope.size:
            return []
        ones = [1] * (slope.ndim - 1)
        spans = zip(columns.items(), ends, ends[1:], strict=False)
        return [
            LinearPart(s, c.reshape(*ones, -1), slope[..., a:b])
            for (s, c), a, b in spans
        ]

    offsets, slopes = jax.vmap(push, -1, (None, -1))(
        *(tangents(operands[i]) for i in moving)
    )
    results = zip(equation.outputs, offsets, slopes, strict=True)
    return [
        AffineArray(node.aval, offset, parts(slope)) for node, offset, slope in results
    ]


def _rank(equation: Equation) -> int:
    return len(equation.outputs[0].shape)


def _elementwise(equation: Equation, x: AffineArray) -> list[LinearPart]:
    """The parts of an operand, which may be a scalar, at the rank of the result."""
    if x.shape or not _rank(equation):
        return list(x.parts)
    return [moves.broadcast(part, _rank(equation), ()) for part in x.parts]


def _add(equation: Equation, x: AffineArray, y: AffineArray) -> list[LinearPart]:
    return _elementwise(equation, x) + _elementwise(equation, y)


def _neg(equation: Equation, x: AffineArray) -> list[LinearPart]:
    return [part._replace(value=-part.value) for part in _elementwise(equation, x)]


def _sub(equation: Equation, x: AffineArray, y: AffineArray) -> list[LinearPart]:
    return _elementwise(equation, x) + _neg(equation, y)


def _mul(equation: Equation, x: AffineArray, y: AffineArray) -> list[LinearPart]:
    result = []
    for linear, other in ((x, y), (y, x)):
        if linear.parts and other.offset is not None:
            factor = other.against(other.coefficients(), _rank(equation))
            parts = _elementwise(equation, linear)
            result += [
                part._replace(value=multiply(part.value, factor)) for part in parts
            ]
    return result


def _div(equation: Equation, x: AffineArray, y: AffineArray) -> list[LinearPart]:
    divisor = y.against(y.coefficients(), _rank(equation))
    return [
        part._replace(value=combine(lambda a, b: a / b, part.value, divisor))
        for part in _elementwise(equation, x)
    ]


def _select(
    equation: Equation, which: AffineArray, *cases: AffineArray
) -> list[LinearPart]:
    """Mask values but keep every index: the choice may depend on a hyperparameter."""
    chosen = which.against(which.known(), _rank(equation))
    result = []
    for number, case in enumerate(cases):
        if case.parts:
            keep = chosen == np.array(number, chosen.dtype)
            result += [masked(part, keep) for part in case.parts]
    return result


def _fold(array: Any, shape: Shape, axes: Sequence[int]) -> Any:
    """Move some axes into the width."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    array = permute(broadcast_axes(array, shape, axes), (*others, *axes, len(shape)))
    return array.reshape(*array.shape[: len(others)], -1)


def _reduce_sum(equation: Equation, x: AffineArray) -> list[LinearPart]:
    axes = tuple(equation.params["axes"])

    def total(part: LinearPart) -> LinearPart:
        same = tuple(a for a in axes if part.index.shape[a] == 1 and x.shape[a] > 1)
        if same:
            value = broadcast_axes(part.value, x.shape, same).sum(same, keepdims=True)
            part = part._replace(value=value)
        shape = tuple(1 if a in same else n for a, n in enumerate(x.shape))
        return part.map(lambda array: _fold(array, shape, axes))

    return [total(part) for part in x.parts]


def _dot_general(
    equation: Equation, x: AffineArray, y: AffineArray
) -> list[LinearPart]:
    summed, batch = equation.params["dimension_numbers"]
    result = []
    if x.parts and y.offset is not None:
        result += [_contract(part, x.shape, y, summed, batch) for part in x.parts]
    if y.parts and x.offset is not None:
        shared = len(batch[0])
        middle = len(y.shape) - len(summed[1])
        order = [
            *range(shared),
            *range(middle, _rank(equation)),
            *range(shared, middle),
        ]
        for part in y.parts:
            product = _contract(part, y.shape, x, summed[::-1], batch[::-1], order)
            result.append(product)
    return result


def _contract(
    part: LinearPart,
    shape: Shape,
    other: AffineArray,
    summed: Any,
    batch: Any,
    order: Sequence[int] | None = None,
) -> LinearPart:
    """Contract a part with coefficients, then order the axes (batch, own, other)."""
    own = [a for a in range(len(shape)) if a not in (*summed[0], *batch[0])]
    free = [a for a in range(len(other.shape)) if a not in (*summed[1], *batch[1])]
    lead, data = len(batch[0]) + len(own), other.coefficients()
    order = [*(order or range(lead + len(free))), lead + len(free)]

    def arrange(array: Any, axes: Sequence[int], at: int, gap: int) -> Any:
        """Fold trailing axes into the width, and insert axes of length 1."""
        array = permute(array, axes)
        rows = list(array.shape[: len(order) - 1 - gap])
        rows[at:at] = [1] * gap
        long = [axis for axis in order[:-1] if rows[axis] > 1]
        if long == sorted(long):
            return array.reshape(*(rows[axis] for axis in order[:-1]), -1)
        return array.reshape(*rows, -1).transpose(order)

    axes = (*batch[0], *own, *summed[0], len(shape))
    varies = any(part.index.shape[axis] > 1 for axis in summed[0])
    if varies or all(shape[axis] == 1 for axis in summed[0]):
        part = part.map(lambda array: broadcast_axes(array, shape, summed[0]))
        if part.width > 1:
            data = broadcast_to(data[..., None], (*data.shape, part.width))
        data_axes = (*batch[1], *free, *summed[1], *range(len(other.shape), data.ndim))
        data = arrange(data, data_axes, len(batch[0]), len(own))
        part = part.map(lambda array: arrange(array, axes, lead, len(free)))
        return part._replace(value=multiply(part.value, data))
    value = broadcast_axes(part.value, shape, (*summed[0], *batch[0]))
    rows = [value.shape[a] for a in (*batch[0], *own)] + [data.shape[a] for a in free]
    reserve((*rows, part.width), value, data)
    value = lax.dot_general(value, data.astype(value.dtype), (summed, batch))
    natural = [*range(lead), *range(lead + 1, value.ndim), lead]
    value = permute(value, [natural[axis] for axis in order])
    return LinearPart(part.site, arrange(part.index, axes, lead, len(free)), value)


def _broadcast(equation: Equation, x: AffineArray) -> list[LinearPart]:
    axes = equation.params["broadcast_dimensions"]
    return [moves.broadcast(part, _rank(equation), axes) for part in x.parts]


def _transpose(equation: Equation, x: AffineArray) -> list[LinearPart]:
    return [moves.transpose(part, equation.params["permutation"]) for part in x.parts]


def _reshape(equation: Equation, x: AffineArray) -> list[LinearPart]:
    order = equation.params["dimensions"] if equation.name == "reshape" else None
    order = order or range(len(x.shape))
    old, new = tuple(x.shape[axis] for axis in order), equation.outputs[0].shape
    return [moves.reshape(moves.transpose(part, order), old, new) for part in x.parts]


def _slice(equation: Equation, x: AffineArray) -> list[LinearPart]:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * len(starts)
    return [moves.cut(p, list(map(slice, starts, limits, strides))) for p in x.parts]


def _rev(equation: Equation, x: AffineArray) -> list[LinearPart]:
    axes = equation.params["dimensions"]
    slices = [slice(None, None, -1 if a in axes else 1) for a in range(len(x.shape))]
    return [moves.cut(part, slices) for part in x.parts]


def _dynamic_slice(
    equation: Equation, x: AffineArray, *corner: AffineArray
) -> list[LinearPart]:
    starts, sizes = [start.known() for start in corner], equation.outputs[0].shape
    if not is_static(*starts):
        return [moves.cut_at(part, starts, sizes) for part in x.parts]
    first = np.clip(starts, 0, np.subtract(x.shape, sizes)).astype(int).tolist()
    slices = [slice(a, a + size) for a, size in zip(first, sizes, strict=True)]
    return [moves.cut(part, slices) for part in x.parts]


def _gather(
    equation: Equation, x: AffineArray, indices: AffineArray
) -> list[LinearPart]:
    how = [equation.params[key] for key in ("dimension_numbers", "slice_sizes", "mode")]
    return [
        moves.gather_windows(part, x.shape, indices.known(), *how) for part in x.parts
    ]


def _concatenate(equation: Equation, *pieces: AffineArray) -> list[LinearPart]:
    parts, shapes = [piece.parts for piece in pieces], [piece.shape for piece in pieces]
    return moves.concatenate(parts, shapes, equation.params["dimension"])


def _stack(equation: Equation, *pieces: AffineArray) -> list[LinearPart]:
    axis, old = equation.params["axis"], pieces[0].shape
    new = (*old[:axis], 1, *old[axis:])
    parts = [[moves.reshape(p, old, new) for p in piece.parts] for piece in pieces]
    return moves.concatenate(parts, [new] * len(pieces), axis)


def _rearrange(equation: Equation, *operands: AffineArray) -> list[LinearPart]:
    """Find where each element comes from by applying the primitive to positions."""
    arguments, pieces, shapes, end = [], [], [], 0
    for operand in operands:
        if not jnp.issubdtype(operand.aval.dtype, jnp.floating):
            arguments.append(operand.at_zero())
            continue
        shape, size = operand.shape, math.prod(operand.shape)
        arguments.append(np.arange(end, end + size, dtype=np.int32).reshape(shape))
        pieces.append([moves.reshape(part, shape, (size,)) for part in operand.parts])
        shapes.append((size,))
        end += size
    [positions] = equation(*arguments)
    return [
        moves.read_at(p, end, positions) for p in moves.concatenate(pieces, shapes, 0)
    ]


def _split(equation: Equation, which: int, x: AffineArray) -> list[LinearPart]:
    axis, sizes = equation.params["axis"], equation.params["sizes"]
    span = slice(int(sum(sizes[:which])), int(sum(sizes[: which + 1])))
    return [moves.cut(part, [*[slice(None)] * axis, span]) for part in x.parts]


def _unstack(equation: Equation, which: int, x: AffineArray) -> list[LinearPart]:
    before = (slice(None),) * equation.params["axis"]
    parts = [moves.cut(part, [*before, slice(which, which + 1)]) for part in x.parts]
    return [part.map(lambda array: array.squeeze(len(before))) for part in parts]


# Any other primitive goes through `_by_jvp`, which makes its result dense.
_RULES: dict[str, Callable[..., list[LinearPart]]] = {
    "add": _add,
    "add_any": _add,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "convert_element_type": _elementwise,
    "copy": _elementwise,
    "div": _div,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _rearrange,
    "gather": _gather,
    "mul": _mul,
    "neg": _neg,
    "pad": _rearrange,
    "reduce_sum": _reduce_sum,
    "reshape": _reshape,
    "rev": _rev,
    "scatter": _rearrange,
    "select_n": _select,
    "slice": _slice,
    "squeeze": _reshape,
    "stack": _stack,
    "stop_gradient": _elementwise,
    "sub": _sub,
    "tile": _rearrange,
    "transpose": _transpose,
}
# Those with several results; each rule is told which one to give.
_SPLITS = {"split": _split, "unstack": _unstack}
