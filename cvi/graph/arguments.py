"""Separate a model's arguments into arrays and everything else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Split = tuple[list[Any], Callable[[Sequence[Any]], Arguments]]


def clean(x: Any) -> Any:
    """Copy numeric data into a NumPy array of the working precision."""
    if isinstance(x, jax.core.Tracer) or not is_data(x):
        return x
    array = np.asarray(x)
    if array.dtype.kind not in "biuf":
        return x
    if array.ndim == 0 and array.dtype.kind != "f":
        return array.item()  # Sizes and flags must stay concrete.
    widest = {"b": bool, "f": float}.get(array.dtype.kind, int)
    return array.astype(jax.dtypes.canonicalize_dtype(widest))


def is_data(x: Any) -> bool:
    if isinstance(x, list):
        return bool(x) and all(isinstance(item, int | float | np.number) for item in x)
    if isinstance(x, jax.Array):
        return not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return isinstance(x, float) or hasattr(x, "__array__")


def splits(arguments: Arguments) -> Iterator[Split]:
    """Yield ways to call a model, from the most abstract to the arguments as given.

    Each is the arrays to trace, and a function that puts them back in place.
    """
    leaves, tree = jax.tree.flatten(arguments, is_leaf=is_data)
    leaves = [clean(leaf) for leaf in leaves]
    places = [
        place
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind in "biuf"
    ]

    def merge(arrays: Sequence[Any]) -> Arguments:
        replaced = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
        return tree.unflatten(replaced.values())

    yield [leaves[place] for place in places], merge
    yield [], lambda _: tree.unflatten(leaves)
    yield [], lambda _: arguments
