"""How the parts of a linear array follow its elements when these are moved."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from cvi.graph.linearize.parts import (
    LinearPart,
    Shape,
    abut,
    broadcast_axes,
    by_site,
    columns_of,
    densify,
    is_nearly_dense,
    is_static,
    masked,
    permute,
    reserve,
    side_by_side,
)


def broadcast(part: LinearPart, rank: int, axes: Sequence[int]) -> LinearPart:
    """Send the axes to the given ones among `rank`."""

    def move(array: Any) -> Any:
        lengths = dict(zip([*axes, rank], array.shape, strict=True))
        array = permute(array, np.argsort([*axes, rank]).tolist())
        return array.reshape([lengths.get(axis, 1) for axis in range(rank + 1)])

    return part.map(move)


def transpose(part: LinearPart, order: Sequence[int]) -> LinearPart:
    return part.map(lambda array: permute(array, (*order, len(order))))


def reshape(part: LinearPart, old: Shape, new: Shape) -> LinearPart:
    """Reshape, broadcasting only within the runs of axes that merge or split."""

    def move(array: Any) -> Any:
        lengths = [1] * len(new)
        for sources, targets in _runs(old, new):
            if any(array.shape[axis] > 1 for axis in sources):
                array = broadcast_axes(array, old, sources)
                lengths[targets.start : targets.stop] = [new[a] for a in targets]
        return array.reshape(*lengths, part.width)

    return part.map(move)


def _runs(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pair the shortest runs of old and new axes that hold the same elements."""
    stops = {math.prod(new[:j]): j for j in range(len(new) + 1)}
    runs, i, j = [], 0, 0
    for end in range(1, len(old) + 1):
        if (stop := stops.get(math.prod(old[:end]))) is not None:
            runs.append((range(i, end), range(j, stop)))
            i, j = end, stop
    return runs


def cut(part: LinearPart, slices: Sequence[slice]) -> LinearPart:
    """Apply a slice, which is not empty, to each of the leading axes."""

    def move(array: Any) -> Any:
        pairs = zip(slices, array.shape, strict=False)
        return array[tuple(s if n > 1 else slice(None) for s, n in pairs)]

    return part.map(move)


def cut_at(part: LinearPart, starts: Sequence[Any], sizes: Shape) -> LinearPart:
    """Take a window whose start is traced."""

    def move(array: Any) -> Any:
        window = (*map(min, sizes, array.shape), part.width)
        if window == array.shape:
            return array
        corner = (*starts, np.zeros((), starts[0].dtype))
        return lax.dynamic_slice(array, corner, window, allow_negative_indices=False)

    return part.map(move)


def concatenate(
    pieces: Sequence[Sequence[LinearPart]], shapes: Sequence[Shape], axis: int
) -> list[LinearPart]:
    """Concatenate; each site is only as wide as it is in its widest piece."""
    filled = [(by_site(p), s) for p, s in zip(pieces, shapes, strict=True) if s[axis]]

    def chain(arrays: Sequence[Any]) -> Any:
        pairs = zip(arrays, filled, strict=True)
        return abut([broadcast_axes(a, shape, [axis]) for a, (_, shape) in pairs], axis)

    result = []
    for site, parts in by_site(part for piece in pieces for part in piece).items():
        own = [groups.get(site, []) for groups, _ in filled]
        width = max(sum(part.width for part in piece) for piece in own)
        if all(p.shared for p in parts) and is_nearly_dense(
            width, len(used := columns_of(parts))
        ):
            blank = _padded([], parts[0], len(used))
            aligned = [densify(piece, used) if piece else blank for piece in own]
            index = used.reshape(blank.index.shape)
        else:
            aligned = [_padded(piece, parts[0], width) for piece in own]
            index = chain([part.index for part in aligned])
        result.append(LinearPart(site, index, chain([part.value for part in aligned])))
    return result


def _padded(parts: Sequence[LinearPart], like: LinearPart, width: int) -> LinearPart:
    """The sum of any number of one site's parts, padded to a width."""
    missing = width - sum(part.width for part in parts)
    shape = (*[1] * (like.index.ndim - 1), missing)
    index, value = np.full(shape, -1, np.int32), np.zeros(shape, like.value.dtype)
    return side_by_side(
        [*parts, LinearPart(like.site, index, value)] if missing else parts
    )


def gather_windows(
    part: LinearPart,
    shape: Shape,
    indices: Any,
    numbers: lax.GatherDimensionNumbers,
    sizes: Shape,
    mode: Any,
) -> LinearPart:
    """Apply `lax.gather`, except to an array that is constant along what it indexes."""
    indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(shape)) if axis not in dropped]
    rank = indices.ndim - 1 + len(kept)
    wide = numbers._replace(offset_dims=(*numbers.offset_dims, rank))

    def varies(array: Any) -> bool:
        return any(array.shape[axis] > 1 for axis in indexed)

    def look_up(array: Any, fill: Any) -> Any:
        array = broadcast_axes(array, shape, indexed)
        window = (*map(min, sizes, array.shape), array.shape[-1])
        reserve((*indices.shape[:-1], *window))
        if array.dtype.kind == "i" and _is_known_take(array, indices, wide, window):
            return array.take(indices[:, 0], *numbers.start_index_map)
        return lax.gather(array, indices, wide, window, mode=mode, fill_value=fill)

    def keep(array: Any) -> Any:
        array = array[tuple(map(slice, sizes))]
        lengths = dict(zip(numbers.offset_dims, kept, strict=True))
        rows = [array.shape[lengths[a]] if a in lengths else 1 for a in range(rank)]
        return array.reshape(*rows, part.width)

    index = look_up(part.index, -1) if varies(part.index) else keep(part.index)
    if varies(part.value):
        return LinearPart(part.site, index, look_up(part.value, 0))
    part = LinearPart(part.site, index, keep(part.value))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return masked(part, look_up(np.ones([1] * (len(shape) + 1), bool), False))
    return part


def _is_known_take(
    array: Any, indices: Any, numbers: lax.GatherDimensionNumbers, window: Shape
) -> bool:
    """Whether NumPy can do a gather, so that the padding in its result is known."""
    axes = numbers.start_index_map
    if not is_static(array, indices) or len(axes) != 1 or indices.ndim != 2:
        return False
    others = tuple(axis for axis in range(array.ndim) if axis not in axes)
    whole = all(window[axis] == array.shape[axis] for axis in others)
    plain = numbers == lax.GatherDimensionNumbers(others, axes, axes)
    inside = (indices >= 0) & (indices < array.shape[axes[0]])
    return whole and plain and bool(inside.all())


def read_at(part: LinearPart, size: int, positions: Any) -> LinearPart:
    """Read a vector at positions that are in range."""
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return gather_windows(part, (size,), positions[..., None], numbers, (1,), "clip")
