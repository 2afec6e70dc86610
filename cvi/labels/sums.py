"""Carry out an order: sum over the labels, or draw them."""

import math
from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.labels import forward, scaled
from cvi.labels.collect import collect
from cvi.labels.forward import Chain, choose, log_sum
from cvi.labels.order import Order, Piece, Sum
from cvi.labels.tables import Scope, looked_up, possible


def flattened(x: Array, *groups: tuple[int, ...]) -> Array:
    """Merge each group of leading axes into one, of length one if all of them are."""
    shape, merged = [], []
    for group in groups:
        varies = math.prod(x.shape[len(shape) : len(shape) + len(group)]) > 1
        shape += group if varies else (1,) * len(group)
        merged.append(math.prod(group) if varies else 1)
    rest = x.shape[len(shape) :]
    return jnp.broadcast_to(x, (*shape, *rest)).reshape(*merged, *rest)


def potentials(own: Sum, scopes: Sequence[Scope], tables: Sequence[Array]) -> Chain:
    """With a batch of the neighbours' joint states, by unit."""
    (length, units, _), window = own.entries.shape, own.lanes * own.window
    beside, states = math.prod(own.beside), math.prod(own.lanes)

    def total(pieces: Sequence[Piece], steps: int, *groups: tuple[int, ...]) -> Array:
        rank = len(own.beside) + sum(map(len, groups))
        terms = [
            collect(x, scopes[x.table], tables[x.table], rank, (steps, units))
            for x in pieces
        ] or [jnp.zeros((1,) * (rank + 2))]
        found = flattened(reduce(jnp.add, terms), own.beside, *groups)
        return jnp.moveaxis(found, (-2, 0), (0, -2))

    def looks_back(piece: Piece) -> bool:
        return any(0 <= axis - len(own.beside) < len(window) for axis in piece.axes)

    steps = length - own.window
    first = total(own.first, 1, window)[0]
    pair, single = (
        total([x for x in own.later if looks_back(x) == back], steps, window, own.lanes)
        for back in (True, False)
    )
    return Chain(
        jnp.broadcast_to(first, (math.prod(window), *first.shape[1:])),
        jnp.broadcast_to(pair, (len(pair), pair.shape[1], states, *pair.shape[3:])),
        jnp.broadcast_to(single[:, 0], (steps, states, beside, units)),
    )


def summed(own: Sum, chain: Chain) -> Array:
    """The new table."""
    along = scaled if own.scaled else forward
    found = along.log_total(chain) if own.is_chain else log_sum(chain.first)
    found = jnp.broadcast_to(found, (math.prod(own.beside), found.shape[-1]))
    return found.reshape(*own.beside, -1)


def eliminate(order: Order, tables: Sequence[Array]) -> tuple[list[Array], list[Chain]]:
    """Add a table for each sum, and give its potentials."""
    tables, chains = list(tables), []
    for own in order.sums:
        chains.append(potentials(own, order.scopes, tables))
        tables.append(summed(own, chains[-1]))
    return tables, chains


def scalable(order: Order, tables: Sequence[Array]) -> dict[int, Array]:
    """Of the sums that `scaled` suits by their shapes, whether it suits their moves."""
    chains = enumerate(eliminate(order, tables)[1])
    return {i: jnp.ptp(x.pair) < scaled.RAREST for i, x in chains if scaled.suits(x)}


def log_marginal(order: Order, tables: Sequence[Array]) -> list[Array]:
    """The density with its labels summed out, as arrays of independent rows."""
    tables, found = eliminate(order, tables)[0], []
    for table, rows in order.left:
        scope, x = order.scopes[table], tables[table]
        if scope.counts:
            x = looked_up(scope, x, jnp.zeros(1, int)).ravel()[rows]
        found.append(possible(jnp.broadcast_to(x, rows.shape)))
    return found


def draw_states(order: Order, tables: Sequence[Array], uniforms: Array) -> Array:
    """Draw every entry's state, last sum first, from one uniform for each entry."""
    found = jnp.zeros(len(uniforms), int)
    pairs = zip(order.sums, eliminate(order, tables)[1], strict=True)
    for own, chain in reversed(list(pairs)):
        if own.beside:
            around = tuple(found[own.neighbours.T])
            chain = given(chain, jnp.ravel_multi_index(around, own.beside, "clip"))
        noise = uniforms[own.entries[own.window - 1 :, None, :, 0]]
        if own.is_chain:
            path, last = (scaled if own.scaled else forward).draw_path(chain, noise)
        else:
            path, last = None, choose(chain.first, noise[0])
        window = digits(last[0], own.lanes * own.window)
        states = window.reshape(len(window), own.window, -1).swapaxes(0, 1)
        if path is not None:
            states = jnp.concatenate([digits(path[:, 0], own.lanes), states])
        found = placed(found, own.entries.ravel(), states.ravel())
    return found


def given(chain: Chain, around: Array) -> Chain:
    """Keep one state of each unit's neighbours."""

    def kept(x: Array) -> Array:
        chosen = jnp.arange(x.shape[-2])[:, None] == around
        return x if len(chosen) == 1 else jnp.where(chosen, x, 0).sum(-2, keepdims=True)

    return Chain(*map(kept, chain))


def digits(joint: Array, counts: tuple[int, ...]) -> Array:
    """The states of several labels, along a new last axis."""
    if len(counts) == 1:
        return joint[..., None]
    return jnp.stack(jnp.unravel_index(joint, counts), axis=-1)


def placed(found: Array, entries: np.ndarray, states: Array) -> Array:
    if np.all(np.diff(entries) == 1):
        return found.at[entries[0] : entries[-1] + 1].set(states)
    return found.at[entries].set(states)
