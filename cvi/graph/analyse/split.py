"""Prove that a model is many independent parts, and make the model of one of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.core
import numpy as np
from numpyro.distributions import constraints

from cvi.graph.analyse.axes import ABSENT, MIXED, agreed, follow
from cvi.graph.analyse.narrow import Mixed, Narrow, Piece, along, resized
from cvi.graph.expression import Equation, Node, ancestry, computes, derive
from cvi.graph.host import compute
from cvi.graph.model import Data, Factor, Latent, Model
from cvi.graph.supports import bounds_of, same_support, unwrapped

# The parameters of a prior that place the starts and standardise a hierarchy, each
# with the axes that it has beyond the latent's.
GUIDES = {"loc": 0, "scale": 0, "rate": 0, "peaks": 1}
GUIDES |= {"concentration": 0, "concentration0": 0, "concentration1": 0}

Cut = tuple[Node, int | None]  # A node, and its axis along which the parts lie.


@dataclass(frozen=True, eq=False)
class Split:
    """A model whose latents each have an axis with one position for each part.

    Of `part`, only the densities, the supports and the priors' `GUIDES` can be
    evaluated. It keeps the axis, at length one, and has no constant factors.
    """

    whole: Model
    part: Model
    axes: Mapping[str, int]
    count: int
    cuts: tuple[Cut, ...]  # What the part's data are taken from, after its position.

    def data(self, data: Data) -> Iterator[Data]:
        """Of each part in turn."""
        arrays = compute([node for node, _ in self.cuts], self.whole.known(data, {}))
        for position in np.arange(self.count)[:, None]:
            pairs = zip(arrays, self.cuts, strict=True)
            taken = (x if a is ABSENT else x.take(position, a) for x, (_, a) in pairs)
            yield [position, *taken]

    @property
    def plate(self) -> str | None:
        """The name of the plate that the parts lie along, if they do."""
        for name, axis in self.axes.items():
            factor, rank = self.whole.factors[name], len(self.whole.latents[name].shape)
            for frame in factor.plates:
                if (
                    frame.dim is not None
                    and rank - factor.event_dim + frame.dim == axis
                ):
                    return frame.name
        return None


def find_split(model: Model) -> Split | None:
    """None unless the graph proves it."""
    latents = list(model.latents.values())
    if model.params or not latents or not all(map(long_axes, latents)):
        return None
    targets = [f.log_prob for f in model.factors_of(list(model.latents))]
    targets += [x for latent in latents for x in jax.tree.leaves(latent.support)]
    for first in long_axes(latents[0]):
        if axes := agreeing_axes(latents, first, targets):
            try:
                return make_split(model, axes, latents[0].shape[first])
            except Mixed:
                continue
    return None


def long_axes(latent: Latent) -> list[int]:
    """Those whose positions are mapped to unconstrained space one by one."""
    if latent.discrete or latent.free or not latent.node.size:
        return []
    if same_support(latent.support, constraints.sphere):
        return []
    batch = latent.shape[: len(latent.shape) - unwrapped(latent.support).event_dim]
    return [axis for axis, size in enumerate(batch) if size > 1]


def agreeing_axes(
    latents: Sequence[Latent], first: int, targets: Sequence[Node]
) -> dict[str, int] | None:
    """An axis of each latent, which all reach each target along one and the same."""
    count, axes = latents[0].shape[first], {}
    reached: list[int | None] = [ABSENT] * len(targets)
    for latent in latents:
        for axis in long_axes(latent) if axes else [first]:
            if latent.shape[axis] == count:
                both = list(map(agreed, reached, follow(latent.node, axis, targets)))
                if MIXED not in both:
                    axes[latent.name], reached = axis, both
                    break
        else:
            return None
    return axes


@dataclass
class Copy:
    """A graph at one position, in which whatever no latent touches is an input."""

    count: int
    position: Node
    pieces: dict[Node, Piece] = field(default_factory=dict)  # Their values are nodes.
    inputs: dict[Cut, Node] = field(default_factory=dict)

    def node(self, node: Node, axis: int | None) -> Node:
        """The copy of a node, whose axis must be this one."""
        if node.unknowns:
            if node not in self.pieces or self.pieces[node].axis != axis:
                raise Mixed
            return self.pieces[node].value
        if node.constant is not None and axis is ABSENT:
            return node
        if not isinstance(node.aval.dtype, np.dtype):  # A key has no place on the host.
            raise Mixed
        return self.inputs.setdefault((node, axis), blank(node, axis))

    def add(self, equation: Equation) -> None:
        known = [self.pieces.get(x, Piece(x)).axis for x in equation.inputs]
        wanted = along(equation.source, known, self.count)
        triples = zip(equation.inputs, known, wanted, strict=True)
        axes, results = [old if x.unknowns else new for x, old, new in triples], []

        def apply(position: jax.Array, values: list) -> list:
            operands = list(map(Piece, values, axes))
            found = Narrow(position, self.count).apply(equation.source, operands)
            results.extend(x.axis for x in found)
            return [x.value for x in found]

        nodes = derive(
            apply, self.position, list(map(self.node, equation.inputs, axes))
        )
        self.pieces |= zip(equation.outputs, map(Piece, nodes, results), strict=True)

    def beside(self, node: Node, shape: Sequence[int], axis: int) -> Node:
        """The copy of a node that broadcasts against an array with this axis."""
        own = axis + len(node.shape) - len(shape)
        return self.node(node, own if own >= 0 and node.shape[own] > 1 else ABSENT)

    def latent(self, latent: Latent, axis: int) -> Latent:
        bounds = jax.tree.leaves(latent.support)
        if not bounds_of(latent.support) and any(x.shape for x in bounds):
            raise Mixed
        return replace(
            latent,
            node=self.node(latent.node, axis),
            support=jax.tree.map(
                lambda x: self.beside(x, latent.shape, axis), latent.support
            ),
            free_shape=resized(latent.free_shape or (), axis, 1),
        )

    def factor(self, factor: Factor, terms: Mapping[str, Node]) -> Factor:
        if not factor.log_prob.unknowns:  # A flat prior.
            return replace(factor, terms=terms)
        rows, axis = self.pieces[factor.log_prob]
        if axis is ABSENT:
            raise Mixed
        return replace(factor, log_prob=rows, terms=terms)

    def guides(self, prior: Factor, latent: Latent, axis: int) -> dict[str, Node]:
        """Any that are left out only make the starts or the coordinates less apt."""
        found = {}
        for key in filter(prior.terms.__contains__, GUIDES):
            node = prior.terms[key]
            shape = latent.shape + node.shape[len(node.shape) - GUIDES[key] :]
            pairs = zip(node.shape[::-1], shape[::-1], strict=False)
            if len(node.shape) <= len(shape) and all(a in (1, b) for a, b in pairs):
                with suppress(Mixed):
                    found[key] = self.beside(node, shape, axis)
        return found


def blank(node: Node, axis: int | None) -> Node:
    """An input of a node's type, with one position along the axis."""
    return Node(node.aval.update(shape=resized(node.shape, axis, 1)), node.unknowns)


def make_split(model: Model, axes: Mapping[str, int], count: int) -> Split:
    copy = Copy(
        count, Node(jax.core.ShapedArray((1,), jax.dtypes.canonicalize_dtype(int)))
    )
    for name, latent in model.latents.items():
        copy.pieces[latent.node] = Piece(blank(latent.node, axes[name]), axes[name])
    varying = model.factors_of(list(model.latents))
    supports = [latent.support for latent in model.latents.values()]
    for equation in ancestry(
        jax.tree.leaves(([f.log_prob for f in varying], supports))
    ):
        if any(x.unknowns for x in equation.inputs):
            copy.add(equation)
    latents = {name: copy.latent(x, axes[name]) for name, x in model.latents.items()}
    guides = {
        name: copy.guides(model.factors[name], latent, axes[name])
        for name, latent in model.latents.items()
    }
    factors = {
        name: copy.factor(factor, guides.get(name, {}))
        for name, factor in model.factors.items()
        if factor in varying or name in latents
    }
    data = (copy.position, *copy.inputs.values())
    part = replace(model, data=data, latents=latents, factors=factors, deterministic={})
    check_rules(part)
    return Split(model, part, axes, count, tuple(copy.inputs))


def check_rules(part: Model) -> None:
    """A custom derivative is narrowed only when it is traced, and may mix then."""
    factors = part.factors_of(list(part.latents))
    if computes([factor.log_prob for factor in factors], "custom_jvp_call"):
        data, values = jax.tree.map(lambda x: x.aval, (part.data, part.unknowns))
        density = partial(part.log_density, factors)
        try:
            jax.eval_shape(
                lambda x, z: jax.jvp(partial(density, x), [z], [z]), data, values
            )
        except (NotImplementedError, TypeError, ValueError) as error:
            raise Mixed from error  # The plan of the whole says what is wrong.
