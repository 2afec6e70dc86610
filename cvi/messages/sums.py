"""A bound on the expected logarithm of a sum, which needs only matrix products.

With G f = exp E log f, Jensen's inequality gives E log Σ fₖ ≥ log Σ G fₖ. That is the
ELBO of a label k whose responsibilities, G fₖ / Σ G f, are at their optimum. It is
convex in each E log fₖ, so a step to its gradient never lowers it.

A sum is held unevaluated, so that it can be computed at a few entries alone.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array
from numpyro.distributions.constraints import simplex

from cvi.graph.analyse.axes import dot_labels
from cvi.graph.analyse.compact import expand
from cvi.graph.analyse.selection import moved
from cvi.graph.expression import Node
from cvi.graph.supports import same_support
from cvi.messages.beliefs import with_value
from cvi.messages.moments import Moments, parse, remembered, source_axis

# Compact arrays with a node's axes and a last one, k. They stand for Σₖ Π arrays.
Product = tuple[Array, ...]
Sum = list[Product]


def exponential(logs: Array) -> Array:
    """Floored so that a product of three is not zero, as under a very sparse prior."""
    floor = math.log(jnp.finfo(logs.dtype).tiny) / 3
    finite = jnp.where(logs == -jnp.inf, floor, logs)
    return jnp.exp(with_value(finite, jnp.maximum(logs, floor)))


def whole(x: Array) -> Sum:
    return [(x[..., None],)]


@remembered()
def geometric(e: Moments, node: Node) -> Sum:
    """A lower bound on G of a node that is built from positive parts."""
    if not e.random(node):
        return whole(e.known(node))
    name, inputs = parse(node)

    def operand(x: Node) -> Sum:
        found = geometric(e, x)
        return found if x.shape else placed(found, {}, len(node.shape))

    if name in ("add", "add_any"):
        return [*operand(inputs[0]), *operand(inputs[1])]
    if name == "mul":
        return times(*map(operand, inputs))
    if name == "div" and is_one(e, inputs[1]) and inputs[0].shape == node.shape:
        return operand(inputs[0])
    if name == "div":
        inverse = jnp.array(jnp.exp(-e.log(inputs[1])), ndmin=len(node.shape))
        return times(operand(inputs[0]), whole(inverse))
    if name == "max":
        return whole(jnp.maximum(*(computed(operand(x)) for x in inputs)))
    if name == "reduce_sum":
        assert node.equation
        return summed(operand(inputs[0]), inputs[0].shape, node.equation.params["axes"])
    if name == "dot_general":
        return contracted(e, node)
    if name == "convert_element_type" and inputs[0].aval.dtype == node.aval.dtype:
        return geometric(e, inputs[0])
    if node.equation and moved(node.equation):
        return rearranged(e, node)
    return whole(exponential(e.log(node)))


def is_one(e: Moments, node: Node) -> bool:
    """Whether a node sums proportions, as in `p / p.sum(-1, keepdims=True)`."""
    name, inputs = parse(node)
    if node.equation and name == "reduce_sum":
        axes = node.equation.params["axes"]
        return len(axes) == 1 and is_normalised(e, inputs[0], axes[0])
    return name in ("broadcast_in_dim", "reshape") and is_one(e, inputs[0])


def is_normalised(e: Moments, node: Node, axis: int | None) -> bool:
    """Whether a node sums to one along an axis, as mixtures of simplex latents do."""
    if axis is None or not (names := e.random(node)):
        return False
    if not (equation := node.equation):
        support = e.beliefs[min(names)].form.support
        return axis == len(node.shape) - 1 and same_support(support, simplex)
    if equation.name != "dot_general":
        source = source_axis(equation, axis) if moved(equation) == [0] else None
        return is_normalised(e, equation.inputs[0], source)
    labels, output = dot_labels(equation.source)
    inner = [x for x in labels[0] if x not in output]
    own = [output[axis] in x for x in labels]
    return (len(inner), sum(own)) == (1, 1) and all(
        is_normalised(e, x, names.index(output[axis] if mine else inner[0]))
        for x, names, mine in zip(equation.inputs, labels, own, strict=True)
    )


def computed(terms: Sum) -> Array:
    return functools.reduce(jnp.add, map(contract, terms))


def contract(product: Product) -> Array:
    shape = jnp.broadcast_shapes(*(x.shape for x in product))[:-1]

    def long(shape: tuple[int, ...]) -> list[int]:
        return [axis for axis, length in enumerate(shape) if length != 1]

    operands = itertools.chain(*((x.squeeze(), long(x.shape)) for x in product))
    return jnp.einsum(*operands, long(shape)).reshape(shape)


def is_flat(terms: Sum) -> bool:
    return len(terms) == 1 and all(x.shape[-1] == 1 for x in terms[0])


def flat(terms: Sum) -> Product:
    """The same as one product, whose k is free for another sum."""
    return (terms if is_flat(terms) else whole(computed(terms)))[0]


def times(left: Sum, right: Sum) -> Sum:
    left, right = (right, left) if is_flat(left) else (left, right)
    other = flat(right)
    return [product + other for product in left]


def summed(terms: Sum, shape: tuple[int, ...], axes: tuple[int, ...]) -> Sum:
    """Make these axes the k of a sum."""
    lengths, product = tuple(shape[a] for a in axes), flat(terms)

    def fold(x: Array) -> Array:
        x = jnp.moveaxis(x[..., 0], axes, range(-len(axes), 0))
        kept = x.shape[: x.ndim - len(axes)]
        return expand(x, kept + lengths).reshape(*kept, -1)

    return [tuple(map(fold, product))]


def contracted(e: Moments, node: Node) -> Sum:
    assert node.equation
    labels, output = dot_labels(node.equation.source)
    order = output + [x for x in labels[0] if x not in output]
    lengths, product = {}, ()
    for x, own in zip(node.equation.inputs, labels, strict=True):
        lengths.update(zip(own, x.shape, strict=True))
        places = {axis: order.index(label) for axis, label in enumerate(own)}
        product += placed([flat(geometric(e, x))], places, len(order))[0]
    shape = tuple(lengths[label] for label in order)
    return summed([product], shape, tuple(range(len(output), len(order))))


def placed(terms: Sum, places: Mapping[int, int], rank: int) -> Sum:
    return [tuple(place(x, places, rank) for x in product) for product in terms]


def place(x: Array, places: Mapping[int, int], rank: int) -> Array:
    """Put some axes in new places among so many; the others have length one."""
    lengths = {new: x.shape[old] for old, new in places.items()}
    order = sorted(range(x.ndim - 1), key=lambda axis: places.get(axis, -1))
    shape = [lengths.get(axis, 1) for axis in range(rank)]
    return x.transpose(*order, -1).reshape(*shape, x.shape[-1])


def rearranged(e: Moments, node: Node) -> Sum:
    """Copy the elements of each array as a node's equation copies its operand's."""
    assert node.equation
    equation, rank = node.equation, len(node.shape)
    operands = {i: geometric(e, equation.inputs[i]) for i in moved(equation)}
    if list(operands) != [0] or [len(product) for product in operands[0]] == [1]:
        return whole(e.move(node, {i: computed(x) for i, x in operands.items()}))
    sources = {axis: source_axis(equation, axis) for axis in range(rank)}
    places = {old: new for new, old in sources.items() if old is not None}

    def copy(x: Array) -> Array:
        if all(n == 1 or axis in places for axis, n in enumerate(x.shape[:-1])):
            return place(x, places, rank)
        constant = [new for old, new in places.items() if x.shape[old] == 1]
        cut = tuple(slice(1 if axis in constant else None) for axis in range(rank))
        return copied(x, lambda numbers: e.move(node, {0: numbers})[cut])

    return [tuple(map(copy, product)) for product in operands[0]]


def copied(x: Array, move: Callable[[Array], Array]) -> Array:
    """Rearrange an array's vectors over k, by moving their numbers."""
    numbers = move(jnp.arange(math.prod(x.shape[:-1])).reshape(x.shape[:-1]))
    vectors = x.reshape(-1, x.shape[-1])
    # XLA would compute each vector again for every copy, unless a scatter stores it.
    stored = jnp.zeros_like(vectors).at[jnp.arange(len(vectors))].add(vectors)
    return stored.at[numbers].get(mode="clip")


def at(terms: Sum, index: Array) -> Sum:
    """Take entries along the last axis, as `take_along_axis` does."""

    def take(x: Array) -> Array:
        rank = max(x.ndim - 1, index.ndim)
        x = jnp.array(x, ndmin=rank + 1)
        if x.shape[-2] == 1:
            return x
        return copied(x, lambda numbers: numbers[..., :1] + index)

    return [tuple(map(take, product)) for product in terms]
