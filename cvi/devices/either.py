"""Array code that is NumPy on the host, and JAX inside a trace.

Step control is written once, with these. On the host it compiles nothing, and only
the model's density and its derivatives are programs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state
from scipy.linalg import get_blas_funcs

from cvi.devices.arrays import Tree

T = TypeVar("T")

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def on_host() -> bool:
    return get_opaque_trace_state() == _UNTRACED


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if on_host() else jnp, name)


xp = _Namespace()


def select(condition: Any, a: Tree, b: Tree) -> Tree:
    """`where` for two pytrees of one structure."""
    if on_host():
        return a if condition else b
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def either(condition: Any, a: Callable[[], T], b: Callable[[], T]) -> T:
    """The same, where the host need compute only one of them."""
    if on_host():
        return a() if condition else b()
    return select(condition, a(), b())


def while_loop(going: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    if not on_host():
        return lax.while_loop(going, body, carry)
    while going(carry):
        carry = body(carry)
    return carry


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
    return function if on_host() else jax.jit(function)


def blank(function: Callable[..., Tree], *args: Tree) -> Tree:
    """A stand-in for a result that a loop has yet to compute."""
    if on_host():
        return None
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))


def keys_of(bits: Any) -> Any:
    """A source of random numbers for each row of two words. A list has its sources."""
    if on_host() or isinstance(bits, list):
        return bits
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def normal(key: Any, shape: tuple[int, ...]) -> Any:
    if on_host():
        return np.random.default_rng(key).standard_normal(shape)
    return jax.random.normal(key, shape)


def eigh(matrix: Any) -> tuple[Any, Any]:
    """Of the symmetric part; NaN, and no error, if that is not finite."""
    if on_host() and not np.isfinite(matrix).all():
        return np.full(len(matrix), np.nan), np.full(matrix.shape, np.nan)
    return xp.linalg.eigh(matrix / 2 + matrix.T / 2)


def solve_lower(lower: Any, b: Any) -> Any:
    """L⁻¹ B, which is not finite if L is singular."""
    if on_host():
        return get_blas_funcs("trsm", (lower, b))(1.0, lower, b, lower=True)
    return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True)
