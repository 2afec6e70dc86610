"""The design matrices of an affine function."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.linalg.rows import Rows

LIMIT = 2 * 10**8


class TooLarge(Exception):
    """A design matrix would not fit in memory."""


def linearize(
    function: Callable[[dict[str, Array]], Sequence[Array]],
    shapes: Mapping[str, tuple[int, ...]],
) -> list[tuple[Array, Rows]]:
    """Write each raveled output of an affine function as offset + A x."""
    ends = np.cumsum([0, *map(math.prod, shapes.values())]).tolist()
    size = ends[-1]

    def raveled(x: Array) -> list[Array]:
        spans = zip(shapes.items(), ends, ends[1:], strict=False)
        inputs = {name: x[a:b].reshape(shape) for (name, shape), a, b in spans}
        return [jnp.ravel(output) for output in function(inputs)]

    zero = jnp.zeros(size)
    offsets = raveled(zero)
    if size * max(size, *map(len, offsets)) > LIMIT:
        raise TooLarge
    results = []
    for offset, dense in zip(offsets, jax.jacfwd(raveled)(zero), strict=True):
        index = jnp.zeros((len(offset), 0), np.int32)
        rows = Rows(dense, tuple(range(size)), index, dense[:, :0], size)
        results.append((offset, rows))
    return results
