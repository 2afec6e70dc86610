"""Forward-backward on probabilities, for a long chain whose every move is possible.

It takes a quarter of the time of logarithms. Whatever it rounds to zero is less than
10⁻³⁰⁰ of the next step's probabilities, which is why no move may be far rarer.
"""

import itertools
import operator
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from cvi.labels.forward import Chain

MOST_STATES = 12  # Sums over them are unrolled.
LEAST_CELLS = 2000  # Steps times units. With fewer, the time is all compilation.
RAREST = 100.0  # The nats between two moves, at an ordinary θ, that leave room for any.


def suits(chain: Chain) -> bool:
    """By its shapes. Its moves must also span less than `RAREST`."""
    steps, window, states = chain.pair.shape[:3]
    long = chain.single.size >= LEAST_CELLS * states
    return long and steps == 1 and window == states <= MOST_STATES


def across(x: Array, axis: int = 0, join: Callable = operator.add) -> Array:
    """XLA reduces a short axis slowly, and cannot then compile a loop as one piece."""
    return reduce(join, jnp.unstack(x, axis=axis))


def scaled(logs: Array, axis: int) -> tuple[Array, Array]:
    top = across(logs, axis, jnp.maximum)
    return jnp.exp(logs - jnp.expand_dims(top, axis)), top


def predicted(
    moves: Array, start: Array, seen: Array, reverse: bool
) -> tuple[Array, Array]:
    """At each step, the states' probabilities given the steps on one side of it.

    With them comes the probability of what was seen there.
    """

    def step(before: Array, now: Array) -> tuple[Array, tuple[Array, Array]]:
        found = across(before[:, None] * moves) / across(before)
        return found * now, (found, across(found * now))

    start = jnp.broadcast_to(start, seen.shape[1:])
    return lax.scan(step, start, seen, reverse=reverse)[1]


def forward(chain: Chain) -> tuple[Array, tuple[Array, ...]]:
    (start, first), (seen, tops) = scaled(chain.first, 0), scaled(chain.single, 1)
    top = chain.pair[0].max(axis=(0, 1))
    moves = jnp.exp(chain.pair[0] - top)
    ahead, chances = predicted(moves, start, seen, reverse=False)
    steps = jnp.log(chances) + tops + top
    total = jnp.log(across(start)) + first + steps.sum(axis=0)
    return total, (start, moves, seen, ahead)


def delayed(start: Array, after: Array) -> Array:
    return jnp.concatenate([jnp.broadcast_to(start, after[:1].shape), after[:-1]])


@sequential_vmap
def with_statistics(chain: Chain) -> tuple[Array, Chain]:
    """The log total, and each potential's expected count."""
    total, (start, moves, seen, ahead) = forward(chain)
    behind = predicted(moves.swapaxes(0, 1), seen[-1], seen[:-1], reverse=True)[0]
    after, later = ahead * seen, jnp.concatenate([behind * seen[:-1], seen[-1:]])
    later /= across(ahead * later, 1)[:, None]
    before = delayed(start, after)
    before /= across(before, 1)[:, None]
    pair = moves * jnp.einsum("ti...,tj...->ij...", before, later)
    first = before[0] * across(moves * later[0], 1)
    return total, Chain(first, pair[None], ahead * later)


@jax.custom_jvp
def log_total(chain: Chain) -> Array:
    return sequential_vmap(lambda x: forward(x)[0])(chain)


@log_total.defjvp
def by_statistics(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    total, counts = with_statistics(*primals)
    terms = map(operator.mul, counts, *tangents)
    return total, reduce(
        operator.add, (x.reshape(-1, *total.shape).sum(0) for x in terms)
    )


@sequential_vmap
def draw_path(chain: Chain, uniforms: Array) -> tuple[Array, Array]:
    """As `forward.draw_path`."""
    start, moves, seen, ahead = forward(chain)[1]
    after = ahead * seen
    choices = choose(
        delayed(start, after)[:, :, None] * moves, uniforms[1:, None], axis=1
    )
    last = choose(after[-1], uniforms[0], axis=0)

    def back(later: Array, own: Array) -> tuple[Array, Array]:
        state = lax.select_n(later, *own)
        return state, state

    return lax.scan(back, last, choices, reverse=True)[1], last


def choose(odds: Array, uniform: Array, axis: int) -> Array:
    *sums, total = itertools.accumulate(jnp.unstack(odds, axis=axis))
    below = (jnp.int32(x <= uniform * total) for x in sums)
    return sum(below, jnp.zeros(total.shape, jnp.int32))
