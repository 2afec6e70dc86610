"""Arrays that may be on the host or on a device, and pytrees of them."""

from typing import Any, TypeVar

import jax
import jax.core
import numpy as np

AnyArray = jax.Array | np.ndarray
Tree = Any  # A pytree, which may be a single leaf.
T = TypeVar("T")
ALIGNMENT = 64  # In bytes.


def afresh(tree: T) -> T:
    """Replace each NumPy array by a new view of it, which costs no copy.

    JAX remembers the precision in which it has met an array, by its identity, and
    would read it so again: in float32 during a fit, or in float64 after one.
    """
    return jax.tree.map(
        lambda x: np.asarray(x).view() if isinstance(x, np.ndarray) else x, tree
    )


def is_traced(tree: Tree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def own_copy(x: Any) -> jax.Array:
    """One copy on the device, in memory that the array's owner cannot change.

    A CPU shares the memory of an aligned NumPy array, whatever `may_alias` says.
    """
    if not isinstance(x, np.ndarray):
        return jax.device_put(x, may_alias=False)
    room = np.empty(x.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, room, -room.ctypes.data % ALIGNMENT)
    copy[...] = x
    return jax.device_put(copy)
