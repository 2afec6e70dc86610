"""Trace in float64 a model whose author runs it in float32.

Such a model may mix the two where JAX forbids it: in the carry of a loop, across the
branches of a `cond`, or in the result of a callback. It is then traced as its author
runs it, and every equation is widened.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from cvi.devices.arrays import Tree
from cvi.graph.primitives import CUSTOM_DERIVATIVES, nested
from cvi.graph.read.widening import NARROWER, Traced, jaxpr_of, retyped, run_wide

ROUNDED = 2**24, 2**64  # From where float32 skips integers, to beyond any timestamp.


def trace(function: Callable[..., Tree], *args: Tree) -> Traced:
    """Trace a function in the working precision."""
    if not jax.enable_x64.value:
        return jaxpr_of(function, *args)
    try:
        traced = jaxpr_of(function, *args)
    except TypeError as error:
        if not (traced := in_float32(function, *args)):
            raise
        refuse_rounded(traced.closed, error)
        return widen(traced, *args)
    mixed = any(map(narrows, nested(traced.closed.jaxpr.eqns)))
    if mixed and (narrow := in_float32(function, *args)):
        refuse_rounded(narrow.closed, "A custom derivative returns float32.")
        return widen(narrow, *args)
    return widen(traced, *args) if calls_back(traced.closed.jaxpr) else traced


def in_float32(function: Callable[..., Tree], *args: Tree) -> Traced | None:
    quietly = warnings.catch_warnings(action="ignore")
    with suppress(Exception), jax.enable_x64(False), quietly:
        return jaxpr_of(function, *retyped(args, NARROWER))
    return None


def widen(traced: Traced, *args: Tree) -> Traced:
    def function(*xs: Tree) -> Tree:
        results = run_wide(traced.closed, *jax.tree.leaves(xs))
        return jax.tree.structure(traced.shapes).unflatten(results)

    return jaxpr_of(function, *args)


def has_float32(variables: Sequence[Any]) -> bool:
    return any(var.aval.dtype == np.float32 for var in variables)


def narrows(eqn: JaxprEqn) -> bool:
    """Whether a custom rule, which is traced later, would mix the two precisions."""
    custom = eqn.primitive.name in CUSTOM_DERIVATIVES and has_float32(eqn.outvars)
    return custom and any(getattr(x.aval, "dtype", None) == "f8" for x in eqn.invars)


def calls_back(jaxpr: Jaxpr, in_branch: bool = False) -> bool:
    """Whether Python computes a result; in a branch, Equinox only raises errors."""
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, jaxprs_in_params(eqn.params)
        if name == "pure_callback" and (not in_branch or has_float32(eqn.outvars)):
            return True
        if any(calls_back(x, in_branch or name == "cond") for x in inner):
            return True
    return False


def refuse_rounded(closed: ClosedJaxpr, cause: Exception | str) -> None:
    """Refuse an offset that float32 has rounded, since the data keep their digits."""
    captured = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    for eqn in nested(closed.jaxpr.eqns):
        for x in eqn.invars if eqn.primitive.name in ("add", "sub") else ():
            value = x.val if isinstance(x, Literal) else captured.get(x)
            if value is not None and has_float32([x]):
                size = np.abs(np.asarray(value))
                if np.any((size > ROUNDED[0]) & (size < ROUNDED[1])):
                    raise ValueError(
                        "The model can only be traced in float32, which rounds its "
                        f"constant {size.max():.9g}. Pass that constant as an "
                        f"argument, or remove the 32-bit type behind this: {cause}"
                    )
