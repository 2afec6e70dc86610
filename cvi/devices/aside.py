"""Run the library's own float64 programs from inside one of the caller's.

They are then compiled once, with our options, and not again into each program that
calls them. They run on a CPU client of their own: on the caller's they could wait for
ever for threads that the caller's program holds.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Wrapped
from jaxlib import xla_client

from cvi.devices.arrays import Tree, is_traced
from cvi.devices.callback import call_host
from cvi.devices.scope import working
from cvi.devices.threads import in_scope


@cache
def own_device() -> Any:
    return xla_client.make_cpu_client(num_devices=1).local_devices()[0]


@contextmanager
def aside() -> Generator[None]:
    """Compute in float64 on that client, outside any trace."""
    with (
        jax.core.eval_context(),
        jax.disable_jit(False),
        working(),
        jax.default_device(own_device()),
    ):
        yield


class Pending(NamedTuple):
    """A jitted function that is traced and compiled in the background."""

    lowered: Future
    compiled: Future

    @classmethod
    def of(cls, function: Wrapped, *shapes: Tree) -> Self:
        lowered = in_background(lambda: function.lower(*shapes))
        return cls(lowered, in_background(lambda: lowered.result().compile()))

    def results(self) -> Tree:
        """Their shapes. It waits for the trace, and raises any error of that."""
        return self.lowered.result().out_info

    def __call__(self, *args: Tree) -> Tree:
        return self.compiled.result()(*args)


def in_background(work: Callable[[], object]) -> Future:
    """On a thread with the precision and the client of `aside`."""
    with jax.default_device(own_device()):
        job = (pool := ThreadPoolExecutor(1)).submit(in_scope(work))
    pool.shutdown(wait=False)
    return job


def call_aside(function: Callable[..., Tree], like: Tree, *args: Tree) -> Tree:
    """A pure function's results, shaped `like` that tree, in the caller's precision.

    It is given NumPy arrays. Arguments that are not traced stay on the host, and keep
    their digits. No gradient flows through it.
    """
    leaves, tree = jax.tree.flatten(args)
    places = [i for i, x in enumerate(leaves) if is_traced(x)]
    known = {i: None if i in places else np.asarray(x) for i, x in enumerate(leaves)}
    shapes, results = jax.tree.flatten(like)
    types = [jax.dtypes.canonicalize_dtype(x.dtype) for x in shapes]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        given = known | dict(zip(places, arrays, strict=True))
        with aside():
            return jax.device_get(
                jax.tree.leaves(function(*tree.unflatten(given.values())))
            )

    if not places:
        return results.unflatten(jax.device_put(list(map(narrowed, run(), types))))
    ends = np.cumsum([0, *(x.size for x in shapes)]).tolist()
    operands = lax.stop_gradient([leaves[i] for i in places])
    flat = call_host(
        packed(run, jax.dtypes.canonicalize_dtype(float)),
        (ends[-1],),
        jnp.zeros(()),
        *operands,
    )
    pieces = zip(pairwise(ends), shapes, types, strict=True)
    return results.unflatten(
        flat[slice(*span)].reshape(x.shape).astype(dtype) for span, x, dtype in pieces
    )


def packed(
    run: Callable[..., list[np.ndarray]], dtype: Any
) -> Callable[..., np.ndarray]:
    """Join the results in one vector, and loop over the axes that `vmap` adds."""

    def each(zero: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        axes = np.broadcast_shapes(*(x.shape[: zero.ndim] for x in arrays))
        arrays = tuple(np.broadcast_to(x, axes + x.shape[zero.ndim :]) for x in arrays)
        found = (run(*(x[index] for x in arrays)) for index in np.ndindex(axes))
        return narrowed(np.array([np.concatenate(x, axis=None) for x in found]), dtype)

    return each


@np.errstate(over="ignore")
def narrowed(x: np.ndarray, dtype: Any) -> np.ndarray:
    """Round to an odd last bit, so that no draw lands on a bound such as 0 or 1."""
    near = np.array(x, dtype)
    if near.dtype != np.float32:
        return near
    is_off = (near != x) & np.isfinite(near) & (near.view(np.uint32) % 2 == 0)
    odd = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype(dtype))
    normal = np.copysign(np.maximum(np.abs(odd), np.finfo(dtype).tiny), odd)
    return np.where(is_off, normal, near)
