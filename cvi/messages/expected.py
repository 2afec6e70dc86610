"""One factor's term of the ELBO, by the most exact means for each of its latents.

A latent is summed over (its states, or quadrature nodes) if each row reads one element
of it; else it enters through its moments; and only if those fail is it sampled.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.batching import batch_size, batched
from cvi.graph.analyse.compact import expand
from cvi.graph.analyse.selection import Selection, fills, find_selection
from cvi.graph.expression import Node, ancestry
from cvi.graph.model import Data, Factor, Model, Values
from cvi.messages.beliefs import Belief, Form, Need, with_value
from cvi.messages.covariances import Expectation
from cvi.messages.moments import NoClosedForm, remembered
from cvi.messages.rules import RULES

Parameters = Mapping[str, tuple[Array, Array]]  # η and m, by latent.
Believe = Callable[[Form, Array, Array], Belief]
Xs = TypeVar("Xs")  # A pytree, whole or at one index of its first axis.


@dataclass(frozen=True, eq=False)
class Expected:
    """E_q of a factor's log density."""

    model: Model
    factor: Factor
    forms: Mapping[str, Form]  # Of the latents that the factor touches.
    summed: tuple[Selection, ...] = ()
    sampled: tuple[str, ...] = ()
    needs: frozenset[tuple[str, Need]] = frozenset()  # The moments in use, by latent.

    bound = False  # Whether it is only a lower bound, with labels of its own.

    @property
    def quadrature(self) -> list[str]:
        return [s.name for s in self.summed if not self.forms[s.name].discrete]

    def is_conjugate(self, name: str) -> bool:
        """Whether the expectation is affine in a latent's m."""
        form = self.forms[name]
        return name not in (*self.sampled, *self.quadrature) and all(
            form.is_conjugate_to(need) for latent, need in self.needs if latent == name
        )

    def __call__(
        self, data: Data, values: Values, parameters: Parameters, layout: Mapping = {}
    ) -> Array:
        """Evaluate at `values` for the sampled latents and the model's params."""
        values = {
            n: x
            for n, x in values.items()
            if n in self.sampled or n in self.model.params
        }
        random = {n: parameters[n] for n in self.forms if n not in self.sampled}
        return self.total(data, values, random)

    @cached_property
    def total(self) -> Callable[..., Array]:
        """`integrate`, traced once; `more` is what a subclass's takes besides."""

        def total(data: Data, values: Values, given: Parameters, *more: Any) -> Array:
            beliefs = {n: Belief(self.forms[n], *x) for n, x in given.items()}
            return self.integrate(data, values, beliefs, set(), *more)

        return jax.jit(total)

    def integrate(
        self,
        data: Data,
        values: Values,
        beliefs: Mapping[str, Belief],
        needs: set[tuple[str, Need]],
    ) -> Array:
        """Sum the rows, and add the moments that this took to `needs`."""
        width = self.factor.log_prob.size * int(np.prod(self.factor.event_shape))

        shape = self.factor.log_prob.shape
        kept = {axis % len(shape) for s in self.summed for axis in s.axes.values()}

        def over(summed: tuple[Selection, ...], e: Expectation) -> Array:
            """Sum out these latents, and the axes along which no selection varies."""
            if not summed:
                rows = expand(self.rows(e), shape)
                needs.update(e.needs)
                return rows.sum(
                    [a for a in range(len(shape)) if a not in kept], keepdims=True
                )
            selection, latent = summed[0], self.model.latents[summed[0].name].node
            others = {n: x for n, x in e.beliefs.items() if n != selection.name}

            def select(x: Array) -> Array:
                return copied(Expectation(e.values, others), selection.node, latent, x)

            def at(point: Array) -> Array:
                value = select(point.astype(latent.aval.dtype))
                given = Expectation(e.values | {selection.node: value}, others)
                return over(summed[1:], given)

            points, weights = beliefs[selection.name].points()

            def weigh(w: Array) -> Array:
                picked = select(w)
                if any(map(fills, ancestry([selection.node]))):
                    # A row that reads no element counts alike at every point.
                    read = select(jnp.ones_like(w)) == 1
                    picked = jnp.where(read, picked, 1 / len(points))
                return jnp.array(selection.by_row(picked), ndmin=len(shape))

            weights = jax.vmap(weigh)(weights)
            return jnp.sum(weights * in_batches(at, points, width), 0)

        random = {name: x for name, x in beliefs.items() if name not in self.sampled}
        e = Expectation(self.model.known(data, values), random)
        return over(self.summed, e).sum()

    def rows(self, e: Expectation) -> Array:
        factor = self.factor
        discrete = any(form.discrete for form in self.forms.values())
        if factor.weight and e.random(factor.value):
            e.expansion.unmask(factor.value, factor.weight)
        if factor.kind in RULES and (e.beliefs or self.summed or discrete):
            rows = by_rule(e, factor.log_prob, factor)
        else:
            rows = e.mean(factor.log_prob)
        if not discrete:
            return rows
        # An impossible state gets a finite logit, but impossible data stay impossible.
        floor = -(float(jnp.finfo(rows.dtype).eps) ** -0.5)
        possible = True if factor.in_support.unknowns else e.raw(factor.in_support)
        floored = jnp.where((rows == -jnp.inf) & possible, floor, rows)
        return with_value(expand(rows, floored.shape), floored)


@remembered(lambda e, log_prob, _: e.mean(log_prob))
def by_rule(e: Expectation, log_prob: Node, factor: Factor) -> Array:
    """The rows by their distribution's rule, or else by its own density."""
    terms = rule_terms(factor)
    e.require_independent(*terms.values())
    rows = e.within(factor.in_support, RULES[factor.kind].rows(e, **terms))
    if factor.weight is None:
        return rows
    weight = e.known(factor.weight)
    return weight * jnp.where(weight == 0, 0.0, rows)


def in_batches(function: Callable[[Xs], Array], xs: Xs, width: int) -> Array:
    """Map in bounded memory, for the gradient too."""
    batch = batch_size(width)
    if len(jax.tree.leaves(xs)[0]) > batch:
        # A loop runs fastest on batches that fit in the cache.
        function, batch = jax.checkpoint(function, prevent_cse=False), 1 + batch // 8
    return batched(function, xs, batch)


def copied(e: Expectation, node: Node, latent: Node, x: Array) -> Array:
    """Rearrange x as a selection rearranges its latent."""
    if node is latent:
        return x
    assert node.equation
    return e.move(node, {0: copied(e, node.equation.inputs[0], latent, x)})


def rule_terms(factor: Factor) -> dict[str, Node]:
    available = {"value": factor.value, **factor.terms}
    return {
        name: available[name]
        for name in RULES[factor.kind].event_dims
        if name in available
    }


def row_terms(factor: Factor) -> dict[Node, int]:
    """The nodes from which the rows are computed, with their numbers of event axes."""
    if factor.kind not in RULES:
        return {factor.log_prob: 0}
    event_dims = RULES[factor.kind].event_dims
    terms = {node: event_dims[name] for name, node in rule_terms(factor).items()}
    return terms | ({} if factor.weight is None else {factor.weight: 0})


def expect(
    model: Model, factor: Factor, forms: Mapping[str, Form], believe: Believe = Belief
) -> Expected:
    """Find the means for a factor, giving up on closed forms one obstacle at a time."""
    forms = {
        name: form for name, form in forms.items() if name in factor.log_prob.unknowns
    }

    def selections(names: list[str]) -> list[Selection]:
        found = (
            find_selection(model.latents[name], row_terms(factor)) for name in names
        )
        return [selection for selection in found if selection]

    discrete = selections([name for name, form in forms.items() if form.discrete])
    expected = Expected(model, factor, forms, in_order(discrete))
    while True:
        try:
            return replace(expected, needs=find_needs(expected, believe))
        except NoClosedForm as obstacle:
            names = [name for name in forms if name in obstacle.names]
        first = len(names) == 1 and not expected.sampled and not expected.quadrature
        smooth = first and forms[names[0]].has_points and not forms[names[0]].discrete
        if smooth and (found := selections(names)):
            expected = replace(expected, summed=in_order([*expected.summed, *found]))
            continue
        sampled = (*expected.sampled, *expected.quadrature, *names)
        summed = tuple(s for s in expected.summed if s.name not in sampled)
        expected = replace(
            expected, summed=summed, sampled=tuple(dict.fromkeys(sampled))
        )


def in_order(selections: list[Selection]) -> tuple[Selection, ...]:
    """Sort so that one which indexes another comes first."""
    return tuple(
        sorted(
            selections, key=lambda s: s.node.equation.time if s.node.equation else -1
        )
    )


def find_needs(expected: Expected, believe: Believe) -> frozenset[tuple[str, Need]]:
    """Trace an expectation, to learn which moments it needs."""
    model, needs = expected.model, set()

    def run(data: Data, values: Values) -> None:
        etas = {
            name: jnp.zeros(form.eta_shape) for name, form in expected.forms.items()
        }
        beliefs = {
            name: believe(expected.forms[name], x, x) for name, x in etas.items()
        }
        expected.integrate(data, values, beliefs, needs)

    nodes = {name: model.latents[name].node for name in expected.sampled}
    nodes |= {name: param.nodes for name, param in model.params.items()}
    jax.eval_shape(
        run, *jax.tree.map(lambda node: node.aval, (list(model.data), nodes))
    )
    return frozenset(needs)
