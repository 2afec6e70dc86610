"""Variances of a model's expressions, and the covariances that sums call for.

The covariance along an axis pairs that axis with a new last one. Where the elements
along the axis are independent it is diagonal, and is kept as the variances alone.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from cvi.graph.analyse import compact
from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.axes import dot_labels
from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Node, ancestry, evaluate
from cvi.messages.moments import (
    POWERS,
    SIGNS,
    NoClosedForm,
    exponent,
    parse,
    remembered,
    source_axis,
)
from cvi.messages.termwise import Termwise

MAX_ENTRIES = 30_000_000  # Of a dense covariance or Jacobian: 240 MB in float64.
PAIRED = 50  # An `einsum` label that no axis has; NumPy allows labels up to 51.


class Expectation(Termwise):
    """All the expectations that the rules may ask for."""

    def by_formula(self, node: Node, axis: int | None) -> Array:
        if axis is not None:
            raise NoClosedForm(self.random(node))
        return self.of(node, 2.0) - self.of(node, 1.0) ** 2

    @remembered(by_formula)
    def covariance(self, node: Node, axis: int | None) -> Array:
        if not self.random(node):
            return jnp.zeros((1,) * len(node.shape))
        if axis is not None and node.shape[axis] == 1:
            return self.variance(node)[..., None]
        name, inputs = parse(node)
        if name in SIGNS:
            parts = [x for x in inputs if self.random(x)]
            if len(parts) == 2 and self.random(parts[0]) & self.random(parts[1]):
                return self.affine_variance(node, axis)
            return self.total(node, axis, [self.operand(node, x, axis) for x in parts])
        if name in POWERS and node.aval.dtype.kind == "f":
            return self.product(node, axis)
        if name is None and axis is not None:
            return self.of_latent(node, axis)
        if axis is not None:
            return self.through(node, axis)
        if name == "dot_general" and len(contracted := summed_axes(node)) == 1:
            return self.inner_product(node, *contracted[0])
        if name == "reduce_sum" and len(summed := summed_axes(node)) == 1:
            return self.of_sum(node, summed[0][0])
        if name == "exp" or exponent(node):
            return self.power(node, 2.0) - self.mean(node) ** 2
        return self.elementwise(node, "variance", self.variance)

    def of_latent(self, node: Node, axis: int) -> Array:
        (name,) = node.unknowns
        belief = self.beliefs[name]
        self.needs.add((name, ("axis", axis)))
        if belief.form.joins(axis):
            return self.note(name, "covariance").moment("covariance")
        return self.variance(node)

    def through(self, node: Node, axis: int) -> Array:
        """Carry a covariance through an equation that copies elements."""
        name, inputs = parse(node)
        assert node.equation
        if name == "convert_element_type":
            self.mean(node)  # Refuses a conversion that rounds.
            return self.covariance(inputs[0], axis)
        if moved(node.equation) != [0]:
            raise NoClosedForm(self.random(node))
        source = source_axis(node.equation, axis)
        if source is None and name == "broadcast_in_dim":
            return self.variance(node)[..., None]
        if source is None:
            raise NoClosedForm(self.random(node))
        spread = self.covariance(inputs[0], source)
        if spread.ndim == len(inputs[0].shape):
            return self.move(node, {0: spread})
        for index in inputs[1:]:
            self.raw(index)  # Values are remembered, so they must not arise under vmap.
        return jax.vmap(lambda x: self.move(node, {0: x}), -1, -1)(spread)

    def operand(self, node: Node, x: Node, axis: int | None) -> Array:
        """The covariance of an operand, which may be a scalar, at the node's rank."""
        if x.shape or not node.shape:
            return self.covariance(x, axis)
        return self.variance(x).reshape((1,) * (len(node.shape) + (axis is not None)))

    def total(self, node: Node, axis: int | None, spreads: list[Array]) -> Array:
        if any(spread.ndim > len(node.shape) for spread in spreads):
            spreads = [self.dense(node, axis, spread) for spread in spreads]
        return functools.reduce(jnp.add, spreads)

    def dense(self, node: Node, axis: int | None, spread: Array) -> Array:
        if spread.ndim > len(node.shape):
            return spread
        assert axis is not None
        length = node.shape[axis]
        self.afford(node, spread.size * length)
        shape = [length if a == axis else 1 for a in range(len(node.shape))]
        return spread[..., None] * jnp.eye(length).reshape([*shape, length])

    def afford(self, node: Node, entries: int) -> None:
        if entries > MAX_ENTRIES:
            raise NoClosedForm(self.random(node))

    def product(self, node: Node, axis: int | None) -> Array:
        """Cov xy = Cov x ∘ (Cov y + E y E yᵀ) + Cov y ∘ E x E xᵀ, if independent."""
        name, (x, y) = parse(node)
        if axis is None and (x is y or (name == "div" and self.random(y))):
            return self.power(node, 2.0) - self.mean(node) ** 2
        if name == "div" and self.random(y):
            raise NoClosedForm(self.random(y))
        self.require_independent(x, y)
        rank = len(node.shape)

        def part(x: Node, y: Node, mean: Array, with_spread: bool) -> Array:
            spread = self.operand(node, x, axis)
            if spread.ndim == rank:
                return spread * (mean**2 + (self.variance(y) if with_spread else 0))
            assert axis is not None
            mean = mean.reshape(mean.shape or (1,) * rank)
            self.afford(node, mean.size * mean.shape[axis])
            second = mean[..., None] * jnp.swapaxes(mean[..., None], axis, -1)
            if with_spread:
                second += self.dense(node, axis, self.operand(node, y, axis))
            return spread * second

        parts = []
        if self.random(x):
            mean = self.power(y, float(POWERS[str(name)][1]))
            parts.append(part(x, y, mean, bool(self.random(y))))
        if self.random(y):
            parts.append(part(y, x, self.mean(x), False))
        return self.total(node, axis, parts)

    def of_sum(self, node: Node, axis: int) -> Array:
        _, (x,) = parse(node)
        spread = self.covariance(x, axis)
        if spread.ndim > len(x.shape):
            spread = stretch(spread, x.shape[axis], -1).sum(-1)
        return self.move(node, {0: spread})

    def inner_product(self, node: Node, *axes: int) -> Array:
        """The product rule for the variance of a contraction over one axis."""
        assert node.equation
        operands, (labels, output) = (
            node.equation.inputs,
            dot_labels(node.equation.source),
        )
        self.require_independent(*operands)
        length = operands[0].shape[axes[0]]

        def full(i: int, x: Array) -> list:
            """An array along operand i, and its labels."""
            x = stretch(x, length, axes[i])
            if x.ndim == len(labels[i]):
                return [x, labels[i]]
            return [stretch(x, length, -1), [*labels[i], PAIRED]]

        def part(i: int, j: int, with_spread: bool) -> Array:
            spread, mean = self.covariance(operands[i], axes[i]), self.mean(operands[j])
            if spread.ndim == len(labels[i]):
                second = mean**2 + (self.variance(operands[j]) if with_spread else 0)
                return jnp.einsum(*full(i, spread), *full(j, second), output)
            twin = [PAIRED if a == axes[j] else x for a, x in enumerate(labels[j])]
            mean = full(j, mean)[0]
            result = jnp.einsum(*full(i, spread), mean, labels[j], mean, twin, output)
            if with_spread:
                other = self.dense(
                    operands[j], axes[j], self.covariance(operands[j], axes[j])
                )
                result += jnp.einsum(*full(i, spread), *full(j, other), output)
            return result

        random = [i for i in (0, 1) if self.random(operands[i])]
        parts = [part(i, 1 - i, i == 0 and len(random) == 2) for i in random]
        return functools.reduce(jnp.add, parts)

    def affine_variance(self, node: Node, axis: int | None) -> Array:
        """Σ J Cov Jᵀ over latents, for a small affine node that reads some twice."""
        names = self.random(node)
        if axis is not None or not is_affine(node, names):
            raise NoClosedForm(names)
        inputs = [
            x for e in ancestry([node]) if self.random(e.outputs[0]) for x in e.inputs
        ]
        latents = [
            x for x in dict.fromkeys(inputs) if self.random(x) and not x.equation
        ]
        self.afford(node, node.size * sum(x.size for x in latents))
        fixed = {
            x: compact.expand(self.raw(x), x.shape)
            for x in inputs
            if not self.random(x)
        }
        zeros = {x: jnp.zeros(x.shape, x.aval.dtype) for x in latents}

        def part(x: Node) -> Array:
            if x.aval.dtype.kind != "f":
                raise NoClosedForm(x.unknowns)
            slope = jax.jacfwd(lambda z: evaluate(node, fixed | zeros | {x: z}))(
                zeros[x]
            )
            (name,), axes = x.unknowns, list(range(len(x.shape)))
            self.needs.update((name, ("axis", a)) for a in axes if x.shape[a] > 1)
            axis = next((a for a in axes if self.beliefs[name].form.joins(a)), None)
            if axis is None:
                weighted = self.variance(x) * slope
            else:
                twin = [PAIRED if a == axis else a for a in axes]
                spread = self.covariance(x, axis)
                weighted = jnp.einsum(
                    spread, [*axes, PAIRED], slope, [..., *twin], [..., *axes]
                )
            return (slope * weighted).reshape((*node.shape, x.size)).sum(-1)

        return functools.reduce(jnp.add, map(part, latents))


def stretch(x: Array, length: int, axis: int) -> Array:
    shape = list(x.shape)
    shape[axis] = length
    return compact.expand(x, tuple(shape))


def summed_axes(node: Node) -> list[tuple[int, ...]]:
    """The axes that a sum or a contraction removes, as one entry per operand."""
    assert node.equation
    params = node.equation.params
    if "axes" in params:
        return [(axis,) for axis in params["axes"]]
    return list(zip(*params["dimension_numbers"][0], strict=True))
