"""Run a small JAX function once, in NumPy: compiling it would take ten times as long.

A primitive that has no NumPy rule is compiled alone, and kept for the next model.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from cvi.graph.primitives import CALLS, scan_layout
from models.generated.primitives import RULES

compiling: ContextVar[bool] = ContextVar("compiling", default=False)
cheap_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@contextmanager
def compiled() -> Generator[None]:
    """Let XLA run everything."""
    token = compiling.set(True)
    try:
        yield
    finally:
        compiling.reset(token)


def run(function: Callable[..., Any], *args: Any) -> Any:
    """Call a traceable function, and return NumPy arrays."""
    if compiling.get():
        return jax.device_get(cheap_jit(function)(*args))
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    live, _ = dce_jaxpr(closed.jaxpr, True, instantiate=True)
    with np.errstate(all="ignore"):
        results = interpret(live, jax.tree.leaves(args), closed.consts)
    return jax.tree.structure(shapes).unflatten(results)


def interpret(jaxpr: Any, inputs: Sequence[Any], consts: Any = None) -> list[Any]:
    consts = getattr(jaxpr, "consts", ()) if consts is None else consts
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        x = atom.val if isinstance(atom, Literal) else values[atom]
        return x if is_key(atom.aval) else np.asarray(x, atom.aval.dtype)

    for eqn in jaxpr.eqns:
        results = apply(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def is_key(x: Any) -> bool:
    return not isinstance(x.dtype, np.dtype)


def apply(eqn: JaxprEqn, xs: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return interpret(params[CALLS[name]], xs)
    if name == "cond":
        return interpret(params["branches"][xs[0]], xs[1:])
    if name == "while":
        return repeat(xs, **params)
    if name == "scan" and params["length"]:
        return scan(xs, params)
    if name == "custom_linear_solve":
        sizes = params["const_lengths"]
        consts = xs[sizes.matvec + sizes.vecmat :][: sizes.solve]
        return interpret(params["jaxprs"].solve, consts + xs[sum(sizes) :])
    if name in RULES and not any(map(is_key, xs)):
        shape = eqn.outvars[0].aval.shape
        return [np.broadcast_to(RULES[name](*xs, **params), shape)]
    results = alone(eqn.primitive, tuple(params.items()))(*xs)
    return results if eqn.primitive.multiple_results else [results]


@lru_cache(maxsize=1024)
def alone(primitive: Any, params: tuple) -> Callable[..., Any]:
    return cheap_jit(partial(primitive.bind, **dict(params)))


def repeat(
    xs: list, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list:
    test, xs = xs[:cond_nconsts], xs[cond_nconsts:]
    fixed, carry = xs[:body_nconsts], xs[body_nconsts:]
    while np.any(going := interpret(cond_jaxpr, test + carry)[0]):
        pairs = zip(interpret(body_jaxpr, fixed + carry), carry, strict=True)
        carry = [np.where(going.T, a.T, b.T).T if going.ndim else a for a, b in pairs]
    return carry


def scan(xs: list, params: dict[str, Any]) -> list:
    start, count = scan_layout(params)
    fixed, carry, stacks = xs[:start], xs[start : start + count], xs[start + count :]
    order, rows = slice(None, None, -1 if params["reverse"] else 1), []
    for i in range(params["length"])[order]:
        results = interpret(params["jaxpr"], fixed + carry + [x[i] for x in stacks])
        carry = results[:count]
        rows.append(results[count:])
    return carry + [stack(column) for column in zip(*rows[order], strict=True)]


def stack(xs: Sequence[Any]) -> Any:
    return jnp.stack(xs) if is_key(xs[0]) else np.stack(xs)
