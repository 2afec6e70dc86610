"""JAX's commonest primitives, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode
from scipy import special

SAME_NAME = "abs add cos exp expm1 floor log log1p sign sin sqrt square tanh"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in SAME_NAME.split()},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], np.asarray),
    "add_any": np.add,
    "and": np.bitwise_and,
    "div": np.divide,  # The cast of an integer result truncates it.
    "eq": np.equal,
    "erf": special.erf,
    "erfc": special.erfc,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": special.gammaln,
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
REDUCTIONS = {"and": np.all, "max": np.max, "min": np.min, "or": np.any, "sum": np.sum}


def broadcast(x: Any, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> Any:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.expand_dims(x, added)


def cut(x: Any, start_indices: tuple, limit_indices: tuple, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def dynamic_slice(x: Any, *starts: Any, slice_sizes: tuple) -> Any:
    first = np.clip(starts, 0, np.subtract(x.shape, slice_sizes))
    return cut(x, first, first + slice_sizes, None)


def reshape(x: Any, new_sizes: tuple, dimensions: Any, **_: Any) -> Any:
    return x.transpose(dimensions or range(x.ndim)).reshape(new_sizes)


def cumsum(x: Any, axis: int, reverse: bool) -> Any:
    flipped = (axis,) * reverse
    return np.flip(np.cumsum(np.flip(x, flipped), axis), flipped)


def dot_general(x: Any, y: Any, dimension_numbers: tuple, **_: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    left, right = range(x.ndim), [shared.get(a, x.ndim + a) for a in range(y.ndim)]
    own = [a for a in (*left, *right) if a not in shared.values()]
    return np.einsum(x, left, y, right, [*x_batch, *own])


def gather(
    x: Any, indices: Any, dimension_numbers: Any, slice_sizes: tuple, **params: Any
) -> Any:
    """Take whole slices on trailing axes, then put those axes in their places."""
    dims, rows = dimension_numbers, np.indices(indices.shape[:-1])
    starts = dict(zip(dims.start_index_map, np.moveaxis(indices, -1, 0), strict=True))
    batching = rows[list(dims.start_indices_batching_dims)]
    starts.update(zip(dims.operand_batching_dims, batching, strict=True))
    places, inside = [], True
    for axis, offsets in enumerate(np.indices(slice_sizes)):
        start = np.broadcast_to(starts.get(axis, 0), indices.shape[:-1])
        start = start.reshape(start.shape + (1,) * x.ndim)
        clipped = np.clip(start, 0, x.shape[axis] - slice_sizes[axis])
        places.append(clipped + offsets)
        inside &= clipped == start
    found = x[tuple(places)]
    if params["mode"] == GatherScatterMode.FILL_OR_DROP:
        found = np.where(inside, found, params["fill_value"])
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    found = found.squeeze(tuple(len(rows) + axis for axis in dropped))
    return np.moveaxis(found, range(len(rows), found.ndim), dims.offset_dims)


# Each takes the operands and the parameters, and its result is broadcast.
RULES: dict[str, Callable[..., Any]] = {
    **{k: lambda *xs, f=f, **_: f(*xs) for k, f in ELEMENTWISE.items()},
    **{
        f"reduce_{k}": lambda x, axes, f=f, **_: f(x, axes)
        for k, f in REDUCTIONS.items()
    },
    "broadcast_in_dim": broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "cumsum": cumsum,
    "dot_general": dot_general,
    "gather": gather,
    "dynamic_slice": dynamic_slice,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "reshape": reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": cut,
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}
