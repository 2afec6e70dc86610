"""What JAX's primitives do, by name. A primitive in no table is not understood."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

T = TypeVar("T")
Transfer = Callable[[JaxprEqn, list[T]], Sequence[T]]  # From operands to results.


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each output element depends on the same element of each (broadcast) input.
ELEMENTWISE = words(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type copy
    cos cosh cospi digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma
    fmuladd ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2
    log2p1 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma
    polynomial pow real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stop_gradient sub tan tanh tanpi xor zeta
    """
)

# Each output element is a copy of one input element, at a static position.
MOVEMENT = words(
    """
    broadcast_in_dim concatenate copy device_put pad reshape rev slice split squeeze
    stack tile transpose unstack
    """
)

# Likewise, at positions read from the inputs that these slices pick out.
INDEXED_MOVEMENT = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "select_n": slice(0, 1),
}

# These remove the axes in `params["axes"]`.
REDUCTIONS = words(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
)

# These run along `params["axis"]` and keep the shape.
CUMULATIVE = words("cumlogsumexp cummax cummin cumprod cumsum")

# These apply the jaxpr held in the named parameter to their inputs.
CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}

# These hold a derivative rule, as a Python function.
CUSTOM_DERIVATIVES = words("custom_jvp_call custom_vjp_call")


def bind(eqn: JaxprEqn, *values: Any) -> list[Any]:
    """Apply an equation to values."""
    primitive = eqn.primitive
    result = primitive.bind(*values, **primitive.get_bind_params(eqn.params))
    return list(result) if primitive.multiple_results else [result]


def pullback(eqn: JaxprEqn, values: Sequence[Any], cotangents: list[Any]) -> tuple:
    """A custom rule in reverse mode, which gives None for what it closes over."""
    count = eqn.params["num_consts"]
    _, pull = jax.vjp(partial(bind, eqn, *values[:count]), *values[count:])
    return (None,) * count + pull(cotangents)


def pullback_avals(eqn: JaxprEqn) -> tuple[list[Any], list[Any]]:
    """The types that `pullback` takes."""
    return [v.aval for v in eqn.invars], [v.aval.to_tangent_aval() for v in eqn.outvars]


def nested(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield equations, and those inside them at any depth."""
    for eqn in eqns:
        yield eqn
        for jaxpr in jaxprs_in_params(eqn.params):
            yield from nested(jaxpr.eqns)


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    transfer: Transfer[T],
    literal: Callable[[Literal], T],
) -> list[T]:
    """Walk through a jaxpr; `inputs` stand for what it captures, then what it takes."""
    found = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Var | Literal) -> T:
        return literal(atom) if isinstance(atom, Literal) else found[atom]

    for eqn in jaxpr.eqns:
        results = transfer(eqn, [read(atom) for atom in eqn.invars])
        found.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def propagate(
    jaxpr: Jaxpr | ClosedJaxpr, inputs: Sequence[T], rule: Transfer[T], constant: T
) -> list[T]:
    """Carry a fact about each input through a jaxpr.

    `constant` is the fact about literals and whatever is computed from them alone.
    """

    def transfer(eqn: JaxprEqn, facts: list[T]) -> Sequence[T]:
        varies = any(fact != constant for fact in facts)
        return rule(eqn, facts) if varies else [constant] * len(eqn.outvars)

    jaxpr = jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr
    captured = [constant] * len(jaxpr.constvars)
    return interpret(jaxpr, [*captured, *inputs], transfer, lambda _: constant)


def propagate_scan(
    eqn: JaxprEqn,
    inputs: Sequence[T],
    rule: Transfer[T],
    constant: T,
    join: Callable[[T, T], T],
) -> tuple[list[T], list[T]]:
    """The facts about a scan's carries, and about its outputs at any one step.

    Each carry's fact is joined with that of its update, until none changes.
    """
    start, count = scan_layout(eqn.params)
    inputs, carries = list(inputs), slice(start, start + count)
    while True:
        outputs = propagate(eqn.params["jaxpr"], inputs, rule, constant)
        joined = list(map(join, inputs[carries], outputs[:count]))
        if joined == inputs[carries]:
            return joined, outputs[count:]
        inputs[carries] = joined


def scan_layout(params: dict[str, Any]) -> tuple[int, int]:
    """Count a scan's constants and carries, in any supported version of JAX."""
    if "ft_in" in params:
        constants, carries, _ = params["ft_in"].unpack()
        return len(constants), len(carries)
    return params["num_consts"], params["num_carry"]
