"""Reduce a traced computation to a value that is equal for equal computations."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from cvi.graph.primitives import CUSTOM_DERIVATIVES, pullback, pullback_avals


def structure(jaxpr: Jaxpr, rules: bool = True) -> tuple[Hashable, ...]:
    """Reduce a jaxpr, less the arrays it captures; `rules` adds custom derivatives."""
    names: dict = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return names[atom]

    steps: list[Hashable] = [tuple(var.aval for var in names)]
    for eqn in jaxpr.eqns:
        params: Any = eqn.params
        if eqn.primitive.name in CUSTOM_DERIVATIVES:
            # The rule itself is a fresh closure in every trace.
            params = [params["call_jaxpr"], derivative(eqn) if rules else None]
        inputs = map(name, eqn.invars)
        steps.append((eqn.primitive, *inputs, fingerprint(params, rules)))
        names.update({var: (len(steps), i) for i, var in enumerate(eqn.outvars)})
    return (*steps, *map(name, jaxpr.outvars))


def fingerprint(x: Any, rules: bool) -> Hashable:
    """Reduce a parameter of an equation."""
    if isinstance(x, ClosedJaxpr):  # In newer JAX, every jaxpr is one.
        return structure(x.jaxpr, rules), fingerprint(x.consts, rules)
    if isinstance(x, Jaxpr):
        return structure(x, rules)
    if isinstance(x, dict):
        return fingerprint(list(x.items()), rules)
    if isinstance(x, list | tuple):
        return tuple(fingerprint(item, rules) for item in x)
    if isinstance(x, np.ndarray | jax.Array):
        return np.asarray(x).tobytes()
    return x if isinstance(x, Hashable) else repr(x)


def derivative(eqn: JaxprEqn) -> Hashable:
    """Reduce a custom rule to the pullback that it gives."""
    try:
        closed = jax.make_jaxpr(partial(pullback, eqn))(*pullback_avals(eqn))
    except jax.errors.UnexpectedTracerError:
        raise  # The rule closes over an argument, which must then be concrete.
    except Exception as error:
        return type(error)  # It may never be asked for a derivative in every input.
    return fingerprint(closed, rules=False)
