"""Expectations of a model's expressions under a factorised q, by recursion.

Expectation commutes with sums and with copying elements, and splits over products of
independent parts. At a latent it is a moment of that latent's family. An expression
that these laws do not reach is multiplied out as a formula, whose terms may each be
affine in a family's statistics. Failing that, `NoClosedForm` names the latents in the
way.

Every result is compact (see `cvi.graph.analyse.compact`) and has the rank of its node.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cvi.families.arrays import cholesky, inverse, log_determinant
from cvi.graph.analyse import compact
from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.axes import carried
from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Equation, Node, ancestry
from cvi.graph.supports import literal
from cvi.messages.algebra import Formula
from cvi.messages.beliefs import LOG, LOG1P, Belief, Need, Statistic
from cvi.messages.expansion import operation, stated

EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1), "neg": (-1,)}
POWERS = {"mul": (1, 1), "div": (1, -1)}  # Of each operand in a product.

Way = Callable[..., Any]  # From `Moments` and a node to an expectation.


class NoClosedForm(Exception):
    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)


def remembered(*fallbacks: Way) -> Callable[[Way], Way]:
    """Try a method and then its fallbacks, once for the same arguments.

    Only the way that succeeds adds to the needs. If none does, the method's obstacle
    is raised, as it is the nearest to the latents.
    """

    def decorate(method: Way) -> Way:
        @functools.wraps(method)
        def lookup(self: "Moments", node: Node, *arguments: Any) -> Any:
            key, outer, obstacles = (method, node, *arguments), self.needs, []
            if key not in self.memory:
                self.memory[key] = None, self.random(node)  # A way back to here fails.
                for way in (method, *fallbacks):
                    self.needs = set()
                    try:
                        self.memory[key] = way(self, node, *arguments), self.needs
                        break
                    except NoClosedForm as obstacle:
                        obstacles.append(obstacle.names)
                else:
                    self.memory[key] = None, obstacles[0]
                self.needs = outer
            result, found = self.memory[key]
            if result is None:
                raise NoClosedForm(found)
            self.needs |= found
            return result

        return lookup

    return decorate


def exponent(node: Node) -> float | None:
    """The q of a node that computes x^q."""
    if not (equation := node.equation):
        return None
    if equation.name == "integer_pow":
        return float(equation.params["y"])
    if equation.name == "pow":
        return literal(equation.inputs[1])
    return EXPONENTS.get(equation.name)


def safe_log(x: Array) -> Array:
    """A logarithm whose gradient at zero is zero, so an impossible state sends none."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1.0, x)))


class Moments(ABC):
    """Expectations over the latents in `beliefs`, given `values` for the rest."""

    def __init__(
        self, values: Mapping[Node, ArrayLike], beliefs: Mapping[str, Belief]
    ) -> None:
        self.values: dict[Node, Any] = dict(values)
        self.beliefs = beliefs
        self.memory: dict[tuple, Any] = {}
        self.needs: set[tuple[str, Need]] = set()  # Each latent's statistics in use.

    @abstractmethod
    def of(self, node: Node, function: float | Formula) -> Array:
        """The expectation of a power or a function of each element, by its formula."""

    @abstractmethod
    def is_certain(self, node: Node, outcome: bool) -> Array | bool:
        """Where a predicate has an outcome on the whole of the latents' supports."""

    @abstractmethod
    def covariance(self, node: Node, axis: int | None) -> Array:
        """The covariance along an axis, or the variance if there is none."""

    def random(self, node: Node) -> frozenset[str]:
        return node.unknowns.intersection(self.beliefs)

    def raw(self, node: Node) -> Any:
        """The value of a node that is not random."""
        if self.random(node):
            raise NoClosedForm(self.random(node))
        for equation in ancestry([node], self.values):
            inputs = [self.values.get(x, x.constant) for x in equation.inputs]
            if any(x is None for x in inputs):  # A latent, beside its selection.
                raise NoClosedForm(node.unknowns)
            results = compact.apply(equation, inputs)
            self.values.update(zip(equation.outputs, results, strict=True))
        if (value := self.values.get(node, node.constant)) is None:
            raise NoClosedForm(node.unknowns)
        return value

    def known(self, node: Node) -> Array:
        return jnp.asarray(self.raw(node), float)

    def require_independent(self, *nodes: Node) -> None:
        seen: frozenset[str] = frozenset()
        for names in map(self.random, nodes):
            if names & seen:
                raise NoClosedForm(names & seen)
            seen |= names

    def note(self, name: str, statistic: Statistic) -> Belief:
        """Record that a statistic is needed, and return the belief that supplies it."""
        if not self.beliefs[name].form.supplies(statistic):
            raise NoClosedForm([name])
        self.needs.add((name, statistic))
        return self.beliefs[name]

    def elementwise(self, node: Node, statistic: Statistic, recur: Callable) -> Array:
        """Take a statistic of a latent, or of an equation that only copies elements."""
        equation = node.equation
        if equation is None:
            (name,) = node.unknowns
            return self.note(name, statistic).moment(statistic)
        if equation.name == "convert_element_type":
            before, after = equation.inputs[0].aval.dtype, node.aval.dtype
            if after.kind == "f" and after.itemsize >= 4 and before.kind in "fi":
                return recur(equation.inputs[0])
        if operands := moved(equation):
            return self.move(node, {i: recur(equation.inputs[i]) for i in operands})
        raise NoClosedForm(self.random(node))

    def move(self, node: Node, operands: Mapping[int, Array]) -> Array:
        """Apply a node's equation with some operands replaced."""
        assert node.equation
        inputs = enumerate(node.equation.inputs)
        values = [operands[i] if i in operands else self.raw(x) for i, x in inputs]
        return compact.apply(node.equation, values)[node.equation.outputs.index(node)]

    @remembered(lambda e, node: e.of(node, 1.0))
    def mean(self, node: Node) -> Array:
        """E x."""
        if not self.random(node):
            return self.known(node)
        name, inputs = parse(node)
        if name in SIGNS:
            terms = zip(SIGNS[name], map(self.mean, inputs), strict=True)
            return functools.reduce(jnp.add, (x if s > 0 else -x for s, x in terms))
        if name in (
            "reduce_sum",
            "cumsum",
            "dot_general",
        ) and node.aval.dtype == jnp.result_type(float):
            self.require_independent(*inputs)
            return self.move(node, dict(enumerate(map(self.mean, inputs))))
        if name == "log":
            return self.log(inputs[0])
        if name in ("xlogy", "xlog1py"):
            self.require_independent(*inputs)
            x, y = self.mean(inputs[0]), inputs[1]
            log = self.log(y) if name == "xlogy" else self.of(y, LOG1P)
            return x * jnp.where((x == 0) & ~jnp.isfinite(log), 0.0, log)
        if name == "select_n" and self.random(inputs[0]) and len(inputs) == 3:
            for outcome in (True, False):
                if stated(inputs[2 - outcome]) == -math.inf:
                    rows = self.mean(inputs[1 + outcome])
                    return self.within(inputs[0], rows, outcome)
        return self.monomial(node, 1.0)

    @remembered(lambda e, node, p: e.of(node, p))
    def power(self, node: Node, p: float) -> Array:
        """E xᵖ."""
        if not self.random(node):
            return raised(self.known(node), p)
        return self.mean(node) if p == 1 else self.monomial(node, p)

    def monomial(self, node: Node, p: float) -> Array:
        name, inputs = parse(node)
        whole = p % 1 == 0
        if name in POWERS and node.aval.dtype.kind == "f":
            if name == "mul" and inputs[0] is inputs[1] and whole:
                return self.power(inputs[0], 2 * p)
            self.require_independent(*inputs)
            left, right = (
                self.power(x, s * p) for x, s in zip(inputs, POWERS[name], strict=True)
            )
            return left * right
        q = exponent(node)
        if q and inputs[0].shape == node.shape and (whole or q % 2):  # √(x²) is not x.
            return self.power(inputs[0], q * p)
        if name == "exp":
            return self.exponential(inputs[0], p)
        if p == 2 and not (node.equation and moved(node.equation)):
            return self.mean(node) ** 2 + self.variance(node)
        return self.elementwise(node, p, lambda x: self.power(x, p))

    def exponential(self, node: Node, p: float) -> Array:
        """E exp(p x), for a Gaussian x."""
        if not is_affine(node, self.random(node)):
            raise NoClosedForm(self.random(node))
        for name in sorted(self.random(node)):
            self.note(name, "gaussian")
        return jnp.exp(p * self.mean(node) + p**2 / 2 * self.variance(node))

    def variance(self, node: Node) -> Array:
        return self.covariance(node, None)

    @remembered(lambda e, node: e.of(node, LOG))
    def log(self, node: Node) -> Array:
        """E log x."""
        if not self.random(node):
            return safe_log(self.known(node))
        name, inputs = parse(node)
        if name in POWERS and node.aval.dtype.kind == "f":
            return self.log(inputs[0]) + POWERS[name][1] * self.log(inputs[1])
        q = exponent(node)
        if q and inputs[0].shape == node.shape:
            return q * self.log(inputs[0])
        if name == "exp":
            return self.mean(inputs[0])
        return self.elementwise(node, LOG, self.log)

    def within(self, predicate: Node, rows: Array, outcome: bool = True) -> Array:
        """E of a density that is −∞ unless a predicate has this outcome."""
        certain = self.is_certain(predicate, outcome)
        return rows if certain is True else jnp.where(certain, rows, -jnp.inf)

    @remembered()
    def matrix(self, node: Node, sign: int) -> tuple[Array, Array]:
        """E X or E X⁻¹, by `sign`, and E log det X with two last axes of length one."""
        size = node.shape[-1]
        if not self.random(node):
            x = self.known(node)
            x = compact.expand(x, (*x.shape[:-2], size, size))
            tril = cholesky((x + x.mT) / 2)
            log_det = log_determinant(tril)[..., None, None]
            return x if sign > 0 else inverse(tril), log_det
        equation = node.equation
        if equation is None:
            (name,) = node.unknowns
            log_det = self.note(name, "logdet").moment("logdet")[..., None, None]
            statistic = 1.0 if sign > 0 else "inverse"
            return self.note(name, statistic).moment(statistic), log_det
        if equation.name in POWERS:
            return self.scaled_matrix(equation, sign)
        if moved(equation) != [0] or not keeps_matrices(equation):
            raise NoClosedForm(self.random(node))
        mean, log_det = (
            self.move(node, {0: x}) for x in self.matrix(equation.inputs[0], sign)
        )
        return mean, log_det[..., :1, :1]

    def scaled_matrix(self, equation: Equation, sign: int) -> tuple[Array, Array]:
        """The same for a matrix times, or over, a scalar."""
        (matrix, scalar), power = equation.inputs, POWERS[equation.name][1]
        if power > 0 and is_scalar(matrix):
            matrix, scalar = scalar, matrix
        shape = equation.outputs[0].shape
        if not is_scalar(scalar) or matrix.shape[-2:] != shape[-2:]:
            raise NoClosedForm(self.random(equation.outputs[0]))
        self.require_independent(matrix, scalar)
        mean, log_det = self.matrix(matrix, sign)
        log_scale = power * shape[-1] * self.log(scalar)
        return mean * self.power(scalar, float(sign * power)), log_det + log_scale


def parse(node: Node) -> tuple[str | None, tuple[Node, ...]]:
    equation = node.equation
    return (operation(equation), equation.inputs) if equation else (None, ())


def raised(x: Array, p: float) -> Array:
    return x if p == 1 else x ** (int(p) if p % 1 == 0 else p)


def is_scalar(node: Node) -> bool:
    """Whether a node is one number per matrix."""
    return all(length == 1 for length in node.shape[-2:])


def keeps_matrices(equation: Equation) -> bool:
    """Whether the last two axes come through an equation whole and in place."""
    before, after = equation.inputs[0].shape, equation.outputs[0].shape
    if len(before) < 2 or before[-2:] != after[-2:]:
        return False
    return after[-1] == 1 or all(
        source_axis(equation, len(after) - back) == len(before) - back
        for back in (1, 2)
    )


def source_axis(equation: Equation, axis: int) -> int | None:
    """The axis that a copying equation turns, whole, into this axis of its result."""
    if (
        equation.name == "gather"
        and axis not in equation.params["dimension_numbers"].offset_dims
    ):
        return None
    axes = range(len(equation.inputs[0].shape))
    return next((a for a in axes if carried(equation.source, 0, a) == axis), None)
