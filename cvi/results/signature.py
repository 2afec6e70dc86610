"""Recognise a model without its data, by tracing it on blank arguments."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cvi.graph.model import Data, Model
from cvi.graph.read.arguments import (
    Arguments,
    as_array,
    is_data,
    is_frame,
    is_numeric,
    splits,
)
from cvi.graph.read.reader import read_with
from cvi.results.outline import outline_of
from cvi.results.vectorise import copies

Sites = dict[str, tuple[str, str, tuple[int, ...]]]  # Role, distribution and shape.


@dataclass(frozen=True)
class Blank:
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class BlankFrame:
    """A data frame without its values."""

    columns: dict[Any, Blank]


@dataclass(frozen=True)
class Signature:
    """Blank arguments, and a description of each site that they give."""

    arguments: Arguments
    sites: Sites


def sign(function: Callable[..., Any], arguments: Arguments) -> Signature | None:
    """None if an argument is an arbitrary object, or the model fails on blanks."""
    try:
        blanks = blank(arguments)
        return Signature(blanks, sites_of(function, blanks))
    except Exception:
        return None


def blank(x: Any) -> Any:
    if x is None or type(x) in (bool, int, str):
        return x
    if type(x) is dict:
        return {key: blank(item) for key, item in x.items()}
    if type(x) is tuple or (type(x) is list and not is_data(x)):
        return type(x)(map(blank, x))
    if is_frame(x):
        numeric = [key for key in x.columns if is_numeric(as_array(x[key]))]
        return BlankFrame({key: blank(x[key]) for key in numeric})
    array = as_array(x)
    dtype = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}[array.dtype.kind]
    if array.ndim == 0 and dtype != "float64":
        return array.item()  # A size or a flag.
    return Blank(array.shape, dtype)


def with_zeros(blanks: Any) -> Any:
    def zeros(x: Any) -> Any:
        if isinstance(x, BlankFrame):
            return importlib.import_module("pandas").DataFrame(with_zeros(x.columns))
        return np.zeros(x.shape, x.dtype) if isinstance(x, Blank) else x

    return jax.tree.map(zeros, blanks)


def sites_of(function: Callable[..., Any], blanks: Arguments) -> Sites:
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        outline = outline_of(function, with_zeros(blanks))
    return {name: (x.role, x.kind, x.shape) for name, x in outline.items()}


def verify(function: Callable[..., Any], signature: Signature) -> None:
    """Refuse a model whose sites are not those of the signature."""
    try:
        sites = sites_of(function, signature.arguments)
    except Exception as error:
        raise ValueError(
            "This is not the model that was fitted: on arguments shaped like the "
            f"fit's, it raises {error!r}."
        ) from error

    def described(site: tuple | None) -> str:
        return (
            "{} {} of shape {}".format(*site).replace("  ", " ") if site else "absent"
        )

    for name in signature.sites | sites:
        if (then := signature.sites.get(name)) != (now := sites.get(name)):
            raise ValueError(
                f"This is not the model that was fitted: site {name!r} was "
                f"{described(then)}, and is now {described(now)}."
            )


def retrace(
    function: Callable[..., Any], blanks: Arguments
) -> tuple[Model | None, Data]:
    """The model's graph, with None for each argument; no graph if it needs values."""
    with jax.enable_x64(True):
        arrays, merge = next(splits(with_zeros(blanks)))
        try:
            reading = read_with(function, arrays, merge)
        except Exception:
            return None, []
        # While a captured array is held as traced, JAX goes on reading it in 64 bits.
        captured = copies(list(reading.data[len(arrays) :]))
        return reading.build(), [None] * len(arrays) + captured
