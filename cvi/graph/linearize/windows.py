"""Convolutions and window sums, restated by indexing so that their rows stay short."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.graph.expression import Equation, Node, derive


def by_indexing(equation: Equation, moving: Sequence[bool]) -> list[Node] | None:
    """The results of an equation that slides a window over its first operand."""
    params = equation.params
    if equation.name not in _SLIDING or any(moving[1:]):
        return None
    groups = (params.get(f"{kind}_group_count", 1) for kind in ("batch", "feature"))
    if max(groups) > 1 or not all(x.size for x in equation.inputs + equation.outputs):
        return None
    return [derive(partial(_SLIDING[equation.name], params), *equation.inputs)]


def _windows(x: Array, *by_axis: Sequence[Any]) -> Array:
    """Split each of the last axes in two: the window, then the place within it."""
    first = x.ndim - len(by_axis[0])
    for number, settings in enumerate(zip(*by_axis, strict=True)):
        size, stride, (low, high), spacing, step = settings
        axis, padding = first + 2 * number, [(0, 0, 0)] * x.ndim
        if low or high or spacing > 1:
            padding[axis] = (low, high, spacing - 1)
            x = lax.pad(x, np.zeros((), x.dtype), padding)
        starts = jnp.arange(0, x.shape[axis] - (size - 1) * step, stride)
        x = jnp.take(
            x, starts[:, None] + step * jnp.arange(size)[None], axis, mode="clip"
        )
    return x


def _window_sum(params: dict[str, Any], x: Array) -> Array:
    keys = "window_dimensions window_strides padding base_dilation window_dilation"
    windows = _windows(x, *(params[key] for key in keys.split()))
    return windows.sum(tuple(range(1, windows.ndim, 2)))


def _convolution(params: dict[str, Any], x: Array, kernel: Array) -> Array:
    of_x, of_kernel, of_result = params["dimension_numbers"]
    x, kernel = x.transpose(of_x), kernel.transpose(of_kernel)
    keys = "window_strides padding lhs_dilation rhs_dilation"
    windows = _windows(x, kernel.shape[2:], *(params[key] for key in keys.split()))
    axes = (range(1, windows.ndim, 2), range(1, kernel.ndim))
    result = jnp.moveaxis(jnp.tensordot(windows, kernel, tuple(map(list, axes))), -1, 1)
    return result.transpose(np.argsort(of_result).tolist())


_SLIDING: dict[str, Callable[..., Array]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _window_sum,
}
