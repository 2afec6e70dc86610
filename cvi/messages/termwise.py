"""Expectations of formulas, term by term, for what the laws alone do not reach."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Node
from cvi.graph.primitives import ELEMENTWISE
from cvi.graph.supports import RESHAPES
from cvi.messages import algebra
from cvi.messages.algebra import Atom, Formula, Monomial, Unreadable
from cvi.messages.beliefs import Belief, OfVector, applied
from cvi.messages.expansion import Expansion, component
from cvi.messages.moments import (
    Moments,
    NoClosedForm,
    parse,
    raised,
    remembered,
    safe_log,
)

ORDERS = {"ge": 1, "gt": 1, "le": -1, "lt": -1}  # The sign of left − right, if true.


class Termwise(Moments):
    def __init__(
        self, values: Mapping[Node, ArrayLike], beliefs: Mapping[str, Belief]
    ) -> None:
        super().__init__(values, beliefs)
        supports = {name: belief.form.support for name, belief in beliefs.items()}
        self.expansion = Expansion(supports, values)

    def node(self, symbol: Atom) -> Node:
        return self.expansion.nodes[symbol.index]

    def latents(self, symbols: Iterable[Atom]) -> frozenset[str]:
        return frozenset().union(*(self.random(self.node(x)) for x in symbols))

    def value(self, formula: Formula) -> Array:
        return value_of(formula, lambda symbol: self.known(self.node(symbol)))

    @remembered()
    def of(self, node: Node, function: float | Formula) -> Array:
        if not self.random(node):
            x = self.known(node)
            if isinstance(function, Formula):
                return value_of(function, lambda _: x)
            return raised(x, function)
        try:
            mean = self.integrate(applied(function, self.expansion(node)))
        except Unreadable:
            raise NoClosedForm(self.random(node)) from None
        return with_rank(mean, len(node.shape))

    def integrate(self, formula: Formula) -> Array:
        """Gather the terms that differ only in their function of one variable.

        Each such function must be affine in m, though its own terms need not be.
        """
        groups: dict[tuple[frozenset[Atom], Monomial], Formula] = {}
        known = []
        for monomial, c in formula.terms:
            if not (symbols := self.variable(monomial, formula)):
                known.append((monomial, c))
                continue
            own = tuple(x for x in monomial if x[0].symbols <= symbols)
            rest = tuple(x for x in monomial if x not in own)
            if any(self.latents(x.symbols) & self.latents(symbols) for x, _ in rest):
                raise NoClosedForm(self.latents(symbols))
            key = symbols, rest
            groups[key] = groups.get(key, Formula()) + algebra.term(c, own)
        means = list(map(self.of_variable, groups.values()))  # These may fail: first.
        factors = (self.integrate(algebra.term(1, rest)) for _, rest in groups)
        total = self.value(Formula(tuple(known)))
        return sum(map(jnp.multiply, means, factors), total)

    def variable(self, monomial: Monomial, formula: Formula) -> frozenset[Atom]:
        """A term's first random symbol, with any other places in the same vector."""
        first = sorted(x for atom, _ in monomial for x in atom.symbols if x.random)[:1]
        if not first or self.place(first[0]) is None:
            return frozenset(first)
        placed = (x for x in formula.symbols if self.place(x) is not None)
        return frozenset(x for x in placed if self.latents([x]) == self.latents(first))

    def place(self, symbol: Atom) -> int | None:
        """The place of a symbol in a vector whose statistics tell places apart."""
        node = self.node(symbol)
        place = component(node) if symbol.random else None
        if place is None or not self.beliefs[min(node.unknowns)].form.has_places:
            return None
        return place

    def of_variable(self, function: Formula) -> Array:
        symbol = min(function.symbols)
        node = self.node(symbol)
        places = {
            x: algebra.variable(place, x.bounds)
            for x in function.symbols
            if (place := self.place(x)) is not None
        }
        if places:
            statistic = OfVector(algebra.substitute(function, places))
            return self.note(min(node.unknowns), statistic).moment(statistic)
        if not node.equation or moved(node.equation):
            return self.elementwise(node, function, lambda x: self.of(x, function))
        if node.equation.name in ELEMENTWISE:  # It has no formula, as it may be NaN.
            raise NoClosedForm(self.random(node))
        means = []  # Of a sum or a contraction, which only the laws reach.
        for ((atom, p), *others), c in function.terms:
            if others or not (atom == symbol or is_logarithm(atom, p)):
                raise NoClosedForm(self.random(node))
            means.append(
                c * (self.power(node, p) if atom == symbol else self.log(node))
            )
        return functools.reduce(jnp.add, means)

    def is_certain(self, node: Node, outcome: bool) -> Array | bool:
        if not self.random(node):
            return self.raw(node) if outcome else jnp.logical_not(self.raw(node))
        if (constant := self.expansion(node).constant) is not None:
            return constant == outcome
        name, inputs = parse(node)
        every = "and" if outcome else "or"
        if name == "not":
            return self.is_certain(inputs[0], not outcome)
        if name == every:
            left, right = (self.is_certain(x, outcome) for x in inputs)
            return left & right
        if name in (*RESHAPES, f"reduce_{every}") and inputs[0].aval.dtype == bool:
            (x,) = inputs
            certain = with_rank(self.is_certain(x, outcome), len(x.shape))
            return self.move(node, {0: certain == outcome}) == outcome
        if name not in ORDERS:
            raise NoClosedForm(self.random(node))
        left, right = map(self.expansion, inputs)
        strict = (name in ("gt", "lt")) == outcome
        try:
            margin = (left - right) * (ORDERS[name] if outcome else -ORDERS[name])
            return with_rank(self.is_positive(margin, strict), len(node.shape))
        except Unreadable:
            raise NoClosedForm(self.random(node)) from None

    def is_positive(self, margin: Formula, strict: bool) -> Array:
        """Where a + b xᵖ or a + b log x, for known a and b, is positive for every x.

        An end of x's support at zero or infinity clears only data of one sign. The
        expectation is then left to draws, as a q far from that end never meets it.
        """
        varying = [(x, c) for x, c in margin.terms if any(atom.random for atom, _ in x)]
        if not varying:
            return self.value(margin) > 0 if strict else self.value(margin) >= 0
        powers = [(atom, p) for x, _ in varying for atom, p in x if atom.random]
        forms = [self.beliefs[name].form for name in self.latents(margin.symbols)]
        if len(powers) != 1 or not all(form.decided for form in forms):
            raise Unreadable
        ((atom, p),) = powers
        a = margin - Formula(tuple(varying))
        b = (margin - a) * algebra.term(1, [(atom, -p)])
        ends, logarithm = algebra.term(1, powers).bounds, is_logarithm(atom, p)
        worst = ends if b.constant is None else [ends[b.constant < 0]]
        clears = any(math.isfinite(end) and (end or logarithm) for end in worst)
        if not (clears and atom.smooth and (logarithm or atom.name == "symbol")):
            raise Unreadable
        slope = self.value(b)
        end = jnp.where(slope == 0, 0.0, jnp.where(slope > 0, *ends))
        least = self.value(a) + slope * end
        return jnp.where(strict & (slope == 0), least > 0, least >= 0)


def is_logarithm(atom: Atom, p: float) -> bool:
    """Whether a power of an atom is the logarithm of a symbol."""
    return (atom.name, atom.argument, p) == ("log", min(atom.symbols).formula, 1)


def value_of(formula: Formula, value: Callable[[Atom], Array]) -> Array:
    """Compute a formula from the values of its symbols."""

    def of_atom(atom: Atom) -> Array:
        if atom.name == "symbol":
            return value(atom)
        x = value_of(atom.argument, value)
        if atom.name == "sum":
            return x
        return safe_log(x) if atom.name == "log" else getattr(lax, atom.name)(x)

    terms = (
        math.prod((raised(of_atom(atom), p) for atom, p in monomial), start=c)
        for monomial, c in formula.terms
    )
    return jnp.asarray(sum(terms), float)


def with_rank(x: Array | bool, rank: int) -> Array:
    """Add or drop leading axes of length one."""
    shape = (1,) * rank + jnp.shape(x)
    return jnp.reshape(x, shape[len(shape) - rank :])
