"""Call NumPy code from a compiled program.

`jax.pure_callback` first copies its arguments to a device, by threads that programs
may all hold. With one core, or one fit for each core, it then waits for ever.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

# Results return as 32-bit words. The call runs on a thread of XLA's, where the float64
# of `working` is not in force, and JAX would round them there.
WORD = np.dtype(np.uint32)

_call = Primitive("host_call")


def call_host(
    function: Callable[..., np.ndarray], shape: tuple[int, ...], *arrays: Array
) -> Array:
    """A pure function's result, which has this shape and the first array's type.

    Under `vmap` every array gains a leading axis, of length one if it is not mapped.
    """
    dtype = arrays[0].dtype
    words = (*shape, dtype.itemsize // WORD.itemsize)
    found = _call.bind(*arrays, function=function, shape=words)
    return lax.bitcast_convert_type(found, dtype).reshape(shape)


@_call.def_impl
def _eagerly(*arrays: Array, **parameters: Any) -> Array:
    return jnp.asarray(_run(*map(np.asarray, arrays), **parameters)[0])


@_call.def_abstract_eval
def _abstractly(*_: Any, function: Callable, shape: tuple[int, ...]) -> Any:
    return jax.core.ShapedArray(shape, WORD)


def _run(*arrays: np.ndarray, function: Callable, shape: tuple[int, ...]) -> tuple:
    found = np.ascontiguousarray(function(*arrays), arrays[0].dtype)
    return (found.view(WORD).reshape(shape),)


def _lower(context: Any, *operands: Any, **parameters: Any) -> Sequence[Any]:
    run, types = partial(_run, **parameters), (context.avals_in, context.avals_out)
    return mlir.emit_python_callback(
        context, run, None, operands, *types, has_side_effect=False, returns_token=False
    )[0]


def _map(
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    *,
    function: Callable,
    shape: tuple,
) -> tuple[Array, int]:
    pairs = zip(arrays, axes, strict=True)
    arrays = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs
    ]
    shape = (max(map(len, arrays)), *shape)
    return _call.bind(*arrays, function=function, shape=shape), 0


mlir.register_lowering(_call, _lower, cacheable=False)
batching.primitive_batchers[_call] = _map
