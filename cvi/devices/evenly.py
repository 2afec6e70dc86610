"""Pad the indices of gathers and scatters to even shards.

XLA copies a scatter's indices to every device unless they divide evenly, and a
gather's gradient is a scatter. Off a mesh, nothing here changes a program.
"""

from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax

from cvi.devices.arrays import AnyArray


def device_count(x: AnyArray) -> int:
    """The size of the mesh on which a traced array is computed."""
    traced = isinstance(x, jax.core.Tracer)
    return max(jax.typeof(x).sharding.mesh.size, 1) if traced else 1


def missing_rows(index: AnyArray) -> int:
    """The rows that an array lacks to divide evenly."""
    return -len(index) % device_count(index) if jnp.ndim(index) else 0


def extend(x: AnyArray, rows: int) -> AnyArray:
    """Add rows of zeros."""
    return jnp.pad(x, [(0, rows)] + [(0, 0)] * (x.ndim - 1)) if rows else x


def gather_evenly(
    bind: Callable[..., Array],
    dims: lax.GatherDimensionNumbers,
    x: AnyArray,
    index: AnyArray,
) -> Array:
    """Apply `bind`, a gather primitive with these dimension numbers."""
    rows = missing_rows(index) if jnp.ndim(index) > 1 else 0
    if not rows or 0 in dims.start_indices_batching_dims:
        return bind(x, index)
    result = bind(x, extend(index, rows))
    axis = min(set(range(result.ndim)).difference(dims.offset_dims))
    return lax.slice_in_dim(result, 0, len(index), axis=axis)
