"""Prove, without reading any array, that a node is affine in some latents."""

from enum import IntEnum

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from cvi.graph.expression import Aval, Node, ancestry_until
from cvi.graph.primitives import (
    CALLS,
    INDEXED_MOVEMENT,
    MOVEMENT,
    propagate,
    propagate_scan,
    words,
)


class Degree(IntEnum):
    FIXED = 0
    AFFINE = 1
    GENERAL = 2


FIXED, AFFINE, GENERAL = Degree

# Linear in all of their inputs together.
LINEAR = MOVEMENT | words(
    """
    add add_any complex conj convert_element_type cumsum fft imag neg real reduce_sum
    reduce_window_sum sub
    """
)
# Linear in either input while the other is fixed.
BILINEAR = words("conv_general_dilated dot_general mul")
# Linear while the inputs in the slice are fixed.
LINEAR_GIVEN = INDEXED_MOVEMENT | {
    "div": slice(1, 2),
    "scatter-add": slice(1, 2),
    "scatter-sub": slice(1, 2),
    "triangular_solve": slice(0, 1),
    "tridiagonal_solve": slice(0, 3),
}


def is_affine(node: Node, names: frozenset[str]) -> bool:
    """Tell whether a node is certainly affine in the named latents, taken together.

    Other latents, params and data are held fixed. A `custom_jvp` function is judged by
    its value, so its derivative is trusted to be the true one.
    """

    def degree(node: Node) -> Degree | None:
        if node.unknowns.isdisjoint(names):
            return FIXED
        return node.memo.get((Degree, names)) if node.equation else AFFINE

    for equation in ancestry_until([node], lambda node: degree(node) is not None):
        results = output_degrees(equation.source, list(map(degree, equation.inputs)))
        for output, result in zip(equation.outputs, results, strict=True):
            output.memo[Degree, names] = result
    return degree(node) != GENERAL


def output_degrees(eqn: JaxprEqn, inputs: list) -> list[Degree]:
    name, params = eqn.primitive.name, eqn.params
    if max(inputs) == FIXED:
        return [FIXED] * len(eqn.outvars)
    if name in CALLS:
        return through(params[CALLS[name]], inputs)
    if name == "scan":
        carries, outputs = propagate_scan(eqn, inputs, output_degrees, FIXED, max)
        return carries + outputs
    if name == "cond" and inputs[0] == FIXED:
        branches = [through(branch, inputs[1:]) for branch in params["branches"]]
        return [max(degrees) for degrees in zip(*branches, strict=True)]
    if name == "custom_linear_solve":
        sizes = params["const_lengths"]
        if not any(inputs[: sum(sizes)]):
            solver_inputs = [FIXED] * sizes.solve + inputs[sum(sizes) :]
            return through(params["jaxprs"].solve, solver_inputs)
    linear = keeps_degree(eqn, inputs) and all(is_precise(v.aval) for v in eqn.outvars)
    return [max(inputs) if linear else GENERAL] * len(eqn.outvars)


def keeps_degree(eqn: JaxprEqn, inputs: list[Degree]) -> bool:
    """Tell whether an equation is affine in those inputs that are not fixed."""
    name = eqn.primitive.name
    if name in BILINEAR:
        return FIXED in inputs
    if name == "bcoo_dot_general":  # Its operands are entries, indices and an array.
        return inputs[0] == inputs[1] == FIXED
    if name in LINEAR_GIVEN:
        return not any(inputs[LINEAR_GIVEN[name]])
    return name in LINEAR or (name == "integer_pow" and eqn.params["y"] == 1)


def is_precise(aval: Aval) -> bool:
    """Integers and short floats round too coarsely to count as real numbers."""
    return jnp.issubdtype(aval.dtype, jnp.inexact) and aval.dtype.itemsize >= 4


def through(jaxpr: Jaxpr | ClosedJaxpr, inputs: list[Degree]) -> list[Degree]:
    return propagate(jaxpr, inputs, output_degrees, FIXED)
