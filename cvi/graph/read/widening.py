"""Evaluate a jaxpr with every 32-bit number in it made 64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from cvi.devices.arrays import Tree
from cvi.graph.primitives import bind, interpret, pullback, pullback_avals, words

# The types that JAX has in place of each other, without and with `enable_x64`.
WIDER = {
    np.dtype(a): np.dtype(b) for a, b in [("f4", "f8"), ("i4", "i8"), ("c8", "c16")]
}
NARROWER = {wide: narrow for narrow, wide in WIDER.items()}
# These mean something else on wider operands.
BITWISE = words("bitcast_convert_type nextafter random_seed shift_right_logical")


class Traced(NamedTuple):
    closed: ClosedJaxpr
    shapes: Tree  # Of the results, in their pytree.


def jaxpr_of(function: Callable[..., Tree], *args: Tree) -> Traced:
    # JAX would answer a function that it has met before from its cache.
    return Traced(*jax.make_jaxpr(partial(function), return_shape=True)(*args))


def retyped(tree: Tree, types: dict[np.dtype, np.dtype]) -> Tree:
    """The shapes of some arrays, in other types."""

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        x = x if hasattr(x, "dtype") else np.asarray(x)
        return jax.ShapeDtypeStruct(x.shape, types.get(x.dtype, x.dtype))

    return jax.tree.map(shape, tree)


def wide(x: Any) -> Any:
    if isinstance(x, jax.Array):
        return lax.convert_element_type(x, WIDER[x.dtype]) if x.dtype in WIDER else x
    x = np.asarray(x)
    return np.array(x, WIDER.get(x.dtype, x.dtype))


def run_wide(closed: ClosedJaxpr, *args: Any) -> list[Any]:
    def step(eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        return list(
            map(wide, SPECIAL_CASES.get(eqn.primitive.name, plain)(eqn, *values))
        )

    given = list(map(wide, [*closed.consts, *args]))
    return interpret(closed.jaxpr, given, step, lambda x: wide(x.val))


def plain(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    """Apply an equation with the types and the jaxprs among its parameters widened."""
    return bind(eqn.replace(params=jax.tree.map(widened, eqn.params)), *args)


def widened(x: Any) -> Any:
    if isinstance(x, ClosedJaxpr):
        return jax.make_jaxpr(partial(run_wide, x))(*retyped(x.in_avals, WIDER))
    if isinstance(x, Jaxpr):
        return widened(ClosedJaxpr(x, ())).jaxpr
    return WIDER.get(x, x) if isinstance(x, np.dtype) else x


def as_written(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    """Apply an equation in its own types."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    return bind(eqn, *map(lax.convert_element_type, args, [x.dtype for x in avals]))


def run_derivative(function: Callable[..., Any], avals: Any, *args: Any) -> Any:
    """Trace a derivative rule in the precision of `avals`, and run it wide."""
    with jax.enable_x64(any(x.dtype in NARROWER for x in jax.tree.leaves(avals))):
        closed, shapes = jaxpr_of(function, *avals)
    return jax.tree.structure(shapes).unflatten(
        run_wide(closed, *jax.tree.leaves(args))
    )


def with_jvp(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    avals = [var.aval for var in eqn.invars]
    both = avals, [aval.to_tangent_aval() for aval in avals]
    function = jax.custom_jvp(partial(run_wide, eqn.params["call_jaxpr"]))
    function.defjvp(partial(run_derivative, partial(jax.jvp, partial(bind, eqn)), both))
    return function(*args)


def with_vjp(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    function = jax.custom_vjp(partial(run_wide, eqn.params["call_jaxpr"]))
    backward = partial(run_derivative, partial(pullback, eqn), pullback_avals(eqn))
    function.defvjp(lambda *x: (function(*x), x), backward)
    return function(*args)


@dataclass(frozen=True)
class Callback:
    """A user's callback, in the types that it declares, on whichever thread XLA picks.

    Only the caller's thread is in float64, so 64-bit numbers cross as pairs of words.
    """

    function: Callable[..., Sequence[Any]]
    takes: tuple[np.dtype, ...]
    gives: tuple[np.dtype, ...]

    def __call__(self, *words: Any) -> list[np.ndarray]:
        args = [
            np.ascontiguousarray(x).view(dtype)[..., 0] if is_long(dtype) else x
            for x, dtype in zip(words, self.takes, strict=True)
        ]
        with jax.enable_x64(any(map(is_long, self.takes + self.gives))):
            found = map(np.array, self.function(*map(jnp.asarray, args)), self.gives)
        return [x[..., None].view(np.uint32) if is_long(x.dtype) else x for x in found]


def is_long(dtype: np.dtype) -> bool:
    return dtype.itemsize == 8 and dtype.kind != "c"


def call_back(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    def to_words(x: Any) -> Any:
        return lax.bitcast_convert_type(x, np.uint32) if is_long(x.dtype) else x

    results = list(eqn.params["result_avals"])
    gives = tuple(x.dtype for x in results)
    types = {} if any(dtype in NARROWER for dtype in gives) else NARROWER
    takes = tuple(types.get(x.dtype, x.dtype) for x in args)
    words = jax.pure_callback(
        Callback(eqn.params["callback"], takes, gives),
        [jax.eval_shape(to_words, x) for x in results],
        *map(to_words, map(lax.convert_element_type, args, takes)),
        vmap_method=eqn.params["vmap_method"] or "sequential",
    )
    return [
        lax.bitcast_convert_type(x, dtype) if is_long(dtype) else x
        for x, dtype in zip(words, gives, strict=True)
    ]


# The primitives that `plain` cannot widen.
SPECIAL_CASES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(BITWISE, as_written),
    "custom_jvp_call": with_jvp,
    "custom_vjp_call": with_vjp,
    "pure_callback": call_back,
}
