"""The forward algorithm, and draws of the states that it sums over.

A window of steps has W joint states, and one step has S. Trailing axes are a batch, and
any array may have length one where it is constant. The gradient of the log sum in each
term is its forward-backward statistic.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cvi.devices.arrays import Tree


class Chain(NamedTuple):
    """Log potentials."""

    first: Array  # (W, ...)
    pair: Array  # (steps, W, S, ...): of a later step, with the window before it.
    single: Array  # (steps, S, ...), and never compact.


def log_sum(x: Array) -> Array:
    """Over the first axis, of finite numbers."""
    top = lax.stop_gradient(x.max(axis=0))
    return top + jnp.log(jnp.exp(x - top).sum(axis=0))


def choose(logs: Array, uniform: Array) -> Array:
    """Draw along the first axis."""
    mass = jnp.cumsum(jnp.exp(logs - logs.max(axis=0)), axis=0)
    return jnp.sum(mass[:-1] <= uniform * mass[-1], axis=0)


def filtered(
    chain: Chain, note: Callable[[Array, Array], Tree], extras: Tree
) -> tuple[Array, Tree]:
    """The log potential of the last window, and a note on each step.

    A note is of the potentials by the oldest step's state and the window after it.
    """
    steady, (_, states, *batch) = len(chain.pair) == 1, chain.single.shape

    def step(alpha: Array, now: tuple) -> tuple[Array, Tree]:
        pair, single, extra = now
        joint = alpha[:, None] + (chain.pair[0] if steady else pair)
        joint = joint.reshape(states, -1, *batch)
        alpha = log_sum(joint).reshape(-1, states, *batch) + single
        return alpha.reshape(-1, *batch), note(joint, extra)

    first = jnp.broadcast_to(chain.first, (len(chain.first), *batch))
    return lax.scan(step, first, (None if steady else chain.pair, chain.single, extras))


def log_total(chain: Chain) -> Array:
    return log_sum(filtered(chain, lambda *_: None, None)[0])


def draw_path(chain: Chain, uniforms: Array) -> tuple[Array, Array]:
    """Draw the states of the steps that leave the window, and then its last state."""
    states = chain.single.shape[1]
    alpha, oldest = filtered(chain, choose, uniforms[1:])
    rest = len(alpha) // states

    def back(window: Array, choices: Array) -> tuple[Array, Array]:
        state = jnp.take_along_axis(choices, window[None], 0, mode="clip")[0]
        return state * rest + window // states, state

    last = choose(alpha, uniforms[0])
    return lax.scan(back, last, oldest, reverse=True)[1], last
