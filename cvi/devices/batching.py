"""Map over many inputs in bounded memory."""

import math
from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from cvi.devices.arrays import Tree

MEMORY = 2_000_000  # The numbers in one intermediate array of a batch: 16 MB.

# Before 0.11, jaxlib shares a large batch of LAPACK calls among XLA's threads and waits
# for them on one of those threads, so a few such batches at once can hang.
LAPACK_CAN_DEADLOCK = jax.__version_info__ < (0, 11)
SERIAL_WORK = 50_000  # A batch of less work than this stays on its own thread.
# The primitives that call it.
LAPACK = ("cholesky", "triangular_solve", "eigh", "lu", "qr", "geqrf", "svd")


def batch_size(width: float) -> int:
    """How many inputs to take at once if each makes arrays of `width` numbers."""
    return max(1, int(MEMORY / max(width, 1)))


def batched(function: Callable[[Tree], Tree], xs: Tree, batch: int) -> Tree:
    """Map over the leading axis, at most `batch` at a time, in one traced copy."""
    length = len(jax.tree.leaves(xs)[0])
    if LAPACK_CAN_DEADLOCK:
        function = jax.jit(function)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
        work = lapack_work(jax.make_jaxpr(function)(one).jaxpr)
        batch = min(batch, max(SERIAL_WORK // work, 1)) if work else batch
    if length <= batch:
        return jax.vmap(function)(xs)
    batch = max(size for size in range(1, batch + 1) if length % size == 0)
    return lax.map(function, xs, batch_size=batch if batch > 1 else None)


def lapack_work(jaxpr: Jaxpr) -> int:
    """The rough flops of the largest call to LAPACK; zero if there is none."""
    found = [0]
    for eqn in jaxpr.eqns:
        found += map(lapack_work, jaxprs_in_params(eqn.params))
        if eqn.primitive.name in LAPACK:
            shapes: list[tuple[int, ...]] = [
                getattr(v.aval, "shape", ()) for v in eqn.invars
            ]
            found.append(max(map(math.prod, shapes)) * shapes[0][-1])
    return max(found)
