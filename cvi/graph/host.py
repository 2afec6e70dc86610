"""Compute nodes with NumPy where their equations are simple, so nothing is compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cvi.devices.sharded import fetch, from_shards
from cvi.graph.expression import Equation, Known, Node, ancestry, evaluate

# The primitives without parameters that matter, and their equals in NumPy.
NUMPY_EQUALS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "div": np.divide,  # The cast of an integer result truncates it, as JAX does.
    "eq": np.equal,
    "exp": np.exp,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "sqrt": np.sqrt,
    "sub": np.subtract,
}


def broadcast_in_dim(e: Equation, x: np.ndarray) -> np.ndarray:
    shape, kept = e.outputs[0].shape, e.params["broadcast_dimensions"]
    added = tuple(axis for axis in range(len(shape)) if axis not in kept)
    return np.broadcast_to(np.expand_dims(x, added), shape)


def iota(e: Equation) -> np.ndarray:
    return np.indices(e.outputs[0].shape, sparse=True)[e.params["dimension"]]


def static_slice(e: Equation, x: np.ndarray) -> np.ndarray:
    starts, limits = e.params["start_indices"], e.params["limit_indices"]
    return x[tuple(map(slice, starts, limits, e.params["strides"] or [1] * x.ndim))]


# Each takes an equation and its operands.
HOST_RULES: dict[str, Callable[..., np.ndarray]] = {
    **{name: lambda e, *xs: NUMPY_EQUALS[e.name](*xs) for name in NUMPY_EQUALS},
    "broadcast_in_dim": broadcast_in_dim,
    "concatenate": lambda e, *xs: np.concatenate(xs, e.params["dimension"]),
    "integer_pow": lambda e, x: x ** e.params["y"],
    "iota": iota,
    "reduce_and": lambda e, x: np.all(x, tuple(e.params["axes"])),
    "reduce_sum": lambda e, x: np.sum(x, tuple(e.params["axes"])),
    "reshape": lambda e, x: x.transpose(
        e.params["dimensions"] or range(x.ndim)
    ).reshape(e.outputs[0].shape),
    "slice": static_slice,
    "squeeze": lambda e, x: x.reshape(e.outputs[0].shape),
    "transpose": lambda e, x: x.transpose(e.params["permutation"]),
}


def compute(wanted: Sequence[Node], known: Known) -> list[np.ndarray]:
    """Compute nodes on the host; those that NumPy cannot share one compiled program."""
    values = dict(known)

    def read(node: Node) -> np.ndarray:
        return np.asarray(values[node] if node.constant is None else node.constant)

    def ready(node: Node) -> bool:
        return node in values or node.constant is not None

    with np.errstate(all="ignore"):
        for e in ancestry(wanted, known):
            if e.name in HOST_RULES and all(map(ready, e.inputs)):
                node, result = e.outputs[0], HOST_RULES[e.name](e, *map(read, e.inputs))
                result = np.asarray(result, node.aval.dtype)
                values[node] = np.broadcast_to(result, node.shape)
    if rest := tuple(node for node in wanted if not ready(node)):
        results = fetch(compile_nodes(rest, tuple(known))(*known.values()))
        values.update(zip(rest, results, strict=True))
    return [read(node) for node in wanted]


def compile_nodes(
    wanted: tuple[Node, ...], inputs: tuple[Node, ...]
) -> Callable[..., Any]:
    """A program from `inputs` to `wanted`, the same one at every call."""

    def program(*arrays: Any) -> tuple[jax.Array, ...]:
        return evaluate(
            wanted, dict(zip(inputs, map(from_shards, arrays), strict=True))
        )

    return wanted[0].memo.setdefault((compile_nodes, wanted, inputs), jax.jit(program))
