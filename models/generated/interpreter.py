"""Run a small JAX function once, in NumPy: compiling it would take ten times as long.

A primitive that has no entry here is compiled alone, and kept for the next model.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from scipy import special

from cvi.graph.primitives import CALLS, scan_layout

# While this is set, XLA runs everything, to confirm what NumPy has found.
compiling: ContextVar[bool] = ContextVar("compiling", default=False)
cheap_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

SAME_NAME = "abs add cos exp expm1 floor log log1p sign sin sqrt square tanh"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in SAME_NAME.split()},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], np.asarray),
    "add_any": np.add,
    "and": np.bitwise_and,
    "div": np.divide,  # The cast of an integer result truncates it.
    "eq": np.equal,
    "erf": special.erf,
    "erfc": special.erfc,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": special.gammaln,
    "logistic": special.expit,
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
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
REDUCTIONS = {"and": np.all, "max": np.max, "min": np.min, "or": np.any, "sum": np.sum}


def broadcast(x: Any, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> Any:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.expand_dims(x, added)


def cut(x: Any, start_indices: tuple, limit_indices: tuple, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def dynamic_slice(x: Any, *starts: Any, slice_sizes: tuple) -> Any:
    first = np.clip(starts, 0, np.subtract(x.shape, slice_sizes))
    return cut(x, first, first + slice_sizes, None)


def reshape(x: Any, new_sizes: tuple, dimensions: Any, **_: Any) -> Any:
    return x.transpose(dimensions or range(x.ndim)).reshape(new_sizes)


# Each takes the operands and the parameters, and its result is broadcast.
RULES: dict[str, Callable[..., Any]] = {
    **{k: lambda *xs, f=f, **_: f(*xs) for k, f in ELEMENTWISE.items()},
    **{f"reduce_{k}": lambda x, axes, f=f, **_: f(x, axes) for k, f in REDUCTIONS.items()},
    "broadcast_in_dim": broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "dynamic_slice": dynamic_slice,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "reshape": reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": cut,
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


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
        return x if is_key(atom) else np.asarray(x, atom.aval.dtype)

    for eqn in jaxpr.eqns:
        results = apply(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def is_key(atom: Any) -> bool:
    return not isinstance(atom.aval.dtype, np.dtype)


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
    if name in RULES and not any(map(is_key, eqn.invars)):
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
    return carry + [np.stack(column) for column in zip(*rows[order], strict=True)]
