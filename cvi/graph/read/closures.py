"""Recover the float64 of arrays that a model captures.

While a float32 program holds a NumPy array, JAX answers every later use of that
object with the rounded copy, even in float64. A new view of it is read afresh.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

import jax
import numpy as np

from cvi.devices.arrays import afresh
from cvi.graph.model import Data
from cvi.graph.read.arguments import ModelFunction

DEPTH = 4  # Of the functions and dictionaries searched, which may hold themselves.


def may_be_rounded(data: Data) -> bool:
    """Whether any NumPy array is narrower than the working precision."""
    wide = jax.dtypes.canonicalize_dtype(float) == np.float64
    return wide and any(
        isinstance(x, np.ndarray) and x.dtype == np.float32 for x in data
    )


def with_new_views(model: ModelFunction) -> ModelFunction:
    """Copy a function, with new views of the arrays in its closure and its module."""
    original = getattr(getattr(model, "func", model), "__globals__", {})
    module: dict[str, Any] = {}

    def renew(x: Any, depth: int) -> Any:
        inner = partial(renew, depth=depth - 1)
        if type(x) is np.ndarray:
            return afresh(x)
        if depth and type(x) is dict:
            return {key: inner(item) for key, item in x.items()}
        if depth and type(x) is partial:
            return partial(inner(x.func), *map(inner, x.args), **inner(x.keywords))
        if depth and type(x) is FunctionType and x.__globals__ is original:
            defaults = tuple(map(inner, x.__defaults__ or ()))
            cells = tuple(renew_cell(cell, inner) for cell in x.__closure__ or ())
            copy = FunctionType(x.__code__, module, x.__name__, defaults, cells)
            copy.__kwdefaults__ = inner(x.__kwdefaults__)
            return copy
        return x

    module.update({name: renew(x, 2) for name, x in original.items()})
    return renew(model, DEPTH)


def renew_cell(cell: CellType, renew: Callable[[Any], Any]) -> CellType:
    with suppress(ValueError):  # The cell is still empty.
        return CellType(renew(cell.cell_contents))
    return cell
