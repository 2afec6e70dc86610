"""The functions of x that are affine in a family's statistics, read from their code.

If f(x) = w · T(x) + c for every x, then E f(x) = w · m + c. The entries of T are read
as formulas, and Gaussian elimination on their monomials finds w and c, or that there
are none.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from cvi.families import Family
from cvi.graph import host
from cvi.graph.analyse.axes import dot_labels
from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Equation, Node, ancestry, derive
from cvi.graph.primitives import ELEMENTWISE
from cvi.graph.supports import same_support
from cvi.messages import algebra
from cvi.messages.algebra import Atom, Formula, Monomial, Unreadable, lift, variable
from cvi.messages.expansion import element_bounds, inlined, is_real, operate

Readout = Callable[[Array], Array]  # From the m of some members to their expectations.


class Span:
    """The affine span of a family's statistics, on events of one shape."""

    def __init__(self, family: Family, event: tuple[int, ...]) -> None:
        self.event = event
        aval = jax.core.ShapedArray(event, jnp.result_type(float))
        x = Node(aval, frozenset("x"))
        statistics = derive(family.statistics, x)
        # If T applies one function to each element, one element stands for them all.
        self.alike = bool(event) and all(map(treats_alike, ancestry([statistics])))
        bounds = element_bounds(family.support)
        self.elements = [
            variable(i, bounds) for i in range(1 if self.alike else x.size)
        ]
        simplex = same_support(family.support, constraints.simplex)
        with jax.core.eval_context():
            entries = Entries(x, self.elements, simplex)(statistics).ravel()
        # Each row is a formula that equals zero, if "m" atoms stand for entries of T.
        self.rows: dict[Monomial, Formula] = {}
        for index, entry in enumerate(entries):
            row = self.reduced(entry - Atom("m", index=index).formula)
            if pivots := [(abs(c), x, c) for x, c in row.terms if is_function(x)]:
                _, pivot, c = max(pivots)
                self.rows[pivot] = algebra.collect((x, a / c) for x, a in row.terms)

    def reduced(self, f: Formula) -> Formula:
        """Replace a formula's functions of x by entries of T, where they can be."""
        while found := [(x, c) for x, c in f.terms if x in self.rows]:
            f -= algebra.total(self.rows[x] * c for x, c in found)
        return f

    def readout(
        self, functions: Sequence[Formula], shape: tuple[int, ...]
    ) -> Readout | None:
        """The expectations of an array of formulas, if all are affine in m."""
        rows = [self.reduced(f) for f in functions]
        if any(is_function(x) for row in rows for x, _ in row.terms):
            return None
        weighted = [[(x[0][0].index, c) for x, c in row.terms if x] for row in rows]
        padded = list(itertools.zip_longest(*weighted, fillvalue=(0, 0.0)))
        indices, weights = np.reshape(padded, (-1, len(rows), 2)).transpose(2, 0, 1)
        offsets = np.array([dict(row.terms).get((), 0.0) for row in rows])
        combine = partial(self.combine, indices.astype(int), weights, offsets)
        return lambda m: combine(m).reshape(m.shape[:-1] + shape)

    def combine(
        self, indices: np.ndarray, weights: np.ndarray, offsets: np.ndarray, m: Array
    ) -> Array:
        """Sum weighted entries of m, with no operation that would change nothing."""
        parts = []
        for index, weight in zip(indices, weights, strict=True):
            run = np.array_equal(index, index[0] + np.arange(len(index)))
            picks = slice(index[0], index[-1] + 1) if run else index
            part = m if self.alike else m[..., picks]
            parts.append(part if np.all(weight == 1) else part * like(part, weight))
        if offsets.any() or not parts:
            shape = m.shape if self.alike else (*m.shape[:-1], len(offsets))
            parts.append(jnp.broadcast_to(offsets.astype(m.dtype), shape))
        return sum(parts[1:], parts[0])


def like(x: Array, row: np.ndarray) -> np.ndarray:
    return np.array(row, x.dtype, ndmin=x.ndim)


def is_function(monomial: Monomial) -> bool:
    return any(atom.name != "m" for atom, _ in monomial)


def treats_alike(equation: Equation) -> bool:
    uniform = all(x.unknowns or not x.shape for x in equation.inputs)
    return uniform and equation.name in ELEMENTWISE


class Entries:
    """Evaluate the nodes of T(x) on NumPy arrays of formulas."""

    def __init__(self, x: Node, elements: list[Formula], simplex: bool) -> None:
        shape = x.shape if len(elements) == x.size else (1,) * len(x.shape)
        self.values = {x: np.array(elements, object).reshape(shape)}
        self.counter = itertools.count()
        # The last part of a simplex may be written as what the others leave.
        spelled = simplex and len(elements) > 1
        self.aliases = (
            {1 - algebra.total(elements[:-1]): elements[-1]} if spelled else {}
        )

    def __call__(self, node: Node) -> np.ndarray:
        if not node.unknowns:
            return self.each(lift, host.compute([node], {})[0])
        for equation in ancestry([node], self.values):
            if equation.outputs[0].unknowns:
                self.values.update(
                    zip(equation.outputs, self.apply(equation), strict=True)
                )
        return self.values[node]

    def unread(self) -> Formula:
        """A function like no other, so that the statistics that hold it go unused."""
        return Atom("unread", index=next(self.counter), random=True).formula

    def each(self, function: Callable[..., Formula], *arrays: np.ndarray) -> np.ndarray:
        def element(*operands: Formula) -> Formula:
            try:
                result = function(*operands)
            except Unreadable:
                return self.unread()
            return self.aliases.get(result, result)

        with np.errstate(all="ignore"):
            return np.asarray(np.frompyfunc(element, len(arrays), 1)(*arrays), object)

    def apply(self, equation: Equation) -> list[np.ndarray]:
        if results := inlined(equation):
            return list(map(self, results))
        copied = moved(equation)
        indices = (x for i, x in enumerate(equation.inputs) if i not in copied)
        if (
            copied
            and is_real(equation.outputs[0])
            and not any(x.unknowns for x in indices)
        ):
            return self.move(equation, copied)
        operands = list(map(self, equation.inputs))
        if equation.name == "reduce_sum":
            return [np.asarray(operands[0].sum(tuple(equation.params["axes"])), object)]
        if equation.name == "dot_general":
            (left, right), output = dot_labels(equation.source)
            x, y = operands
            return [np.asarray(np.einsum(x, left, y, right, output), object)]
        if equation.name in (*ELEMENTWISE, "custom_jvp_call"):
            return [self.each(partial(operate, equation), *operands)]
        return [
            self.each(lambda _: self.unread(), np.empty(x.shape))
            for x in equation.outputs
        ]

    def move(self, equation: Equation, copied: list[int]) -> list[np.ndarray]:
        """Follow the elements' positions through an equation that copies them."""
        pool, inputs = [], []
        for i, x in enumerate(equation.inputs):
            if i in copied:
                places = len(pool) + np.arange(x.size, dtype=x.aval.dtype)
                inputs.append(places.reshape(x.shape))
                pool += list(self(x).ravel())
            else:
                inputs.append(host.compute([x], {})[0])
        if equation.name == "stack":
            results = [np.stack(inputs, equation.params["axis"])]
        elif equation.name in host.HOST_RULES:
            results = [host.HOST_RULES[equation.name](equation, *inputs)]
        else:
            results = equation(*inputs)
        found = dict(enumerate(pool))  # An index out of range gives NaN.
        return [
            self.each(lambda i: found.get(i) or self.unread(), np.asarray(x))
            for x in results
        ]
