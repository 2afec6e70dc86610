"""Calls the host's factorisation from a compiled program, under vmap and autodiff."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.devices.callback import call_host
from cvi.linalg.sparse.elimination import Elimination, Factorised, factorised

Method = Callable[..., np.ndarray]  # Of `Factorised`.


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_det(elimination: Elimination, entries: Array) -> Array:
    return call(Factorised.log_det, 1, elimination, entries)[0]


@log_det.defjvp
def _log_det_jvp(elimination: Elimination, primals: tuple, tangents: tuple) -> tuple:
    return log_det(elimination, *primals), selected(elimination, *primals) @ tangents[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def selected(elimination: Elimination, entries: Array) -> Array:
    """P⁻¹ at each entry."""
    return call(Factorised.selected, len(entries), elimination, entries)


@selected.defjvp
def _selected_jvp(elimination: Elimination, primals: tuple, tangents: tuple) -> tuple:
    change = Factorised.selected_change
    tangent = linear(change, change, elimination, *primals, *tangents)
    return selected(elimination, *primals), tangent


def locate(elimination: Elimination, index: Array) -> Array:
    """The entry of each pair of latents in a row."""
    return call_host(elimination.locate, (*index.shape, index.shape[-1]), index)


def linear(
    method: Method,
    transpose: Method,
    elimination: Elimination,
    entries: Array,
    x: Array,
    inverse: Callable[[Array], Array] | None = None,
) -> Array:
    """A linear map of x. Its derivative in the entries is NaN, without its inverse."""

    def by(method: Method) -> Callable[..., Array]:
        return lambda _, x: call(method, len(x), elimination, entries, x)

    inverse = inverse or (lambda x: jnp.nan * entries[0] * x)
    symmetric, x = method is transpose, jnp.asarray(x, entries.dtype)
    return lax.custom_linear_solve(inverse, x, by(method), by(transpose), symmetric)


def call(
    method: Method, length: int, elimination: Elimination, *arrays: Array
) -> Array:
    """A vector of this length, from a matrix's entries and the method's argument."""
    return call_host(partial(_mapped, method, length, elimination), (length,), *arrays)


@np.errstate(all="ignore")
def _mapped(
    method: Method,
    length: int,
    elimination: Elimination,
    entries: np.ndarray,
    *arguments: np.ndarray,
) -> np.ndarray:
    """Over leading axes that broadcast. Vectors that share a matrix go in one call."""
    matrices = entries.shape[:-1]
    shape = np.broadcast_shapes(matrices, *(x.shape[:-1] for x in arguments))
    arguments = tuple(np.broadcast_to(x, (*shape, x.shape[-1])) for x in arguments)
    result = np.full((*shape, length), np.nan, entries.dtype)
    for place in np.ndindex(matrices):
        pairs = zip(place, matrices, strict=True)
        own = tuple(i if count > 1 else slice(None) for i, count in pairs)
        if found := factorised(elimination, entries[place]):
            vectors = (x[own].reshape(-1, x.shape[-1]) for x in arguments)
            result[own] = np.reshape(method(found, *vectors), result[own].shape)
    return result
