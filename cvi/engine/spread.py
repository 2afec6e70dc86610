"""Run the step and the maps on sharded data, with each row's state beside its row."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.joint import OUTER
from cvi.devices.arrays import Tree
from cvi.devices.compile import jit
from cvi.devices.sharded import (
    everywhere,
    from_shards,
    is_sharded,
    replicate,
    shard,
    to_shards,
)
from cvi.engine.control import State
from cvi.engine.step import Engine, Info
from cvi.engine.sweep import Drawn


class SpreadPass:
    """A compiled pass, for data of so many rows on a mesh."""

    def __init__(self, engine: Engine, mesh: Mesh, rows: int) -> None:
        def sharded_pass(inputs: Inputs, state: State, *rest: Any) -> Tree:
            state, info = engine.one_pass(inputs, unpack_all(state), *rest)
            state = State(*(arrange(x, mesh, rows, to_shards, whole) for x in state))
            return state, whole(info, mesh)

        self.program, self.mesh, self.rows = jit(sharded_pass), mesh, rows
        self.engine = engine

    def place(self, state: State) -> State:
        return State(
            *(arrange(x, self.mesh, self.rows, shard, replicated) for x in state)
        )

    def __call__(
        self, inputs: Inputs, state: State, bits: Any, step_size: float
    ) -> tuple[State, Info]:
        if self.engine.hosted:  # So a key gives the fit that it gives on one device.
            pairs = zip(self.engine.blocks, bits, strict=True)
            bits = [Drawn(x.noise(key, False), x.noise(key, True)) for x, key in pairs]
        return self.program(inputs, self.place(state), bits, step_size)


def spread_jit(
    mesh: Mesh, rows: int, function: Callable[..., Any], calls: float
) -> Callable[..., Any]:
    """Compile a function of the inputs and q, whose results every process gets."""

    def sharded(inputs: Inputs, q: Q, *rest: Any) -> Tree:
        return function(inputs, unpack_all(q), *rest)

    program = jit(sharded, calls, out_shardings=everywhere(mesh))
    # Waiting keeps the collectives of two calls from holding each other up.
    return lambda inputs, q, *rest: jax.block_until_ready(
        program(inputs, arrange(q, mesh, rows, shard, replicated), *rest)
    )


def arrange(
    by_block: Tree, mesh: Mesh, rows: int, local: Callable, shared: Callable
) -> dict[str, Any]:
    """Apply `local` to the arrays that run along the rows, and `shared` to the rest."""

    def one(path: tuple, x: Tree) -> Tree:
        if is_sharded(x):
            return x
        along = np.ndim(x) and len(x) and len(x) % rows == 0
        choice = local if along and path[0].key not in (OUTER, PARAMS) else shared
        return choice(x, mesh)

    return jax.tree.map_with_path(one, dict(by_block), is_leaf=is_sharded)


def whole(tree: Tree, mesh: Mesh) -> Tree:
    return lax.with_sharding_constraint(tree, everywhere(mesh))


def replicated(x: Tree, mesh: Mesh) -> Tree:
    return x if getattr(x, "sharding", None) == everywhere(mesh) else replicate(x, mesh)


def unpack_all(tree: Tree) -> Tree:
    return jax.tree.map(from_shards, tree, is_leaf=is_sharded)
