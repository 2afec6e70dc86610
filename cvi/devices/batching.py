"""Map over many inputs in bounded memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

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
    if LAPACK_CAN_DEADLOCK and min(length, batch) > 1:
        function = jax.jit(function)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
        jaxpr = jax.make_jaxpr(function)(one).jaxpr
        work, _ = lapack_work(jaxpr, [True] * len(jaxpr.invars))
        batch = min(batch, max(SERIAL_WORK // work, 1)) if work else batch
    if length <= batch:
        return jax.vmap(function)(xs)
    batch = max(size for size in range(1, batch + 1) if length % size == 0)
    return lax.map(function, xs, batch_size=batch if batch > 1 else None)


def lapack_work(jaxpr: Jaxpr, mapped: Sequence[bool]) -> tuple[int, list[bool]]:
    """The rough flops of the largest call to LAPACK, and which results are mapped.

    A lone matrix that no `mapped` input reaches takes one call for a whole batch.
    """
    varying, found = set(itertools.compress(jaxpr.invars, mapped)), [0]

    def marks(atoms: Sequence[Any]) -> list[bool]:
        return [isinstance(x, Var) and x in varying for x in atoms]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, marks(eqn.invars)
        results = [any(operands)] * len(eqn.outvars)
        for body in jaxprs_in_params(eqn.params):
            if name == "jit":
                work, results = lapack_work(body, operands)
            else:
                work, _ = lapack_work(body, [any(operands)] * len(body.invars))
            found.append(work)
        if name in LAPACK and (operands[0] or (any(operands) and is_stack(eqn))):
            found.append(flops(eqn))
        varying.update(itertools.compress(eqn.outvars, results))
    return max(found), marks(jaxpr.outvars)


def can_hang(jaxpr: Jaxpr) -> bool:
    """Whether it has a call to LAPACK that would wait for XLA's other threads."""
    calls = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in LAPACK)
    bodies = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    large = (is_stack(eqn) and flops(eqn) > SERIAL_WORK for eqn in calls)
    return LAPACK_CAN_DEADLOCK and (any(large) or any(map(can_hang, bodies)))


def is_stack(eqn: JaxprEqn) -> bool:
    return math.prod(shapes_of(eqn)[0][:-2]) > 1


def flops(eqn: JaxprEqn) -> int:
    return max(map(math.prod, shapes := shapes_of(eqn))) * shapes[0][-1]


def shapes_of(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    return [getattr(x.aval, "shape", ()) for x in eqn.invars]
