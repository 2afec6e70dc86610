"""A traced computation as a graph whose every value can be read or replaced."""

import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from cvi.devices.arrays import Tree
from cvi.devices.evenly import gather_evenly
from cvi.graph.primitives import CALLS, bind, interpret, nested

Aval = Any  # JAX's abstract value: a shape and a dtype.
NodeValue = Any  # Of a node: an array of any kind, a tracer or a Python number.
Nodes = Any  # A pytree of nodes, which may be a single one.

_clock = itertools.count()  # An equation is made after those that it reads.

# JAX 0.10 differentiates these by asking which operand equals the result. Unoptimised
# code can compute an operand twice, with different last digits, and then neither does.
FRAGILE = (
    {"max": jnp.greater, "min": jnp.less} if jax.__version_info__ < (0, 11) else {}
)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An input, a constant or one result of an equation."""

    aval: Aval
    unknowns: frozenset[str] = frozenset()  # The latents and params that it depends on.
    equation: "Equation | None" = None
    constant: NodeValue | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What has been derived from the node, which lives as long as its graph."""
        return {}


@dataclass(eq=False, repr=False)
class Equation:
    """One JAX primitive applied to nodes."""

    source: JaxprEqn
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...] = ()
    time: int = field(default_factory=lambda: next(_clock))

    @property
    def name(self) -> str:
        return self.source.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.source.params

    def __call__(self, *values: NodeValue) -> Sequence[NodeValue]:
        if self.name == "custom_vjp_call":  # Its Python rules may index by a tracer.
            values = tuple(map(jnp.asarray, values))
        if self.name == "gather":
            gather = partial(self.source.primitive.bind, **self.params)
            return [gather_evenly(gather, self.params["dimension_numbers"], *values)]
        result = self.outputs[0] if self.name in FRAGILE else None
        if result and result.unknowns and result.aval.dtype.kind == "f":
            return [extreme(FRAGILE[self.name], *values)]
        return bind(self.source, *values)


def extreme(beats: Callable[..., jax.Array], x: NodeValue, y: NodeValue) -> jax.Array:
    """`max` or `min`, with a derivative that compares the operands with each other."""
    return jnp.where(beats(x, y), x, jnp.where(beats(y, x), y, x / 2 + y / 2))


Known = Mapping[Node, NodeValue]  # Nodes whose values are given.
# Builds the results of an equation in its own way, or declines with None.
Rewrite = Callable[[JaxprEqn, Sequence[Node]], Sequence[Node] | None]


def splice(
    closed: ClosedJaxpr,
    inputs: Sequence[Node],
    captured: Sequence[Node] | None = None,
    rewrite: Rewrite | None = None,
) -> list[Node]:
    """Apply a jaxpr to nodes, with nested `jit` calls inlined.

    `captured` nodes, if given, stand in for the arrays that the jaxpr closes over.
    """
    jaxpr = closed.jaxpr
    if captured is None:
        pairs = zip(jaxpr.constvars, closed.consts, strict=True)
        captured = [Node(var.aval, constant=value) for var, value in pairs]
    step = partial(add_equation, rewrite=rewrite)
    return interpret(
        jaxpr, [*captured, *inputs], step, lambda x: Node(x.aval, constant=x.val)
    )


def inlined(call: Equation) -> list[Node]:
    """The results of a call, by its body and without any derivative rule of its own."""
    body = call.params[CALLS.get(call.name, "call_jaxpr")]
    closed = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
    return splice(closed, call.inputs)


def add_equation(
    source: JaxprEqn, inputs: Sequence[Node], rewrite: Rewrite | None = None
) -> Sequence[Node]:
    """Add one jaxpr equation to the graph and return its results."""
    if source.primitive.name == "jit":
        return splice(source.params["jaxpr"], inputs, rewrite=rewrite)
    if rewrite and (results := rewrite(source, inputs)) is not None:
        return results
    equation = Equation(source, tuple(inputs))
    unknowns = frozenset().union(*(node.unknowns for node in inputs))
    equation.outputs = tuple(Node(v.aval, unknowns, equation) for v in source.outvars)
    return equation.outputs


def derive(function: Callable[..., Tree], *inputs: Nodes) -> Nodes:
    """Extend the graph by a JAX function of pytrees of nodes."""
    avals = jax.tree.map(lambda node: node.aval, inputs)
    closed, shape = jax.make_jaxpr(function, return_shape=True)(*avals)
    return jax.tree.structure(shape).unflatten(splice(closed, jax.tree.leaves(inputs)))


def ancestry(wanted: Iterable[Node], known: Container[Node] = ()) -> list[Equation]:
    """List, in order, the equations that lead from `known` nodes to `wanted` ones."""
    return ancestry_until(wanted, known.__contains__)


def ancestry_until(
    wanted: Iterable[Node], stop: Callable[[Node], bool]
) -> list[Equation]:
    """List, in order, the equations from nodes that `stop` accepts to `wanted`."""
    found: dict[int, Equation] = {}
    pending = list(wanted)
    while pending:
        node = pending.pop()
        if node.equation and node.equation.time not in found and not stop(node):
            found[node.equation.time] = node.equation
            pending.extend(node.equation.inputs)
    return [found[time] for time in sorted(found)]


def inputs_of(
    wanted: Sequence[Node], stop: Callable[[Node], bool] = lambda _: False
) -> set[Node]:
    """Some nodes, and all that they are computed from, as far back as `stop`."""
    return {*wanted, *(x for e in ancestry_until(wanted, stop) for x in e.inputs)}


def computes(wanted: Iterable[Node], name: str) -> bool:
    """Whether a primitive has a part, at any depth, in computing some nodes."""
    sources = (equation.source for equation in ancestry(wanted))
    return any(eqn.primitive.name == name for eqn in nested(sources))


def evaluate(wanted: Nodes, known: Known, scales: Known | None = None) -> Tree:
    """Compute a pytree of nodes, and nothing that it does not need.

    `scales` multiply some of the results on the way.
    """
    values = dict(known)

    def read(node: Node) -> NodeValue:
        return (
            values[node] if node.constant is None or node in values else node.constant
        )

    for equation in ancestry(jax.tree.leaves(wanted), known):
        results = equation(*map(read, equation.inputs))
        for node, result in zip(equation.outputs, results, strict=True):
            if scales and node in scales:
                result = result * scales[node]
            values.setdefault(node, result)
    return jax.tree.map(read, wanted)
