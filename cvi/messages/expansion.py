"""Read a model's expressions as formulas, without reading any array.

What is not a function of single elements, such as a sum over an axis, is a symbol. So
is an array that is known, which the formula therefore holds for whatever its values.
"""

import math
import operator
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Equation, Node, add_equation, ancestry_until, splice
from cvi.graph.supports import RESHAPES, bounds_of, literal, same_support
from cvi.messages import algebra
from cvi.messages.algebra import UNBOUNDED, Atom, Bounds, Formula, Unreadable, lift

COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def element_bounds(support: Constraint) -> Bounds:
    """The range of one element of a value, as far as the code states it."""
    if same_support(support, constraints.simplex):
        return 0.0, 1.0
    low, high = (
        x if x is None else literal(x) for x in bounds_of(support) or (None,) * 2
    )
    return -math.inf if low is None else low, math.inf if high is None else high


def stated(node: Node) -> float | None:
    """The real number or truth value that the code gives every element of a node."""
    return (
        literal(node) if getattr(node.aval.dtype, "kind", "") in tuple("bfiu") else None
    )


def operation(equation: Equation) -> str:
    """The primitive's name, or that of one of JAX's functions that `algebra` knows."""
    if equation.name == "custom_jvp_call":
        source = equation.params["call_jaxpr"].jaxpr.debug_info
        name, file = source.func_name.lstrip("_"), Path(source.func_filename or "")
        if name in algebra.FUNCTIONS and file.is_relative_to(Path(jax.__file__).parent):
            return name
    return equation.name


def inlined(equation: Equation) -> list[Node] | None:
    """The results of a function with its own derivative, in terms of primitives."""
    if operation(equation) != "custom_jvp_call":
        return None
    return splice(equation.params["call_jaxpr"], equation.inputs)


def is_real(node: Node) -> bool:
    """Integers and short floats round too coarsely to count as real numbers."""
    return node.aval.dtype in (np.float32, np.float64)


def operate(equation: Equation, *operands: Formula) -> Formula:
    """Apply an equation to one element of each operand. Truth values are 0 and 1."""
    name, result = operation(equation), equation.outputs[0]
    constants = [x.constant for x in operands]
    if name == "convert_element_type":
        if is_real(result) or result.aval.dtype == equation.inputs[0].aval.dtype:
            return operands[0]
    elif name == "select_n":
        if constants[0] is not None:
            return operands[1 + int(constants[0])]
    elif name in COMPARISONS:
        return lift(compare(name, *operands))
    elif result.aval.dtype == bool:
        return connect(name, operands)
    elif is_real(result):
        if name == "integer_pow":
            return operands[0] ** equation.params["y"]
        if name in ("max", "min"):
            operands = tuple(unclamped(x, result.aval.dtype) for x in operands)
        if name in algebra.FUNCTIONS:
            return algebra.FUNCTIONS[name](*operands)
    raise Unreadable


def unclamped(x: Formula, dtype: np.dtype) -> Formula:
    """NumPyro clamps probabilities to the floats next to 0 and 1, against rounding."""
    limits = np.finfo(dtype)
    ends = {float(limits.tiny): Formula(), float(1 - limits.eps): algebra.ONE}
    return x if x.constant is None else ends.get(x.constant, x)


def compare(name: str, x: Formula, y: Formula) -> bool:
    """The outcome that a comparison has with probability one."""
    difference = x - y
    if not (x.smooth and y.smooth):
        raise Unreadable
    if not difference.terms:
        return COMPARISONS[name](0, 0)
    if direction := algebra.sign(difference):
        return COMPARISONS[name](direction, 0)
    raise Unreadable


def connect(name: str, operands: Sequence[Formula]) -> Formula:
    """A logical operation that a constant operand settles, or drops out of."""
    for x, other in zip(operands, operands[::-1], strict=True):
        if x.constant is None:
            continue
        if name in ("and", "or"):
            return other if x.constant == (name == "and") else x
        if name in ("not", "reduce_and", "reduce_or"):
            return 1 - x if name == "not" else x
    raise Unreadable


def keeps_alignment(equation: Equation) -> bool:
    """Whether an equation only does what NumPy's broadcasting would."""
    if equation.name not in RESHAPES or equation.name == "convert_element_type":
        return False
    before, after = equation.inputs[0], equation.outputs[0]
    if before.size == 1:
        return True
    if equation.name == "broadcast_in_dim":
        rank = len(after.shape)
        axes = equation.params["broadcast_dimensions"]
        return tuple(axes) == tuple(range(rank - len(axes), rank))
    pairs = zip(before.shape[::-1], after.shape[::-1], strict=False)
    return all(a == b for a, b in pairs) and not equation.params.get("dimensions")


class Expansion:
    """The formulas of nodes, in which the symbols broadcast as NumPy's arrays do."""

    def __init__(
        self, supports: Mapping[str, Constraint], given: Container[Node]
    ) -> None:
        self.supports = supports  # Of the random latents.
        self.given = given  # Nodes whose values do not follow from their equations.
        self.formulas: dict[Node, Formula] = {}
        self.nodes: list[Node] = []  # By the index of their symbol.
        self.first: dict[Hashable, Equation] = {}  # Of equations that are the same.
        self.originals: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Formula:
        def is_read(x: Node) -> bool:
            return x in self.formulas or x in self.given

        for equation in ancestry_until([node], is_read):
            for result in (x for x in self.original(equation) if not is_read(x)):
                self.formulas[result] = self.expand(result)
            for result in equation.outputs:
                self.formulas[result] = self(self.originals[result])
        if node not in self.formulas:
            self.formulas[node] = self.leaf(node)
        return self.formulas[node]

    def unmask(self, value: Node, weight: Node) -> None:
        """Read a masked value as it is in the rows that count.

        Elsewhere it is some point of the support, which may depend on a latent.
        """
        while weight.equation and weight.equation.name in RESHAPES:
            weight = weight.equation.inputs[0]
        choices = [x.equation for x in (value, weight)]
        if not all(x and (x.name, len(x.inputs)) == ("select_n", 3) for x in choices):
            return
        (mask, _, counted), (kept, otherwise, _) = (x.inputs for x in choices if x)
        if stated(otherwise) == 0 and self(mask) == self(kept):
            self.formulas[value] = self(counted)

    def original(self, equation: Equation) -> tuple[Node, ...]:
        """The results of the first equation to do the same, as each `x[i]` does."""
        inputs = tuple(
            self.originals.get(x, x) if stated(x) is None else (x.aval, stated(x))
            for x in equation.inputs
        )
        key = equation.name, tuple(equation.params.items()), inputs
        try:
            results = self.first.setdefault(key, equation).outputs
        except TypeError:  # A custom derivative's parameters may have no hash.
            results = equation.outputs
        self.originals.update(zip(equation.outputs, results, strict=True))
        return results

    def is_random(self, node: Node) -> bool:
        return not node.unknowns.isdisjoint(self.supports)

    def symbol(
        self, node: Node, bounds: Bounds = UNBOUNDED, smooth: bool = False
    ) -> Formula:
        self.nodes.append(node)
        index, random = len(self.nodes) - 1, self.is_random(node)
        return Atom("symbol", Formula(), index, bounds, random, smooth).formula

    def leaf(self, node: Node) -> Formula:
        if self.is_random(node) and is_real(node):
            (name,) = node.unknowns
            return self.symbol(node, element_bounds(self.supports[name]), smooth=True)
        if (value := stated(node)) is not None:
            with suppress(Unreadable):  # It may not be finite.
                return lift(value)
        return self.symbol(node)

    def expand(self, node: Node) -> Formula:
        equation = node.equation
        assert equation
        operands = [self(x) for x in equation.inputs]
        if keeps_alignment(equation):
            return operands[0]
        # A sum of known arrays stays whole, since its terms may cancel.
        whole = equation.name not in ("convert_element_type", "div", "mul", "neg")
        if whole and not self.is_random(node) and any(x.atoms for x in operands):
            return self.symbol(node)
        with suppress(Unreadable):
            formula = self.derive(node, equation, operands)
            algebra.affordable(formula.size)
            return formula
        copied = [operands[i] for i in moved(equation)]
        if not copied:
            return self.symbol(node)
        lows, highs = zip(*map(algebra.tight_bounds, copied), strict=True)
        smooth = equation.name == "stack" and all(x.smooth and x.atoms for x in copied)
        return self.symbol(node, (min(lows), max(highs)), smooth)

    def derive(
        self, node: Node, equation: Equation, operands: list[Formula]
    ) -> Formula:
        if results := inlined(equation):
            return self(results[equation.outputs.index(node)])
        if moved(equation) == [0] and not any(map(self.is_random, equation.inputs[1:])):
            moves = {x: self.move(x, node) for x in sorted(operands[0].symbols)}
            return algebra.substitute(operands[0], moves)
        if equation.name == "reduce_sum":
            return self.sum(equation.inputs[0], tuple(equation.params["axes"]))
        if equation.name == "is_finite" and operands[0].smooth:
            return algebra.ONE
        if equation.name in COMPARISONS:  # A support's check compares with infinity.
            limit = stated(equation.inputs[1]) or 0.0
            if math.isinf(limit) and operands[0].smooth:
                return lift(COMPARISONS[equation.name](0, limit))
        return operate(equation, *operands)

    def move(self, symbol: Atom, node: Node) -> Formula:
        """Rearrange one symbol of an operand, as a node's equation does the operand."""
        equation, source = node.equation, self.nodes[symbol.index]
        assert equation
        operand, *indices = equation.inputs
        if source.size == 1 and operand.size > 1:
            return symbol.formula
        if (source.shape, source.aval.dtype) != (operand.shape, operand.aval.dtype):
            raise Unreadable
        copy = add_equation(equation.source, [source, *indices])[0].equation
        assert copy
        result = self.original(copy)[equation.outputs.index(node)]
        if result not in self.formulas:
            self.nodes.append(result)
            self.formulas[result] = replace(symbol, index=len(self.nodes) - 1).formula
        return self.formulas[result]

    def sum(self, x: Node, axes: tuple[int, ...]) -> Formula:
        """The sums that the check of a simplex takes."""
        stack = x.equation
        if stack and stack.name == "stack" and axes == (stack.params["axis"],):
            return algebra.total(map(self, stack.inputs))
        last = not x.equation and self.is_random(x) and axes == (len(x.shape) - 1,)
        if last and same_support(self.supports[min(x.unknowns)], constraints.simplex):
            return algebra.ONE
        raise Unreadable


def component(node: Node) -> int | None:
    """The i of a node that computes `x[..., i]` of a latent x."""
    equation = node.equation
    if equation and equation.name == "squeeze":
        equation = equation.inputs[0].equation
    if not equation or equation.name not in ("slice", "unstack"):
        return None
    x = equation.inputs[0]
    if x.equation or node.shape != x.shape[:-1]:
        return None
    if equation.name == "slice":
        whole = equation.outputs[0].shape == (*node.shape, 1)
        return equation.params["start_indices"][-1] if whole else None
    last = equation.params["axis"] == len(node.shape)
    return equation.outputs.index(node) if last and node.equation is equation else None
