"""From m to η, by Newton's method on the convex function A(η) − η · m."""

from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

MAX_TRIALS = 500  # Steps and halvings; it ends the search where no member has this m.


class Convex(Protocol):
    """What the search needs of a family."""

    def log_partition(self, eta: Array) -> Array: ...
    def expectation(self, eta: Array) -> Array: ...
    def inverse_fisher_vector_product(self, eta: Array, v: Array) -> Array: ...
    def contains(self, eta: Array) -> Array: ...
    def _guess(self, m: Array) -> Array: ...


class Point(NamedTuple):
    """An iterate. Scalars keep a last axis of length one."""

    eta: Array
    value: Array
    direction: Array
    decrement: Array
    close: Array  # whether rounding may hide what is left to gain


Iterate = tuple[int, Point, Array, Array]


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, -1, keepdims=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def invert_expectation(family: Convex, m: Array) -> Array:
    """Solve ∇A(η) = m for each batch element; NaN where the search fails.

    A step is halved until it stays in the domain and descends. The search ends
    when the Newton decrement is tiny and has stopped falling.
    """
    eps = jnp.finfo(m.dtype).eps

    def evaluate(eta: Array) -> tuple[Point, Array]:
        residual = m - family.expectation(eta)
        direction = family.inverse_fisher_vector_product(eta, residual)
        value = family.log_partition(eta)[..., None] - _dot(eta, m)
        decrement = jnp.abs(_dot(residual, direction))
        close = decrement < eps**0.5 + eps * _dot(jnp.abs(eta), jnp.abs(m))
        return Point(eta, value, direction, decrement, close), residual

    def advance(state: Iterate) -> Iterate:
        count, point, step, done = state
        trial, residual = evaluate(point.eta + step * point.direction)
        # By convexity, a slope that still points onward also proves descent.
        descends = (trial.value < point.value) | (_dot(residual, point.direction) > 0)
        inside = family.contains(trial.eta)[..., None] & jnp.isfinite(trial.decrement)
        done |= point.close & inside & (trial.decrement >= point.decrement)
        accept = inside & (descends | point.close) & ~done
        point = jax.tree.map(partial(jnp.where, accept), trial, point)
        return count + 1, point, jnp.where(accept, 1.0, step / 2), done

    start, _ = evaluate(family._guess(m))
    hopeless = ~family.contains(start.eta)[..., None] | jnp.isnan(start.decrement)
    _, point, _, _ = jax.lax.while_loop(
        lambda state: (state[0] < MAX_TRIALS) & ~state[3].all(),
        advance,
        (0, start, jnp.ones_like(start.value), hopeless),
    )
    return jnp.where(point.close & ~hopeless, point.eta, jnp.nan)


@invert_expectation.defjvp
def _invert_expectation_jvp(
    family: Convex, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    eta = invert_expectation(family, *primals)
    return eta, family.inverse_fisher_vector_product(eta, *tangents)
